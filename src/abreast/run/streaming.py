"""Decides whether a run streams its training data, and finds the sample from which it is prepared."""

from collections.abc import Sequence

from abreast.data import Table
from abreast.data.streaming.opening import needs_streaming
from abreast.data.streaming.shard import NotStreamableError
from abreast.data.streaming.stream import Stream
from abreast.errors import UsageError
from abreast.notices import logger
from abreast.options import Settings
from abreast.run.sources import Mixture, expected_columns, weighted_sources
from abreast.tasks.base import Task
from abreast.tasks.classification import MultiLabelClassification
from abreast.tasks.sources import has_classes
from abreast.tasks.text.label_columns import label_column
from abreast.tasks.token_classification import tag_column


def require_streamable_settings(settings: Settings, *, has_steps: bool) -> None:
    """`has_steps` is false for a preview, which needs no schedule."""
    if not settings.streaming or settings.max_train_samples:
        return
    if settings.validation_split_percentage and settings.do_eval and settings.validation_file is None:
        raise NotStreamableError(
            "validation_split_percentage needs all examples; give validation_file instead"
        )
    if has_steps and settings.max_steps is None:
        raise NotStreamableError("the length of a stream is not known; give max_steps")
    for name in ("eval_strategy", "save_strategy", "logging_strategy"):
        if has_steps and getattr(settings, name) == "epoch":
            raise NotStreamableError(f"the steps of an epoch are not known; give {name} steps")


def require_streamable_task(task: Task, sample: Table) -> None:
    if type(task).precompute_reference_outputs is not Task.precompute_reference_outputs:
        raise NotStreamableError(f"{task.name} first runs the untrained model over the examples")
    if isinstance(task, MultiLabelClassification):
        raise NotStreamableError("the classes of a multi-label task are found in all rows")
    if has_classes(task) and not task.settings.regression:
        for shape in sample.by_shape():
            is_tagger = task.name == "token-classification"
            settings = task.settings
            column = (
                tag_column(shape, settings, required=True) if is_tagger else label_column(shape, settings)
            )
            if column and not shape.class_names(column):
                raise NotStreamableError(
                    f"the classes of {column!r} are found in all rows; declare them as a ClassLabel"
                )


def without_streaming(settings: Settings, reason: str) -> Settings:
    """Return the settings that tokenize first, and say why. Refuse data that only a stream can read."""
    weighted = [source for _, source in weighted_sources(settings)] if settings.train_weights else []
    sources = [*(weighted or [settings.train_file]), settings.validation_file, settings.test_file]
    if any(map(needs_streaming, sources)):
        raise UsageError(
            f"This run cannot be streamed, as {reason}. Data on S3 and an IterableDataset are read only as a "
            "stream, so change that, or give local files."
        )
    logger.warning(f"streaming: all the data is tokenized first, as {reason}.")
    return settings.model_copy(update={"streaming": False})


def take_streams(settings: Settings, table: Table | None) -> tuple[Sequence[Stream], Table | None]:
    """Return the streams to train on, if there are any, and the table to prepare the run from."""
    sources = table.sources if isinstance(table, Mixture) else [table]
    streams = [source for source in sources if isinstance(source, Stream)]
    if not streams or settings.max_train_samples:  # so many examples are cached as usual
        return [], table
    if isinstance(table, Mixture):
        return streams, Mixture([stream.sample for stream in streams], expected_columns(settings))
    return streams, streams[0].sample
