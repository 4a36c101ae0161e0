"""The cases about gradients: of `train`, under dropout, and of a `Trainer` with 16-bit weights."""

import copy
import functools
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils import get_total_norm

from abreast.compat.transformers import NO_HUB_KERNELS
from abreast.doctor.gpu_check import reference
from abreast.doctor.gpu_check.cases import WORKLOADS, Case, Result, judge, uneven_rows
from abreast.doctor.gpu_check.rank import PreparedRun, Rank, summary_of
from abreast.errors import UsageError
from abreast.frontends.arguments import TrainingArguments
from abreast.frontends.trainer import Trainer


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

DROPOUT_LIMIT = 0.1
"""Rounding and curvature give about 0.01, and other masks in the backward pass over 0.3."""
_LOSS_CHANGE = 0.006
"""What moving the weights should do each way. Less would drown in fp16's rounding, and more would curve."""
_MOST_SKIPPED_STEPS = 8
_PROJECTION = re.compile(r"(.+)\.(query|key|c_attn|q|k)\.weight")
"""The weights that make the queries and keys, whose gradients depend most on attention's masks."""

BF16_WEIGHTS_LIMIT = 2 * torch.finfo(torch.bfloat16).eps
_EXAMPLES = 8
"""No more than a Trainer's default batch, so that the first step has them all in any order."""


def _plain_sgd(case: Case, rank: Rank) -> dict[str, Any]:
    """Return options of `train` under which a weight's change is the sum of its gradients times the rate."""
    return {
        "model": str(saved_model(case.model, rank)),
        "task": WORKLOADS[case.model].task,
        "optim": "sgd",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "micro_batch_tokens": 192,
        "save_strategy": "no",
    }


def check_gradients(case: Case, rank: Rank) -> Result | None:
    """Compare `train` with a plain fp32 loop on the CPU. Only rank 0 has a result.

    Several steps also show a gradient that was not cleared, or a cast of a weight that was kept too long.
    """
    output_dir, course = rank.output_dir(case), COURSES[case.check]
    options = _plain_sgd(case, rank) | {
        "train_file": course.rows(case.model),
        "learning_rate": course.learning_rate,
        "batch_size": course.batch_size,
        "max_steps": course.steps,
        "shuffle": False,
        "seed": SEED,
        "logging_steps": 1,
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
    before = dict(_initial_model(case.model, rank).named_parameters())
    after = dict(_trained_model(case.model, rank, output_dir).named_parameters())
    expected, limit = _expectation(case.model, case.precision, rank, course, steps)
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


def _load_model(name: str, folder: Path) -> Any:
    """With eager attention and no kernels from the hub, so that the reference is plain torch."""
    auto_class = getattr(transformers, WORKLOADS[name].auto_class)
    return auto_class.from_pretrained(folder, attn_implementation="eager", **NO_HUB_KERNELS)


def _initial_model(name: str, rank: Rank) -> Any:
    """In fp32 on the CPU, with the weights that `train` starts from."""
    model = _load_model(name, saved_model(name, rank))
    if name != "lora":
        return model
    import peft

    torch.manual_seed(SEED)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=LORA_R, lora_alpha=LORA_R, target_modules=LORA_MODULES)
    return peft.get_peft_model(model, adapter)


def _trained_model(name: str, rank: Rank, output_dir: Path) -> Any:
    if name != "lora":
        return _load_model(name, output_dir)
    import peft

    frozen = _load_model(name, saved_model(name, rank))
    return peft.PeftModel.from_pretrained(frozen, output_dir, torch_device="cpu")


@functools.cache
def _expectation(
    name: str, precision: str, rank: Rank, course: Course, steps: tuple[int, ...]
) -> tuple[reference.Tensors, float]:
    """The fp32 loop's updates in these steps, and how far a run in `precision` may be from them."""
    rows, size, rate = course.rows(name), course.batch_size, course.learning_rate
    batches = [reference.padded(rows[(step - 1) * size : step * size]) for step in steps]
    model = _initial_model(name, rank)
    expected = reference.plain_updates(copy.deepcopy(model), batches, rate, CPU, "fp32")
    if precision == "fp32":
        return expected, reference.FP32_LIMIT
    autocast = reference.plain_updates(copy.deepcopy(model), batches, rate, rank.device, precision)
    error, _ = reference.worst_error(autocast, expected, dict(model.named_parameters()))
    # By luck, one autocast run may come out much closer than another order of summation would.
    return expected, TIMES_AUTOCAST * max(error, 2 * torch.finfo(reference.DTYPES[precision]).eps)


