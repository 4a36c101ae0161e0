"""Results that are slow to find and can always be found again, kept between runs as JSON.

A file that is missing, damaged or cannot be written costs only time. gzip's checksum shows damage.
"""

import gzip
import json
import logging
import zlib
from pathlib import Path
from typing import Any

from abreast.data.store import cache_folder
from abreast.errors import JobError
from abreast.files import write_whole


def recall(topic: str, key: str) -> Any:
    """Return what was remembered under this key, or None."""
    file = _file(topic, key)
    try:
        stored_key, value = json.loads(gzip.decompress(file.read_bytes()))
    except (OSError, EOFError, zlib.error, ValueError, TypeError) as error:
        logging.getLogger(__name__).debug("Nothing is read from %s: %s", file, error)
        return None
    return value if stored_key == key else None


def remember(topic: str, key: str, value: Any) -> None:
    """Of several processes that write one key, the last one's value stays."""
    file = _file(topic, key)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_whole(file, gzip.compress(json.dumps([key, value]).encode(), 1), shared=True, durable=False)
    except (OSError, JobError) as error:
        logging.getLogger(__name__).debug("Nothing is written to %s: %s", file, error)


def _file(topic: str, key: str) -> Path:
    return cache_folder() / topic / f"{key}.json.gz"
