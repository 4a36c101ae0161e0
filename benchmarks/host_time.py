"""The time that the host takes to issue a step, under abreast and under the Trainer, alternated.

A GPU cannot finish a step before its host has issued it. The models here have their real depth but are 16
wide, and a step has 8 tokens, so that on one CPU core next to all the time is the host's. Exits 1 if a target
is missed. Run nothing else on the machine meanwhile.
"""

import argparse
import copy
import itertools
import json
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import transformers

from abreast.checkpoints.store import CheckpointStore
from abreast.fast_paths.per_example_dropout import PerExampleDropout
from abreast.options import resolve
from abreast.planner.hardware import find_hardware
from abreast.run.prepare import prepare_job
from abreast.training.hook import LoopState
from abreast.training.job import Attempt
from abreast.training.worker import TrainingRun

IDS = list(range(10, 18))
_SHARED = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
_LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "decoder_start_token_id": 0}
MODELS = {
    "SmolLM2-135M": (
        transformers.LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **_LLAMA, **_SHARED),
        "CausalLM",
        "causal-lm",
        IDS,
    ),
    "T5-small": (transformers.T5Config(num_layers=6, **_T5, **_SHARED), "Seq2SeqLM", "seq2seq", IDS[:4]),
    "DistilBERT": (
        transformers.DistilBertConfig(n_layers=6, dim=16, hidden_dim=32, n_heads=2, **_SHARED),
        "SequenceClassification",
        "classification",
        1,
    ),
}
TARGETS = {"abreast": 1, "abreast, compiled": 0.5}
"""At most these multiples of the Trainer's time."""


class StepClock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def trainer_steps(model, rows, folder, given):
    """Return a function that takes some steps, and returns the moments at which they ended."""
    model = copy.deepcopy(model)
    model.config.use_cache = False
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=given.steps,
        save_strategy="no",
        bf16=given.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        disable_tqdm=True,
    )

    def take():
        clock = StepClock()
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return clock.ends

    return take


def abreast_steps(options, compiles, given):
    """The same for abreast's whole loop, with its hooks."""
    settings = resolve(options | {"compile": compiles, "precision": given.precision})
    job = prepare_job(settings, find_hardware(settings))
    attempt = Attempt(job, job.plan.layout, {}, CheckpointStore(settings.output_dir), None)
    as_on_a_gpu = mock.patch.object(PerExampleDropout, "unsupported_reason", return_value="to compare")
    with nullcontext() if given.per_example_dropout else as_on_a_gpu:
        loop = TrainingRun(attempt, lambda _: None)
    paths = loop.engine.fast_paths
    assert paths["unpadded"] is True, paths
    assert (paths["compiled"] is True) == compiles, paths
    epochs = (loop.engine.steps(loop.examples["train"], epoch) for epoch in itertools.count())
    steps = itertools.chain.from_iterable(epochs)

    def take():
        ends = []
        for step in itertools.islice(steps, given.steps):
            result = loop.engine.train_step(step)
            for hook in loop.hooks:
                hook.after_step(LoopState(job.schedule.steps, result.step), result)
            ends.append(time.perf_counter())
        return ends

    return take


def contenders_for(name, folder, given):
    config, head, task, labels = MODELS[name]
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    model.save_pretrained(folder / "model")
    rows = [{"input_ids": IDS, "labels": number % 2 if labels == 1 else labels} for number in range(1000)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"model": str(folder / "model"), "task": task, "train_file": str(folder / "rows.jsonl")}
    options |= {"batch_size": 1, "save_strategy": "no", "cuda_graphs": False, "output_dir": folder}
    masked = [row | {"attention_mask": [1] * len(IDS)} for row in rows]  # as a tokenizer gives them
    contenders = {"Trainer": trainer_steps(model, masked, folder, given)}
    contenders["abreast"] = abreast_steps(options, False, given)
    if given.compile:
        contenders["abreast, compiled"] = abreast_steps(options, True, given)
    return contenders


def milliseconds(contenders, rounds):
    times = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name, take in contenders.items():
            steps = [end - start for start, end in itertools.pairwise(take())]
            times[name] += steps if number else []  # the first round warms up
    return {name: 1000 * statistics.median(steps) for name, steps in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--per_example_dropout", action="store_true", help="as a CPU draws it, and no GPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=15)
    given = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    missed = False
    for name in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            times = milliseconds(contenders_for(name, Path(scratch), given), given.rounds)
        peer = times.pop("Trainer")
        figures = (f"{each} {ours:.1f} ms ({ours / peer:.2f})" for each, ours in times.items())
        print(f"{name}: Trainer {peer:.1f} ms;", "; ".join(figures), flush=True)
        missed |= any(ours / peer > TARGETS[each] for each, ours in times.items())
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
