"""Checks that the backward pass draws the dropout masks of the forward pass, and each step new ones.

No plain loop draws a fused kernel's masks, so there is no reference to compare with. But a step's masks
follow from its number. With the number fixed, the loss is a smooth function of the weights, and its slope
along the gradient must be the gradient's length.
"""

import re
from collections import defaultdict

import torch
from torch.nn.utils import get_total_norm

from abreast.doctor.gpu_check.cases import Case, Result, judge
from abreast.doctor.gpu_check.gradients import saved_model
from abreast.doctor.gpu_check.rank import PreparedRun, Rank, summary_of
from abreast.doctor.gpu_check.workloads import WORKLOADS, uneven_rows

LIMIT = 0.1
"""Rounding and curvature give about 0.01, and other masks in the backward pass over 0.3."""
_LOSS_CHANGE = 0.006
"""What moving the weights should do each way. Less would drown in fp16's rounding, and more would curve."""
_EXAMPLES, _MOST_SKIPPED_STEPS = 8, 8
_PROJECTION = re.compile(r"(.+)\.(query|key|c_attn|q|k)\.weight")
"""The weights that make the queries and keys, whose gradients depend most on attention's masks."""


def check_dropout(case: Case, rank: Rank) -> Result:
    workload = WORKLOADS[case.model]
    options = {
        "model": str(saved_model(case.model, rank)),
        "config_overrides": workload.dropout,
        "task": workload.task,
        "train_file": uneven_rows(workload.task, _EXAMPLES),
        "optim": "sgd",
        "learning_rate": 1,  # so that a step's update is minus its gradient
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "batch_size": _EXAMPLES,
        "micro_batch_tokens": 192,
        "save_strategy": "no",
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
    return judge(case, error, LIMIT, summary_of(engine), "" if error <= LIMIT else f"worst in {layer}")
