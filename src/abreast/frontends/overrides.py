"""Refuses a method of the user's that abreast would never call, since it would be ignored in silence."""

from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback

from abreast.errors import UsageError

_ADVICE = {
    "training_step": "Override compute_loss, or use abreast.Engine for a loop of your own.",
    "get_train_dataloader": "Give the data as train_dataset and its collator as data_collator.",
    "_get_train_sampler": "Steps are drawn at random, or in order with train_sampling_strategy='sequential'.",
    "get_decay_parameter_names": "Override create_optimizer.",
    "_save": "Override save_model.",
    "_save_checkpoint": "Use a callback's on_save.",
    "_maybe_log_save_evaluate": "Use a callback.",
}
_OTHERS = "Use a callback, or abreast.Engine for a loop of your own."
_EVENTS_NEVER_SENT = {
    "on_pre_optimizer_step": "The gradients are scaled and applied in one go; the log has their norm.",
    "on_substep_end": "The micro-batches of a step are abreast's own. Use on_step_end.",
}


def refuse_uncalled_methods(subclass: type, base: type) -> None:
    """`base` is abreast's class. Its own methods are all called, but for `get_train_dataloader`."""
    own = [each for each in subclass.__mro__ if not each.__module__.startswith(("abreast.", "builtins"))]
    names = {name for each in own for name, value in vars(each).items() if _is_method(value)}
    if not (unknown := {name for name in names if not hasattr(base, name) or name in _ADVICE}):
        return
    from transformers import Seq2SeqTrainer as Original  # slow to import

    for name in sorted(unknown):
        if hasattr(Original, name):
            raise UsageError(
                f"{subclass.__name__} overrides {name}, which abreast's Trainer never calls. "
                f"{_ADVICE.get(name, _OTHERS)}"
            )


def _is_method(value: Any) -> bool:
    return callable(value) or isinstance(value, staticmethod | classmethod)


def refuse_unsent_events(callbacks: Iterable[Any]) -> None:
    for callback in callbacks:
        for event, advice in _EVENTS_NEVER_SENT.items():
            is_users = not type(callback).__module__.startswith("transformers.")
            if is_users and getattr(type(callback), event, None) not in (
                None,
                getattr(TrainerCallback, event),
            ):
                raise UsageError(
                    f"{type(callback).__name__} defines {event}, which abreast never calls. {advice}"
                )
