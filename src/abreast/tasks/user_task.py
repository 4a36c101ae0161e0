"""Finds a user's own task from `module:Class`, and identifies its code."""

import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import transformers

from abreast.errors import UsageError, did_you_mean
from abreast.fingerprint.values import describe_code
from abreast.tasks.base import Task
from abreast.tasks.objective import Objective


def load_task(name: str) -> type[Task]:
    """Import `module:Class` from the working folder or the Python path, or `path/to/file.py:Class`."""
    module_name, _, class_name = name.rpartition(":")
    folder = os.getcwd()
    if module_name.endswith(".py"):
        file = Path(module_name).expanduser().absolute()
        folder, module_name = str(file.parent), file.stem
    if folder not in sys.path:
        sys.path.insert(0, folder)  # the workers get this path too
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(f"task: cannot import {name} from {folder} or the Python path: {error}.") from error
    if not hasattr(module, class_name):
        raise UsageError(
            f"task: {module.__file__} has no {class_name}.{did_you_mean(class_name, dir(module))}"
        )
    return checked_task(getattr(module, class_name))


def checked_task(task: Any) -> type[Task]:
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UsageError(
            f"task must be a name or a subclass of abreast.Task (the class itself), not {task!r}."
        )
    if inspect.isabstract(task):
        raise UsageError(
            f"The task {task.name} must define {' and '.join(sorted(task.__abstractmethods__))}."
        )
    if not hasattr(transformers, str(getattr(task, "auto_class", ""))):
        raise UsageError(
            f"The task {task.name} must set auto_class to the name of a class in transformers, "
            'such as "AutoModelForQuestionAnswering".'
        )
    if not (isinstance(task.metrics, dict) and set(task.metrics.values()) <= {"max", "min"}):
        raise UsageError(f'{task.name}.metrics must give each name its direction: {{"accuracy": "max"}}.')
    return task


def is_built_in(task: Objective) -> bool:
    return type(task).__module__.startswith("abreast.tasks.")


def describe_task(task: Task) -> str:
    """Return a built-in task's name, or the checksum of a user's class and of all that its methods read."""
    return task.name if is_built_in(task) else f"{task.name}, {describe_code(type(task))}"
