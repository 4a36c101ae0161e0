"""Opens whatever the user gave as data as a `Stream`."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from abreast.data import paths
from abreast.data.python_tables import is_instance, is_iterable_dataset, python_table
from abreast.data.sources import (
    Splits,
    as_paths,
    explained_load,
    find_splits,
    is_saved_dataset,
    is_untyped_csv,
    load_from_disk,
    named_splits,
)
from abreast.data.streaming.remote import ReadError, RemoteFile, find_on_s3, hub_file, retried
from abreast.data.streaming.shard import DatasetShard, FileShard, IterableShard, Shard, TableShard
from abreast.data.streaming.stream import Stream
from abreast.errors import UsageError


def needs_streaming(source: Any) -> bool:
    """Whether only a stream can read this."""
    return is_iterable_dataset(source) or any(str(path).startswith("s3://") for path in as_paths(source))


def open_stream(source: Any, *, name: str, encoding: str | None, expected: Collection[str]) -> Stream:
    """Open what `open_table` does, or data on S3, or an `IterableDataset`."""
    given = as_paths(source)
    title = str(given[0]) if len(given) == 1 else name
    try:
        if not given:
            return Stream(name, [_shard_of(source, name)], expected)
        if len(given) == 1 and is_saved_dataset(given[0]):
            return Stream(title, [DatasetShard(load_from_disk(Path(given[0])), title)], expected)
        files: list[Any] = []
        for path in given:
            is_on_s3 = str(path).startswith("s3://")
            files += find_on_s3(str(path), name) if is_on_s3 else paths.find_files(path, name)
        stream = Stream(title, [FileShard(file, encoding, expected) for file in files], expected)
    except ReadError as error:  # nothing has started yet
        raise UsageError(str(error)) from error
    paths.note_unread_files(stream, given, files)
    return stream


def stream_dataset(
    name: str,
    config_name: str | None,
    wanted: Collection[str],
    *,
    cache_dir: str | None,
    token: str | None,
    encoding: str | None,
    expected: Collection[str],
) -> dict[str, Stream]:
    """Open those of the `wanted` splits that a data set on the hub or in a folder has."""

    def resolve(location: str) -> Splits:
        with explained_load(name, token):
            return retried(lambda: _resolve(location, config_name, cache_dir, token), name)

    streams = {}
    for split, (title, rows) in named_splits(name, find_splits(name, config_name, resolve)[0]).items():
        if split not in wanted:
            continue
        with explained_load(name, token):
            if isinstance(rows, list):
                shards: list[Shard] = [FileShard(_file_at(file, token), encoding, expected) for file in rows]
            elif is_iterable_dataset(rows):
                count = rows.num_shards
                titles = [f"{title}, shard {number}" if count > 1 else title for number in range(count)]
                shards = [IterableShard(rows.shard(count, n), each) for n, each in enumerate(titles)]
            else:
                shards = [DatasetShard(rows, title)]
            streams[split] = Stream(title, shards, expected)
    return streams


def _shard_of(source: Any, name: str) -> Shard:
    if is_iterable_dataset(source):
        return IterableShard(source, name)
    if is_instance(source, "datasets", "Dataset") and source.format["type"] != "custom":
        return DatasetShard(source, name)
    return TableShard(python_table(source, name))


def _file_at(place: str | Path, token: str | None) -> Path | RemoteFile:
    return Path(place) if os.path.isfile(place) else hub_file(str(place), token)


def _resolve(location: str, config_name: str | None, cache_dir: str | None, token: str | None) -> Splits:
    """Return each split's files if our readers, which can seek, read them as `datasets` would."""
    import datasets

    builder = datasets.load_dataset_builder(location, config_name, cache_dir=cache_dir, token=token)
    files = {str(split): list(names) for split, names in (builder.config.data_files or {}).items()}
    has_usual_names = all(paths.format_of(Path(file)) for names in files.values() for file in names)
    if files and has_usual_names and (is_untyped_csv(builder) or _is_read_as_written(builder)):
        return files
    return dict(builder.as_streaming_dataset())


def _is_read_as_written(builder: Any) -> bool:
    config, features = builder.config, builder.info.features
    if builder.name == "parquet":  # a card may name classes that the files do not
        return not (config.columns or config.filters or "ClassLabel" in repr(features))
    return builder.name == "json" and not (features or config.field or config.encoding != "utf-8")
