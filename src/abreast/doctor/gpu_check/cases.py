"""The cases: their names, their models and random data, and how a result is judged."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

PRECISIONS = ("fp32", "bf16", "fp16")
MODELS = ("causal", "seq2seq", "classifier", "masked", "lora")
LAYOUTS: dict[str, dict[str, Any]] = {
    "single": {"strategy": "ddp"},
    "ddp": {"strategy": "ddp"},
    "zero1": {"strategy": "zero1"},
    "checkpointing": {"strategy": "ddp", "activation_checkpointing": True},
    "graphs": {"strategy": "ddp", "cuda_graphs": True},
    "compiled": {"strategy": "ddp", "compile": True},
    "fsdp": {"strategy": "fsdp"},
    "context": {"strategy": "fsdp", "context_parallel": 2, "activation_checkpointing": True},
    "offload": {"strategy": "fsdp", "cpu_offload": True, "activation_checkpointing": True},
}
"""`single` runs on one rank, and the others on several."""
CORE = (
    "out-of-memory/linear/fp32/ddp",
    "plan/causal/auto/zero1",
    "attention/padded/fp32/ddp",
    "fp16-weights/causal/fp16/ddp",
    "bf16-weights/causal/auto/ddp",
    "gradients/causal/fp32/ddp",
    "gradients/causal/bf16/ddp",
    "gradients/classifier/fp16/ddp",
    "gradients/seq2seq/fp16/zero1",
    "gradients/lora/fp16/checkpointing",
    "gradients/seq2seq/bf16/graphs",
    "gradients/causal/fp16/fsdp",
    "long-tail/causal/fp32/graphs",
    "long-tail/causal/fp16/graphs",
    "dropout/masked/fp16/graphs",
    "dropout/gpt2/fp32/graphs",
    "dropout/seq2seq/fp16/graphs",
)
"""The cases of `abreast doctor --gpu`. They share one start of the workers, which costs as much as eight."""
CORE_SECONDS = 170
STARTED = "started"
"""The file that the workers make before their first case."""

VOCABULARY = 203
"""Odd, so that shards are uneven and the output layer is not aligned."""


@dataclass(frozen=True)
class Case:
    check: str
    model: str
    precision: str
    layout: str

    @property
    def name(self) -> str:
        return f"{self.check}/{self.model}/{self.precision}/{self.layout}"

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "activation_checkpointing": False, **LAYOUTS[self.layout]}

    def result_file(self, folder: Path) -> Path:
        return folder / f"{self.name.replace('/', '_')}.json"


def all_cases() -> list[Case]:
    gradients = [
        Case("gradients", model, precision, layout)
        for layout in LAYOUTS
        for model in MODELS
        for precision in PRECISIONS
        if model in ("causal", "seq2seq", "lora") or layout in ("single", "ddp", "graphs", "fsdp")
        if layout != "context" or model in ("causal", "lora")
        if layout != "compiled" or (model, precision) == ("causal", "fp32")  # each takes up to a minute
    ]
    return [
        # These come first, since memory that an earlier case left in the heap would count as room.
        Case("out-of-memory", "linear", "fp32", "single"),
        Case("out-of-memory", "linear", "fp32", "ddp"),
        Case("resume", "causal", "auto", "zero1"),
        Case("peak", "causal", "auto", "ddp"),
        Case("plan", "causal", "auto", "single"),
        Case("plan", "seq2seq", "auto", "single"),
        Case("plan", "causal", "auto", "zero1"),
        Case("attention", "padded", "fp32", "ddp"),
        Case("fp16-weights", "causal", "fp16", "ddp"),
        Case("bf16-weights", "causal", "auto", "ddp"),
        *gradients,
        *(Case("long-tail", "causal", precision, "graphs") for precision in ("fp32", "fp16")),
        *(
            Case("dropout", model, precision, "graphs")
            for model in ("masked", "gpt2", "seq2seq")
            for precision in ("fp32", "fp16")
        ),
        Case("plan", "causal", "auto", "fsdp"),
    ]


def named_cases(names: Iterable[str]) -> list[Case]:
    cases = {case.name: case for case in all_cases()}
    return [cases[name] for name in names]


@dataclass(frozen=True)
class Result:
    status: Literal["pass", "fail", "skipped"]
    measured: float | None = None
    limit: float | None = None
    note: str = ""
    fast_paths: dict[str, bool | str] = field(default_factory=dict)


def judge(case: Case, measured: float, limit: float, summary: dict[str, Any], note: str = "") -> Result:
    """Pass a run that is within the limit, ran as the case asked, and lost no fast path in its trial."""
    fast_paths = summary.get("fast_paths", {})
    faults = [
        f"{name} stood down: {reason}"
        for name, reason in fast_paths.items()
        if isinstance(reason, str) and reason.startswith("its trial")
    ]
    ran = summary | {"compile": fast_paths.get("compiled"), "cuda_graphs": fast_paths.get("cuda_graphs")}
    # A path that stood down is the cause of what else differs.
    faults = faults or [
        f"{name} was not {wanted}: {ran[name]}"
        for name, wanted in case.options.items()
        if wanted != "auto" and ran[name] != wanted
    ]
    note = "; ".join(filter(None, [*faults, note]))
    return Result("pass" if measured <= limit and not faults else "fail", measured, limit, note, fast_paths)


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
    """Most are short. One in `long_every` is longer than the 128 tokens of a flash attention tile.

    For a causal model, every fourth begins as the one before it, so that a prefix is shared.
    """
    draw = random.Random(0)

    def ids(length: int) -> list[int]:
        return [draw.randrange(3, VOCABULARY) for _ in range(length)]

    rows: list[dict[str, Any]] = []
    for number in range(count):
        tokens = ids(draw.randint(129, 150) if number % long_every == 2 else draw.randint(4, 40))
        labels: Any
        if task == "seq2seq":
            labels = ids(draw.randint(2, 16))
        elif task == "classification":
            labels = number % 3
        elif task == "causal-lm":
            if number % 4 == 3:
                shared = min(len(tokens), len(rows[-1]["input_ids"])) - 1
                tokens[:shared] = rows[-1]["input_ids"][:shared]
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
