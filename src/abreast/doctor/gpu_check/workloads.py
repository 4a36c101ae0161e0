"""The models' shapes and their random data."""

import random
from dataclasses import dataclass, field
from typing import Any

VOCABULARY = 203
"""Odd, so that shards are uneven and the output layer is not aligned."""


@dataclass(frozen=True)
class Workload:
    task: str
    auto_class: str
    model_type: str
    config: dict[str, Any]
    dropout: dict[str, float] = field(default_factory=dict)
    """The config's fields that turn on attention's dropout, and where possible no other."""


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1}
# The usual initializer_range would leave so narrow a model's attention uniform, which hides its faults.
_BLOCKS = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
_LLAMA = _BLOCKS | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "tie_word_embeddings": True,
}
_BERT = _BLOCKS | {"num_attention_heads": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_T5 = _TOKENS | {
    "d_model": 64,
    "d_kv": 32,
    "d_ff": 128,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_heads": 2,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
    "feed_forward_proj": "gated-gelu",  # with ReLU, rounding can switch a unit's whole gradient on or off
}
_GPT2 = _TOKENS | {
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 256,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
}
# At this length, unfused attention outweighs all else.
_PADDED_LLAMA = _BLOCKS | {
    "attn_logit_softcapping": 50.0,  # Llama ignores it, but it rules out the fast path unpadded
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
WORKLOADS = {
    "causal": Workload("causal-lm", "AutoModelForCausalLM", "llama", _LLAMA),
    "lora": Workload("causal-lm", "AutoModelForCausalLM", "llama", _LLAMA),
    "seq2seq": Workload("seq2seq", "AutoModelForSeq2SeqLM", "t5", _T5, {"dropout_rate": 0.3}),
    "classifier": Workload(
        "classification", "AutoModelForSequenceClassification", "bert", _BERT | {"num_labels": 3}
    ),
    "masked": Workload(
        "masked-lm", "AutoModelForMaskedLM", "bert", _BERT, {"attention_probs_dropout_prob": 0.5}
    ),
    "gpt2": Workload("causal-lm", "AutoModelForCausalLM", "gpt2", _GPT2, {"attn_pdrop": 0.5}),
    "padded": Workload("causal-lm", "AutoModelForCausalLM", "llama", _PADDED_LLAMA),
}


def uneven_rows(task: str, count: int, long_every: int = 8) -> list[dict[str, Any]]:
    """Most are short. One in `long_every` is longer than the 128 tokens of a flash attention tile."""
    draw = random.Random(0)

    def ids(length: int) -> list[int]:
        return [draw.randrange(3, VOCABULARY) for _ in range(length)]

    rows = []
    for number in range(count):
        tokens = ids(draw.randint(129, 150) if number % long_every == 2 else draw.randint(4, 40))
        labels: Any
        if task == "seq2seq":
            labels = ids(draw.randint(2, 16))
        elif task == "classification":
            labels = number % 3
        elif task == "causal-lm":
            prompt = draw.randrange(len(tokens) // 2)
            labels = [-100] * prompt + tokens[prompt:]
        else:
            labels = [label if place % 4 == 1 else -100 for place, label in enumerate(ids(len(tokens)))]
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def memory_options(model: str, on_gpu: bool, ranks: int) -> dict[str, Any]:
    """Options of `train` for a model whose tensors outweigh the libraries' own buffers."""
    width, layers, vocabulary, tokens = (768, 6, 32_000, 512) if on_gpu else (256, 4, 8_000, 128)
    draw = random.Random(0)

    def ids(length: int) -> list[int]:
        return [draw.randrange(3, vocabulary) for _ in range(length)]

    rows = [{"input_ids": ids(tokens)} for _ in range(4 * ranks)]
    heads = width // 64
    if model == "seq2seq":
        shape = {"d_model": width, "d_ff": 4 * width, "num_heads": heads}
        shape |= {"num_layers": layers // 2, "num_decoder_layers": layers // 2}
        rows = [row | {"labels": ids(tokens // 4)} for row in rows]
        tokens += tokens // 4
    else:
        shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        shape |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": 64}
    return {
        "config_name": WORKLOADS[model].model_type,
        "config_overrides": shape | {"vocab_size": vocabulary},
        "task": WORKLOADS[model].task,
        "train_file": rows,
        "batch_size": len(rows),
        "micro_batch_tokens": 2 * tokens,
        "max_steps": 2,
        "save_strategy": "no",
    }
