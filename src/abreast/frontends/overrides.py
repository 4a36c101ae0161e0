"""Finds the methods that a user has overridden, and refuses those that would be ignored in silence."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer import Trainer

from abreast.errors import UsageError

_OF_TRANSFORMERS_LOOP = {
    *("training_step", "get_batch_samples", "get_resumed_dataloader", "set_initial_training_values"),
    *("get_total_train_batch_size", "floating_point_ops", "store_flos"),
}
_PRIVATE_AND_CALLED = {
    *("__init__", "_validate_args", "_build_accelerator_args", "_hp_search_setup", "_report_to_hp_search"),
    *("_get_dataloader", "_get_train_sampler", "_get_eval_sampler", "_set_signature_columns_if_needed"),
    *("_remove_unused_columns", "_get_collator_with_removed_columns", "_prepare_input", "_prepare_inputs"),
    *("_evaluate", "_determine_best_metric", "_pad_tensors_to_max_len", "_get_output_dir"),
    *("_inner_training_loop", "_save", "_save_checkpoint", "_load_callback_state"),
    "_move_model_to_device",
}


def overrides(trainer: Any, *methods: str) -> bool:
    """Whether any of these methods is the user's, in a subclass or set on the object."""
    owners = (next(each for each in type(trainer).__mro__ if name in vars(each)) for name in methods)
    return bool(vars(trainer).keys() & set(methods)) or any(map(_is_users, owners))


def _is_users(kind: type) -> bool:
    return not kind.__module__.startswith(("abreast.", "transformers.", "builtins"))


def refuse_uncalled_methods(trainer: Any) -> None:
    for name, method in inspect.getmembers(Trainer, inspect.isfunction):
        is_uncalled = name in _OF_TRANSFORMERS_LOOP or (name[0] == "_" and name not in _PRIVATE_AND_CALLED)
        if is_uncalled and overrides(trainer, name):
            raise UsageError(
                f"{type(trainer).__name__} overrides {method.__name__}, which belongs to transformers' loop "
                "and would never be called. Override compute_loss, use a callback, or write a loop of your "
                "own on abreast.Engine."
            )


def taking_num_items(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    """Let a `compute_loss` that has no parameter `num_items_in_batch` be called with one."""
    accepted = inspect.signature(compute_loss).parameters.values()
    if any(each.name == "num_items_in_batch" or each.kind is each.VAR_KEYWORD for each in accepted):
        return compute_loss

    @functools.wraps(compute_loss)
    def without_count(*arguments: Any, num_items_in_batch: Any = None, **options: Any) -> Any:
        return compute_loss(*arguments, **options)

    return without_count


@contextlib.contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give those of these attributes that `owner` has other values inside."""
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update({name: values[name] for name in earlier})
    try:
        yield
    finally:
        vars(owner).update(earlier)
