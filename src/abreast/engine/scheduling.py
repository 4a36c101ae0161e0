"""Steps a learning rate scheduler in a way that can be taken back."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch


def step_undoably(scheduler: Any, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """Step the scheduler, and return a function that puts it and the optimizer's rates back."""
    if hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict"):
        state, load = dict(scheduler.state_dict()), scheduler.load_state_dict
    else:  # a user's own class, which needs only a `step`
        state, load = dict(vars(scheduler)), vars(scheduler).update
    # Some schedules move the momentum too, and a rate that is a tensor is changed in place.
    groups = [
        {name: copy.deepcopy(value) for name, value in group.items() if name in ("lr", "momentum", "betas")}
        for group in optimizer.param_groups
    ]
    with warnings.catch_warnings():  # an optimizer that skipped its first step has not been called yet
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        scheduler.step()
    stepped = [dict(group) for group in optimizer.param_groups]

    def undo() -> None:
        load(state)
        for group, before, after in zip(optimizer.param_groups, groups, stepped, strict=False):
            # A value that the user's code has set since then stays.
            group.update({name: value for name, value in before.items() if group[name] is after[name]})

    return undo
