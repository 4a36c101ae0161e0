"""Compares `train` with a plain fp32 loop on the CPU.

Under plain SGD, a weight's change is the sum of its gradients times the learning rate. Several steps also
show a gradient that was not cleared, or a cast of a weight that was kept too long.
"""

import copy
import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from abreast.compat.transformers import NO_HUB_KERNELS
from abreast.doctor.gpu_check import reference
from abreast.doctor.gpu_check.cases import Case, Result, judge
from abreast.doctor.gpu_check.rank import PreparedRun, Rank
from abreast.doctor.gpu_check.workloads import WORKLOADS, uneven_rows


class Course(NamedTuple):
    steps: int
    batch_size: int
    long_every: int
    learning_rate: float

    def rows(self, model: str) -> list[dict[str, Any]]:
        return uneven_rows(WORKLOADS[model].task, self.steps * self.batch_size, self.long_every)


COURSES = {"gradients": Course(3, 8, 8, 0.02), "long-tail": Course(12, 4, 24, 0.005)}
"""In the long tail, most micro-batches have fewer tokens in all than the run's longest example."""
SEED = 42
LORA_R, LORA_MODULES = 8, ["q_proj", "v_proj", "down_proj"]
TIMES_AUTOCAST = 4
"""The limit in 16 bits, over the error of a plain autocast loop."""
FSDP_ALLOWANCE = 1.5
"""FSDP gathers the weights in 16 bits, so it also rounds the embeddings and norms that autocast leaves."""
CPU = torch.device("cpu")


def check_gradients(case: Case, rank: Rank) -> Result | None:
    """Only rank 0 has a result."""
    output_dir, course = rank.output_dir(case), COURSES[case.check]
    options: dict[str, Any] = {
        "model": str(saved_model(case.model, rank)),
        "task": WORKLOADS[case.model].task,
        "train_file": course.rows(case.model),
        "optim": "sgd",
        "learning_rate": course.learning_rate,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "batch_size": course.batch_size,
        "max_steps": course.steps,
        "micro_batch_tokens": 192,
        "shuffle": False,
        "seed": SEED,
        "logging_steps": 1,
        "save_strategy": "no",
    }
    if case.model == "lora":
        options |= {"lora_r": LORA_R, "lora_alpha": LORA_R, "lora_target_modules": LORA_MODULES}
    summary = PreparedRun(case, rank, options).train()
    if rank.number > 0:
        return None

    # fp16 rightly skips a step whose scaled gradient overflows, and logs no norm for it.
    logged = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    steps = tuple(line["step"] for line in logged if line["grad_norm"] is not None)
    if not steps or (case.precision != "fp16" and len(steps) != course.steps):
        return Result("fail", note=f"Only {len(steps)} of {course.steps} steps had a finite gradient.")
    before = dict(initial_model(case.model, rank).named_parameters())
    after = dict(trained_model(case.model, rank, output_dir).named_parameters())
    expected, limit = expectation(case.model, case.precision, rank, course, steps)
    if math.isinf(limit):
        return Result("fail", note="The plain autocast loop is not finite, so there is no limit.")
    if case.precision != "fp32" and case.options["strategy"] == "fsdp":
        limit *= FSDP_ALLOWANCE
    updates = {name: (after[name] - before[name]).detach() for name in expected}
    error, tensor = reference.worst_error(updates, expected, before)
    notes = []
    if error > limit:
        notes.append(f"worst in {tensor}")
    if len(steps) < course.steps:
        notes.append(f"the loss scale skipped {course.steps - len(steps)} of {course.steps} steps")
    return judge(case, error, limit, summary, "; ".join(notes))


@functools.cache
def saved_model(name: str, rank: Rank) -> Path:
    """Each rank saves the same model for itself, so that none has to wait for another.

    The first call must come before the ranks join, after which transformers saves on rank 0 alone.
    """
    workload, folder = WORKLOADS[name], rank.folder / f"models-{rank.number}" / name
    config = transformers.AutoConfig.for_model(workload.model_type, **workload.config)
    torch.manual_seed(0)
    model = getattr(transformers, workload.auto_class).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # norms of one and biases of zero would hide a kernel that ignores them
                weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return folder


def load_model(name: str, folder: Path) -> Any:
    """With eager attention and no kernels from the hub, so that the reference is plain torch."""
    auto_class = getattr(transformers, WORKLOADS[name].auto_class)
    return auto_class.from_pretrained(folder, attn_implementation="eager", **NO_HUB_KERNELS)


def initial_model(name: str, rank: Rank) -> Any:
    """In fp32 on the CPU, with the weights that `train` starts from."""
    model = load_model(name, saved_model(name, rank))
    if name != "lora":
        return model
    import peft

    torch.manual_seed(SEED)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_R, lora_alpha=LORA_R, target_modules=LORA_MODULES)
    return peft.get_peft_model(model, adapter)


def trained_model(name: str, rank: Rank, output_dir: Path) -> Any:
    if name != "lora":
        return load_model(name, output_dir)
    import peft

    frozen = load_model(name, saved_model(name, rank))
    return peft.PeftModel.from_pretrained(frozen, output_dir, torch_device="cpu")


@functools.cache
def expectation(
    name: str, precision: str, rank: Rank, course: Course, steps: tuple[int, ...]
) -> tuple[reference.Tensors, float]:
    """The fp32 loop's updates in these steps, and how far a run in `precision` may be from them."""
    rows, size, rate = course.rows(name), course.batch_size, course.learning_rate
    batches = [reference.padded(rows[(step - 1) * size : step * size]) for step in steps]
    model = initial_model(name, rank)
    expected = reference.plain_updates(copy.deepcopy(model), batches, rate, CPU, "fp32")
    if precision == "fp32":
        return expected, reference.FP32_LIMIT
    autocast = reference.plain_updates(copy.deepcopy(model), batches, rate, rank.device, precision)
    error, _ = reference.worst_error(autocast, expected, dict(model.named_parameters()))
    # By luck, one autocast run may come out much closer than another order of summation would.
    return expected, TIMES_AUTOCAST * max(error, 2 * torch.finfo(reference.DTYPES[precision]).eps)