def check_dropout(case: Case, rank: Rank) -> Result:
    """Check that the backward pass draws the dropout masks of the forward pass, and each step new ones.

    No plain loop draws a fused kernel's masks, so there is no reference to compare with. But a step's masks
    follow from its number. With the number fixed, the loss is a smooth function of the weights, and its slope
    along the gradient must be the gradient's length.
    """
    workload = WORKLOADS[case.model]
    options = _plain_sgd(case, rank) | {
        "config_overrides": workload.dropout,
        "train_file": uneven_rows(workload.task, _EXAMPLES),
        "learning_rate": 1,  # so that a step's update is minus its gradient
        "batch_size": _EXAMPLES,
    }
    loop = PreparedRun(case, rank, options).loop()
    engine, weights = loop.engine, dict(loop.model.named_parameters())
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    step = next(engine.steps(loop.examples["train"]))

    def loss_at(shifts: dict[str, torch.Tensor], number: int = 1) -> float:
        for name, weight in weights.items():
            weight.detach().copy_(start[name] + shifts.get(name, 0))
        engine.state.progress.steps = number - 1
        return engine.train_step(step).loss

    for _ in range(_MOST_SKIPPED_STEPS):  # fp16 skips a step that overflows, and lowers its loss scale
        loss = loss_at({})
        if any(not weight.equal(start[name]) for name, weight in weights.items()):
            break
    else:
        return Result("fail", note="No step had a finite gradient.")
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, weight in weights.items():
        if found := _PROJECTION.fullmatch(name):
            layers[found[1]][name] = start[name] - weight.detach()
    if abs(loss_at({}, number=2) / loss - 1) < 1e-6:
        return Result("fail", note="Two steps drew the same dropout masks, or none.")

    errors = []
    for layer, gradients in layers.items():
        length = get_total_norm(gradients.values()).item()
        distance = _LOSS_CHANGE / length
        ahead, behind = (
            loss_at({name: gradient * (signed / length) for name, gradient in gradients.items()})
            for signed in (distance, -distance)
        )
        errors.append((abs((ahead - behind) / (2 * _LOSS_CHANGE) - 1), layer))
    error, layer = max(errors)
    return judge(
        case, error, DROPOUT_LIMIT, summary_of(engine), "" if error <= DROPOUT_LIMIT else f"worst in {layer}"
    )


def check_fp16_weights(case: Case, rank: Rank) -> Result:
    """Adam's state would be kept in fp16, where it underflows, so the run must be refused."""
    try:
        _run_trainer(case, rank, torch.float16, fp16=True)
    except UsageError as error:
        if "float16" not in str(error):
            raise
        return Result("pass", note="refused, as by transformers")
    return Result("fail", note="float16 weights were trained with fp16=True, which wrecks them.")


def check_bf16_weights(case: Case, rank: Rank) -> Result:
    """Under the default arguments, bf16 weights train in bf16, even on a card that only emulates it."""
    trainer = _run_trainer(case, rank, torch.bfloat16)
    plain = _load_model(case.model, saved_model(case.model, rank)).bfloat16().float()
    loss = plain(**_batch()).loss
    norm = get_total_norm(torch.autograd.grad(loss, list(plain.parameters())))
    first = trainer.state.log_history[0]
    error = torch.stack([first["loss"] / loss, first["grad_norm"] / norm]).sub(1).abs().max().item()
    assert trainer.engine is not None
    return judge(case, error, BF16_WEIGHTS_LIMIT, summary_of(trainer.engine))


def _batch() -> reference.Tensors:
    return reference.padded(uneven_rows("causal-lm", _EXAMPLES))


def _run_trainer(case: Case, rank: Rank, dtype: torch.dtype, **arguments: Any) -> Trainer:
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(case.model, rank), dtype=dtype)
    quiet: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments |= quiet | {"output_dir": str(rank.output_dir(case)), "logging_steps": 1}
    batch = _batch()
    rows = [{name: column[row] for name, column in batch.items()} for row in range(_EXAMPLES)]
    trainer = Trainer(model, TrainingArguments(**arguments), train_dataset=rows)
    trainer.train()
    return trainer
