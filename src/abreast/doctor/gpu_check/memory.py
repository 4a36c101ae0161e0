"""The cases about memory: the plan's accuracy, fused attention, and the redo of a step that runs out."""

import copy
import ctypes
import gc
import resource
import shutil
import sys
import threading
from contextlib import ExitStack
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from abreast.doctor.gpu_check import reference
from abreast.doctor.gpu_check.cases import WORKLOADS, Case, Result, judge, memory_options
from abreast.doctor.gpu_check.gradients import saved_model
from abreast.doctor.gpu_check.rank import PreparedRun, Rank
from abreast.engine.engine import Engine

PLAN_LIMIT = 0.1
"""The plan's target, as in benchmarks/memory.py."""

VOCABULARY, TOKENS, EXAMPLES_PER_RANK = 2**14, 128, 32
ROOM_BYTES = 288 * 2**20
"""A rank's logits take 256 MiB. A forward pass holds two tensors of their size and a backward pass three, so
the whole fails going forward, a half fails going backward, and a quarter fits."""
LEARNING_RATE = 1024
"""Large, so that the rounding of the weights does not hide the gradient."""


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
    return judge(case, abs(predicted / peak - 1), PLAN_LIMIT, summary, note)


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


def check_out_of_memory(case: Case, rank: Rank) -> Result | None:
    """Make the allocator fail in a step of `Engine`, and check the redone step. Only rank 0 has a result."""
    if not rank.on_gpu and sys.platform != "linux":
        return Result("skipped", note="only Linux enforces RLIMIT_DATA")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Tanh(), nn.Linear(16, VOCABULARY))
    plain = copy.deepcopy(model)
    examples = list(torch.randint(VOCABULARY, (EXAMPLES_PER_RANK * rank.count, TOKENS)))
    attempted: list[int] = []

    def recorded_loss(model: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        attempted.append(batch.numel())
        return _summed_loss(model, batch), batch.numel()

    # cuBLAS allocates its workspaces at the first forward and backward pass. They must not take up the room.
    _summed_loss(copy.deepcopy(model).to(rank.device), examples[0][None].to(rank.device)).backward()
    with ExitStack() as limits:
        options: dict[str, Any] = case.options
        if rank.on_gpu:
            torch.cuda.empty_cache()
            options["memory_limit"] = torch.cuda.memory_reserved(rank.device) + ROOM_BYTES
            limits.callback(torch.cuda.set_per_process_memory_fraction, 1.0, rank.device)
        engine = Engine(
            model,
            optimizer=lambda parameters: torch.optim.SGD(parameters, LEARNING_RATE),
            loss=recorded_loss,
            collate=torch.stack,
            length=len,
            batch_size=len(examples),
            micro_batch_tokens=EXAMPLES_PER_RANK * TOKENS,
            **options,
        )
        if not rank.on_gpu:
            usual = resource.getrlimit(resource.RLIMIT_DATA)
            limits.callback(resource.setrlimit, resource.RLIMIT_DATA, usual)
            held = psutil.Process().memory_info().data
            resource.setrlimit(resource.RLIMIT_DATA, (held + ROOM_BYTES, usual[1]))
        engine.train_step(next(engine.steps(examples)))
    after = engine.state_dict()
    if rank.number > 0:
        return None

    if sum(attempted) <= EXAMPLES_PER_RANK * TOKENS:
        return Result("fail", note="No micro-batch was redone, so the memory limit had no effect.")
    for example in examples:
        (_summed_loss(plain, example[None]) / (len(examples) * TOKENS)).backward()
    gradients: dict[str, Any] = {name: weight.grad for name, weight in plain.named_parameters()}
    expected = {name: -LEARNING_RATE * gradient for name, gradient in gradients.items()}
    updates = {name: after[name] - weight.detach() for name, weight in plain.named_parameters()}
    error, _ = reference.worst_error(updates, expected, after)
    note = f"failed at {attempted[0]:,} tokens a micro-batch, redone at {attempted[-1]:,}"
    return Result("pass" if error <= reference.FP32_LIMIT else "fail", error, reference.FP32_LIMIT, note)


def _summed_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch.flatten()), batch.roll(-1, 1).flatten(), reduction="sum")
