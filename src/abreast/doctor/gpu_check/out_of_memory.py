"""Makes the allocator really fail in a step of `Engine`, and checks the gradient of the step's redo."""

import copy
import resource
import sys
from contextlib import ExitStack
from typing import Any

import psutil
import torch
from torch import nn

from abreast.doctor.gpu_check import reference
from abreast.doctor.gpu_check.cases import Case, Result
from abreast.doctor.gpu_check.rank import Rank
from abreast.engine.engine import Engine

VOCABULARY, TOKENS, EXAMPLES_PER_RANK = 2**14, 128, 32
ROOM_BYTES = 288 * 2**20
"""A rank's logits take 256 MiB. A forward pass holds two tensors of their size and a backward pass three, so
the whole fails going forward, a half fails going backward, and a quarter fits."""
LEARNING_RATE = 1024
"""Large, so that the rounding of the weights does not hide the gradient."""


def check_out_of_memory(case: Case, rank: Rank) -> Result | None:
    """Only rank 0 has a result."""
    if not rank.on_gpu and sys.platform != "linux":
        return Result("skipped", note="only Linux enforces RLIMIT_DATA")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Tanh(), nn.Linear(16, VOCABULARY))
    plain = copy.deepcopy(model)
    examples = list(torch.randint(VOCABULARY, (EXAMPLES_PER_RANK * rank.count, TOKENS)))
    attempted: list[int] = []

    def recorded_loss(model: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, int]:
        attempted.append(batch.numel())
        return summed_loss(model, batch), batch.numel()

    # cuBLAS allocates its workspaces at the first forward and backward pass. They must not take up the room.
    summed_loss(copy.deepcopy(model).to(rank.device), examples[0][None].to(rank.device)).backward()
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
        (summed_loss(plain, example[None]) / (len(examples) * TOKENS)).backward()
    gradients: dict[str, Any] = {name: weight.grad for name, weight in plain.named_parameters()}
    expected = {name: -LEARNING_RATE * gradient for name, gradient in gradients.items()}
    updates = {name: after[name] - weight.detach() for name, weight in plain.named_parameters()}
    error, _ = reference.worst_error(updates, expected, after)
    note = f"failed at {attempted[0]:,} tokens a micro-batch, redone at {attempted[-1]:,}"
    return Result("pass" if error <= reference.FP32_LIMIT else "fail", error, reference.FP32_LIMIT, note)


def summed_loss(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch.flatten()), batch.roll(-1, 1).flatten(), reduction="sum")
