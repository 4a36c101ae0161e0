"""Typed settings, read from files, flags, keywords and the Trainer's arguments objects."""

from abreast.options.checks import require_model, require_training_inputs
from abreast.options.config_file import read_config
from abreast.options.resolution import resolve, resolve_quietly
from abreast.options.settings import Precision, Settings, StrategyName, TaskName

__all__ = [
    "Precision",
    "Settings",
    "StrategyName",
    "TaskName",
    "read_config",
    "require_model",
    "require_training_inputs",
    "resolve",
    "resolve_quietly",
]
