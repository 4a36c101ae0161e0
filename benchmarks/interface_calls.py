"""The calls that `interfaces.py` times. Each goes from a model's name and rows of text to its result.

So each loads the model and tokenises, and one that trains also saves. The peers have their usual settings,
but no activation checkpointing, and they evaluate in batches as large as those that they train on.
"""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import datasets
import torch
import transformers
from interface_cases import CASES, NEW_TOKENS
from peer_inputs import encode, load_model, tokenizer_of
from workloads import Workload

import abreast
from abreast.cluster.devices import DTYPES

_GENERATING = ("seq2seq", "causal-lm")


@dataclass(frozen=True)
class Call:
    case: Workload
    action: str
    """`train`, `evaluate` or `predict`."""
    rows: list[dict]
    precision: str
    output: Path

    def arguments(self) -> dict:
        return {
            "output_dir": str(self.output),
            "per_device_train_batch_size": self.case.batch_size,
            "per_device_eval_batch_size": self.case.batch_size,
            "num_train_epochs": 1,
            "save_strategy": "no",
            "gradient_checkpointing": False,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": self.precision == "bf16",
            "fp16": self.precision == "fp16",
        }


def with_function(call: Call) -> None:
    case = call.case
    options = {"model": case.model, "task": case.task, "max_length": case.max_length}
    options |= {"precision": call.precision, "devices": 1}
    if case.task == "seq2seq":
        options |= {"source_prefix": case.prefix, "max_target_length": case.max_target_length}
    if call.action == "train" or case.task == "embedding":  # whose loss depends on the batch
        options["batch_size"] = case.batch_size
    if call.action == "train":
        abreast.train(
            options, train_file=call.rows, output_dir=call.output, num_train_epochs=1, save_strategy="no"
        )
    elif call.action == "evaluate":
        abreast.evaluate(options, validation_file=call.rows)
    else:
        options |= {"generation_max_length": NEW_TOKENS} if case.task in _GENERATING else {}
        assert len(abreast.predict(options, test_file=call.rows)) == len(call.rows)


def with_our_trainer(call: Call) -> None:
    _with_trainer(call, abreast, devices=1)


def with_peer(call: Call) -> None:
    if call.case.task == "embedding":
        _with_sentence_transformers(call)
    elif call.case.task in ("dpo", "reward"):
        _with_trl(call)
    else:
        _with_trainer(call, transformers)


def _run(trainer: transformers.Trainer, action: str) -> None:
    if action == "train":
        trainer.train()
        trainer.save_model()
    else:
        trainer.evaluate()


def _with_trainer(call: Call, library: ModuleType, **own_arguments) -> None:
    case, arguments = call.case, call.arguments() | own_arguments
    model, tokenizer = load_model(case, torch.float32), tokenizer_of(case)
    if call.action == "predict":
        _predict_with_trainer(call, library, model, tokenizer, arguments)
        return
    examples, collator = encode(case, call.rows, tokenizer, model)
    data = datasets.Dataset.from_list(examples)
    kind = "Seq2Seq" if case.task == "seq2seq" else ""
    arguments = getattr(library, f"{kind}TrainingArguments")(**arguments)
    _run(getattr(library, f"{kind}Trainer")(model, arguments, collator, data, data, tokenizer), call.action)


def _predict_with_trainer(call: Call, library: ModuleType, model, tokenizer, arguments: dict) -> None:
    case = call.case
    are_words = case.task == "token-classification"
    texts = [row[case.columns[0]] if are_words else case.prefix + row[case.columns[0]] for row in call.rows]
    encoded = tokenizer(texts, truncation=True, max_length=case.max_length, is_split_into_words=are_words)
    data = datasets.Dataset.from_dict(dict(encoded))
    if case.task not in _GENERATING:
        library.Trainer(model, library.TrainingArguments(**arguments), processing_class=tokenizer).predict(
            data
        )
        return
    tokenizer.padding_side = "left" if case.task == "causal-lm" else "right"
    model.generation_config.update(
        max_new_tokens=NEW_TOKENS, use_cache=True, pad_token_id=tokenizer.pad_token_id
    )
    arguments = library.Seq2SeqTrainingArguments(**arguments, predict_with_generate=True)
    ids = library.Seq2SeqTrainer(model, arguments, processing_class=tokenizer).predict(data).predictions
    tokenizer.batch_decode(ids.clip(min=0), skip_special_tokens=True)


def _with_trl(call: Call) -> None:
    """TRL predicts no margins. Its `evaluate` makes the same passes, and so stands in."""
    import trl

    case, kind = call.case, "DPO" if call.case.task == "dpo" else "Reward"
    data = datasets.Dataset.from_list(call.rows)
    is_training = call.action == "train"
    models = [case, CASES["dpo"]] if case.task == "dpo" else [case]  # the second is the reference
    trainer = getattr(trl, f"{kind}Trainer")(
        *(load_model(each, torch.float32) for each in models),
        args=getattr(trl, f"{kind}Config")(**call.arguments(), max_length=case.max_length),
        train_dataset=data if is_training else data.select([0]),  # it requires one
        eval_dataset=None if is_training else data,
        processing_class=tokenizer_of(case),
    )
    _run(trainer, call.action)


def _with_sentence_transformers(call: Call) -> None:
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(call.case.model)
    if call.action == "predict":
        with torch.autocast(model.device.type, DTYPES[call.precision], enabled=call.precision != "fp32"):
            model.encode([row["anchor"] for row in call.rows], normalize_embeddings=True)
        return
    arguments = st.SentenceTransformerTrainingArguments(**call.arguments())
    data = {f"{'train' if call.action == 'train' else 'eval'}_dataset": datasets.Dataset.from_list(call.rows)}
    trainer = st.SentenceTransformerTrainer(
        model, arguments, loss=MultipleNegativesRankingLoss(model), **data
    )
    _run(trainer, call.action)
