"""dpo against TRL's DPOTrainer, alternated on the same pairs.

The pairs are Dolly's prompts, each with its own answer as the chosen one and another row's as the rejected
one. Time runs from before the reference's pass to the end of the last step. Exits 1 under 1.5 times the best
peer's speed, or above its memory. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import DATA, WORKLOADS

from abreast.cluster.devices import SMALL_KERNEL_CACHES, peak_memory_bytes

MODEL = WORKLOADS["causal-lm"].model
BATCH, MAX_LENGTH = 8, 256
PEERS = {
    "TRL": {"per_device_train_batch_size": 4},
    "TRL, a pair a pass": {"per_device_train_batch_size": 1},
    "TRL, a pair a pass, reference first": {
        "per_device_train_batch_size": 1,
        "precompute_ref_log_probs": True,
    },
}
"""All without gradient checkpointing, which TRL would turn on."""


def with_abreast(pairs: list[dict], folder: Path, precision: str) -> float:
    from abreast.checkpoints.store import CheckpointStore
    from abreast.options import resolve
    from abreast.planner.hardware import find_hardware
    from abreast.run.prepare import prepare_job
    from abreast.training.job import Attempt
    from abreast.training.worker import TrainingRun

    options = {
        "model": MODEL,
        "train_file": pairs,
        "batch_size": BATCH,
        "max_length": MAX_LENGTH,
        "devices": 1,
    }
    settings = resolve(options | {"output_dir": folder, "precision": precision, "num_train_epochs": 1})
    job = prepare_job(settings, find_hardware(settings))
    assert len(job.stores["train"]) == len(pairs), "both must train on every pair"
    loop = TrainingRun(Attempt(job, job.plan.layout, {}, CheckpointStore(folder), None), lambda event: None)
    started = time.perf_counter()
    loop.precompute_reference_outputs()
    for step in loop.engine.steps(loop.examples["train"]):
        loop.engine.train_step(step).require_finite(precision)
    return time.perf_counter() - started


def with_trl(pairs: list[dict], folder: Path, precision: str, options: dict) -> float:
    import datasets
    import torch
    import transformers
    import trl

    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in "ab"
    )
    if options.get("precompute_ref_log_probs"):
        reference = None
    arguments = trl.DPOConfig(
        str(folder),
        gradient_accumulation_steps=BATCH // options["per_device_train_batch_size"],
        max_length=MAX_LENGTH,
        num_train_epochs=1,
        bf16=precision == "bf16",
        gradient_checkpointing=False,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        **options,
    )
    tokenizer, data = transformers.AutoTokenizer.from_pretrained(MODEL), datasets.Dataset.from_list(pairs)
    started = time.perf_counter()  # the constructor runs the reference
    trl.DPOTrainer(model, reference, arguments, train_dataset=data, processing_class=tokenizer).train()
    return time.perf_counter() - started


def run_one(contender: str, steps: int, precision: str) -> None:
    import torch

    rows = [row for row in WORKLOADS["causal-lm"].rows(DATA) if len(row["prompt"]) < 2 * MAX_LENGTH]
    sample = random.Random(0).sample(rows, 2 * steps * BATCH)
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(sample[::2], sample[1::2], strict=True)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        seconds = (
            with_abreast(pairs, folder, precision)
            if contender == "abreast"
            else with_trl(pairs, folder, precision, PEERS[contender])
        )
    memory = peak_memory_bytes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(json.dumps([seconds, memory / 2**30]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.only:
        run_one(given.only, given.steps, given.precision)
        return 0
    runs = {contender: [] for contender in ["abreast", *given.peers]}
    for _ in range(given.rounds):
        for contender, figures in runs.items():
            words = [sys.executable, __file__, *sys.argv[1:], "--only", contender]
            output = subprocess.check_output(words, env=os.environ | SMALL_KERNEL_CACHES, text=True)
            figures.append(json.loads(output.splitlines()[-1]))
    medians = {
        name: list(map(statistics.median, zip(*figures, strict=True))) for name, figures in runs.items()
    }
    for name, (seconds, memory) in medians.items():
        print(f"{name}: {seconds:.1f} s, {memory:.2f} GiB")
    ours, best = medians.pop("abreast"), min(medians.values())
    print(f"{best[0] / ours[0]:.2f} times the best peer's speed, in {ours[1] / best[1]:.2f} times its memory")
    return int(best[0] / ours[0] < 1.5 or ours[1] > best[1])


if __name__ == "__main__":
    sys.exit(main())
