"""Records and undoes changes to an optimizer's groups: those of the user's code, and a scheduler's step."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from abreast.errors import UsageError

Group = dict[str, Any]


def group_settings(group: Group) -> Group:
    """Return the group's settings that JSON can hold, with its number of weights as `params`."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, int | float | str)

    settings = {name: value for name, value in group.items() if is_plain(value)}
    return settings | {"lr": group["lr"] and float(group["lr"]), "params": len(group["params"])}


def describe_changes(
    groups: list[Group], initial: list[Group], scheduler: Any, names: Mapping[torch.Tensor, str]
) -> list[dict[str, Any]]:
    """`initial` has the settings of the groups that the optimizer began with. Their rates are left out."""
    changes = []
    for number, group in enumerate(groups):
        settings = group_settings(group)
        if number < len(initial):
            before = initial[number]
            settings = {key: value for key, value in settings.items() if before.get(key, value) != value}
            settings.pop("lr", None)
        change: dict[str, Any] = {"settings": settings}
        if settings.pop("params", None) is not None:
            change["weights"] = [names[weight] for weight in group["params"]]
        if len(initial) <= number < len(getattr(scheduler, "base_lrs", ())):
            change["base_lr"] = float(scheduler.base_lrs[number])
            if lambdas := getattr(scheduler, "lr_lambdas", None):
                change["lambda_of_group"] = lambdas.index(lambdas[number])
        changes.append(change)
    return changes


def update_groups(
    groups: list[Group], changes: list[dict[str, Any]], weights: Mapping[str, torch.Tensor]
) -> None:
    """Make the changes to the groups that the optimizer has."""
    for group, change in zip(groups, changes, strict=False):
        group.update({name: value for name, value in _settings(change).items() if name != "lr"})
        group["params"] += _weights(change, weights)[len(group["params"]) :]


def add_groups(
    optimizer: torch.optim.Optimizer,
    changes: list[dict[str, Any]],
    scheduler: Any,
    weights: Mapping[str, torch.Tensor],
) -> None:
    """Add the groups that the optimizer lacks, with the entries that the run gave the scheduler for them."""
    for number in range(len(optimizer.param_groups), len(changes)):
        change = changes[number]
        if "weights" not in change or change.get("lambda_of_group") == number:
            raise UsageError(
                f"The checkpoint's optimizer has a group {number} that a resume cannot rebuild, since its "
                "weights or its schedule came from your code. Add that group before resuming."
            )
        optimizer.add_param_group(_settings(change) | {"params": _weights(change, weights)})
        if "base_lr" in change and hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs.append(change["base_lr"])
        if "lambda_of_group" in change and hasattr(scheduler, "lr_lambdas"):
            scheduler.lr_lambdas.append(scheduler.lr_lambdas[change["lambda_of_group"]])


def _settings(change: dict[str, Any]) -> Group:
    return {
        name: tuple(each) if isinstance(each, list) else each for name, each in change["settings"].items()
    }


def _weights(change: dict[str, Any], weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    names = change.get("weights", ())
    if missing := [name for name in names if name not in weights]:
        raise UsageError(
            f"The run gave its optimizer the weight {missing[0]}, which is not there now. Make that weight, "
            "and add its group to the optimizer, before resuming."
        )
    return [weights[name] for name in names]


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
