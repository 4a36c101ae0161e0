"""Compares the allocator's own peak with the plan, and with what unfused attention would keep."""

import ctypes
import gc
import shutil
import threading
from typing import Any

import torch
import torch.distributed as dist

from abreast.doctor.gpu_check.cases import Case, Result, judge
from abreast.doctor.gpu_check.gradients import saved_model
from abreast.doctor.gpu_check.rank import PreparedRun, Rank
from abreast.doctor.gpu_check.workloads import WORKLOADS, memory_options

LIMIT = 0.1
"""The plan's target, as in benchmarks/memory.py."""


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, with names for the bytes in use in mapped blocks and in the heap."""

    _fields_ = [
        ("_first", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("_middle", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("_last", ctypes.c_size_t * 2),
    ]


def check_plan(case: Case, rank: Rank) -> Result:
    if not rank.on_gpu and not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return Result("skipped", note="counting a CPU's allocations needs glibc 2.33")
    run = PreparedRun(case, rank, memory_options(case.model, rank.on_gpu, rank.count))
    summary, peak = _measure(run, case, rank)
    memory = run.plan["memory_bytes"]
    predicted = memory["total"] - memory["overhead"]
    note = f"{summary['precision']}: predicted {predicted / 2**20:,.0f} MiB, allocated {peak / 2**20:,.0f}"
    return judge(case, abs(predicted / peak - 1), LIMIT, summary, note)


def check_attention(case: Case, rank: Rank) -> Result:
    """A whole padded run must take less than one layer's attention weights, which no fused kernel keeps."""
    workload = WORKLOADS[case.model]
    tokens = workload.config["max_position_embeddings"]
    options = {
        "model": str(saved_model(case.model, rank)),
        "task": workload.task,
        "train_file": [{"input_ids": [3 + place % 100 for place in range(tokens)]}] * rank.count,
        "batch_size": rank.count,
        "max_steps": 1,
        "save_strategy": "no",
    }
    summary, peak = _measure(PreparedRun(case, rank, options), case, rank)
    paths = summary["fast_paths"]
    if paths["unpadded"] is True or paths["skip_attention_mask"] is not True:
        return Result("fail", note="The model did not run padded and without a mask.", fast_paths=paths)
    table = workload.config["num_attention_heads"] * tokens**2 * torch.float32.itemsize
    note = f"allocated {peak / 2**20:,.0f} MiB, and unfused attention keeps {table / 2**20:,.0f} a layer"
    return judge(case, peak / table, 1, summary, note)


def _measure(run: PreparedRun, case: Case, rank: Rank) -> tuple[dict[str, Any], int]:
    """Return the run's summary, and the most that it allocated on any rank."""
    summary = run.train()  # the measured run comes second, when imports and cuBLAS's workspaces are there
    gc.collect()
    peaks: list[Any] = [None] * rank.count
    dist.all_gather_object(peaks, _gpu_peak(run, rank.device) if rank.on_gpu else _cpu_peak(run))
    if rank.number == 0:
        shutil.rmtree(rank.output_dir(case))
    return summary, max(peaks)


def _gpu_peak(run: PreparedRun, device: torch.device) -> int:
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    run.train()
    return torch.cuda.max_memory_allocated(device) - before


def _cpu_peak(run: PreparedRun) -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo

    def allocated() -> int:
        info = mallinfo2()
        return info.hblkhd + info.uordblks

    samples, ended = [allocated()], threading.Event()

    def sample() -> None:
        while not ended.wait(0.001):
            samples.append(allocated())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run.train()
    finally:
        ended.set()
        sampler.join()
    return max(samples) - samples[0]
