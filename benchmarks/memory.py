"""The plan's predictions against measured peaks, for five architectures under every strategy."""

import argparse
import ctypes
import gc
import itertools
import random
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.running import attempt_for, job_for, on_ranks

from abreast.training.worker import train_on_this_rank

VOCABULARY, TOKENS, TARGET_TOKENS = 16_000, 192, 48
WIDTHS = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "intermediate_size": 1536}
SIDES = {"layers": 3, "attention_heads": 8, "ffn_dim": 2048}
MODELS = {
    "gpt2": ("causal-lm", {"n_embd": 512, "n_layer": 6, "n_head": 8}),
    "llama": ("causal-lm", WIDTHS | {"num_key_value_heads": 4, "head_dim": 64}),
    "bert": ("classification", WIDTHS),
    "t5": ("seq2seq", {"num_layers": 3, "num_decoder_layers": 3}),
    "bart": (
        "seq2seq",
        {"d_model": 512}
        | {f"{side}_{name}": SIDES[name] for side in ("encoder", "decoder") for name in SIDES},
    ),
}


def rows(task: str) -> list[dict]:
    def ids(count: int) -> list[int]:
        return [random.randrange(10, VOCABULARY) for _ in range(count)]

    labels = {
        "seq2seq": lambda: {"labels": ids(TARGET_TOKENS)},
        "classification": lambda: {"labels": random.randrange(2)},
    }
    return [{"input_ids": ids(TOKENS), **labels.get(task, dict)()} for _ in range(16)]


def allocation_counter() -> Callable[[], int]:
    """glibc's `hblkhd + uordblks`. torch's profiler would miss what gloo's threads take and free."""

    class MallocInfo(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    return lambda: sum(mallinfo2().counts[4:8:3])


def tensor_peak(attempt) -> int:
    """By the allocator's own count, which the planner has no part in."""
    if torch.cuda.is_available():
        train_on_this_rank(attempt)
        return torch.cuda.max_memory_allocated()
    gc.collect()
    allocated_bytes = allocation_counter()
    before, peak, ended = allocated_bytes(), 0, threading.Event()

    def sample() -> None:
        nonlocal peak
        while not ended.wait(0.001):
            peak = max(peak, allocated_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    train_on_this_rank(attempt)
    ended.set()
    sampler.join()
    return peak - before


def measure(attempt) -> tuple[int, int]:
    """Tensors are counted in a second run, when all that is imported or cached is already there."""
    return train_on_this_rank(attempt)["peak_memory_bytes"], tensor_peak(attempt)


def trains_under_a_limit(limit_gib: float) -> bool:
    """distilgpt2 exceeds the limit as replicas. Checkpoints and the saving of the model count too."""
    peaks = {}
    for name, choice in {"ddp": {"strategy": "ddp"}, "auto": {"memory_limit": f"{limit_gib}GiB"}}.items():
        with tempfile.TemporaryDirectory() as scratch:
            options = {"train_file": rows("causal-lm"), "batch_size": 2, "max_steps": 3, "save_steps": 2}
            job = job_for(2, model="distilbert/distilgpt2", output_dir=scratch, **options, **choice)
            assert job.plan.fits, job.plan.verdict()
            peaks[name] = (
                on_ranks(2, scratch, train_on_this_rank, attempt_for(job))[0]["peak_memory_bytes"] / 2**30
            )
        print(
            f"{choice}: {job.plan.layout}, predicted {job.plan.memory.total / 2**30:.2f}, "
            f"peak {peaks[name]:.2f} GiB"
        )
    return peaks["auto"] < limit_gib < peaks["ddp"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=list(MODELS))
    parser.add_argument("--strategies", nargs="+", default=["ddp", "zero1", "fsdp"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--limit", type=float, default=1.8, help="GiB, for the run under a limit; 0 skips it")
    given = parser.parse_args()
    print(
        "| Model | Strategy | Tensors, MiB | Predicted | Process, "
        "MiB | Predicted |\n|---|---|---|---|---|---|"
    )
    worst = 0.0
    for name, strategy in itertools.product(given.models, given.strategies):
        task, config = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            job = job_for(
                2,
                config_name=name,
                config_overrides=config | {"vocab_size": VOCABULARY},
                task=task,
                train_file=rows(task),
                batch_size=8,
                max_steps=2,
                micro_batch_tokens=2 * (TOKENS + TARGET_TOKENS * (task == "seq2seq")),
                strategy=strategy,
                precision=given.precision,
                activation_checkpointing=given.checkpointing,
                save_strategy="no",
                output_dir=scratch,
            )
            resident, tensors = map(max, zip(*on_ranks(2, scratch, measure, attempt_for(job)), strict=True))
        errors = job.plan.memory.tensors / tensors - 1, job.plan.memory.total / resident - 1
        print(
            f"| {name} | {strategy} | {tensors / 2**20:.0f} | {errors[0]:+.1%} | {resident / 2**20:.0f} | "
            f"{errors[1]:+.1%} |",
            flush=True,
        )
        worst = max(worst, abs(errors[0]) / 0.1, 0 if job.plan.hardware.kind.is_gpu else abs(errors[1]) / 0.2)
    return int((given.limit and not trains_under_a_limit(given.limit)) or worst > 1)


if __name__ == "__main__":
    sys.exit(main())
