"""Shares among the nodes how each rank has ended, and which signals have come, in one run of the workers.

Any node may close the status, and later messages do not count. So all nodes judge the same facts.
"""

import dataclasses
import time
from typing import Any

from abreast.launcher.rendezvous.nodes import RemoteError, safe_text
from abreast.launcher.workers.launch import Launch
from abreast.launcher.workers.process import Died, Ending, Returned
from abreast.launcher.workers.tracebacks import Failure, StackFrame
from abreast.redaction import secret_values

LOCAL_FIELDS = ("time", "pickled_exception", "pickled_class")  # these mean nothing on another node


class JobStatus:
    def __init__(self, launch: Launch) -> None:
        self.endings: list[Ending | None] = [None] * launch.world_size
        """Indexed by global rank. Each has the time of its arrival here, since nodes share no clock."""
        self.signals: list[int] = []
        self.is_closed = False
        self._launch = launch
        self._topic = launch.nodes.new_topic()
        self._own_endings: dict[int, Ending] = {}
        self._posted: set[tuple[Any, ...]] = set()
        self._posts_read = 0
        self._secrets = secret_values(launch.environment)

    def add_signals(self, numbers: list[int]) -> None:
        for number in numbers:
            self._post_once("signal", number)

    def add_endings(self, local_endings: list[Ending | None]) -> None:
        by_rank = zip(self._launch.ranks, local_endings, strict=True)
        new = {rank: ending for rank, ending in by_rank if ending and rank not in self._own_endings}
        self._own_endings |= new
        for rank in sorted(new, key=lambda rank: new[rank].time):
            fields = {name: value for name, value in vars(new[rank]).items() if name not in LOCAL_FIELDS}
            self.post("ending", rank, {name: self._redacted(value) for name, value in fields.items()})

    def post(self, kind: str, *values: Any) -> None:
        """Send a message that every node's `update` will return."""
        self._launch.nodes.post(self._topic, [kind, *self._redacted(values)])

    def close(self) -> None:
        self._post_once("close")

    def update(self) -> list[tuple[int, list[Any]]]:
        """Apply what all nodes have posted, and return the other messages. Raise if a node has gone."""
        messages: list[tuple[int, list[Any]]] = []
        for node, post in self._launch.nodes.read(self._topic)[self._posts_read :]:
            match post:
                case ["signal", number]:
                    self.signals.append(number)
                case ["ending", rank, fields]:
                    self.endings[rank] = _from_json(fields, self._own_endings.get(rank))
                case ["close"]:
                    self.is_closed = True
                    return messages
                case _:
                    messages.append((node, post))
            self._posts_read += 1
        self._launch.nodes.require_all(self._topic)
        return messages

    def _post_once(self, *message: Any) -> None:
        if message not in self._posted:
            self._posted.add(message)
            self.post(*message)

    def _redacted(self, value: Any) -> Any:
        """Mask secrets before a value is posted, since only this node knows its own."""
        if isinstance(value, RemoteError):
            return value._replace(message=self._redacted(value.message))
        if isinstance(value, list | tuple):
            return [self._redacted(item) for item in value]
        return safe_text(value, self._secrets) if isinstance(value, str) else value


def _from_json(fields: dict[str, Any], own: Ending | None) -> Ending:
    now = time.monotonic()
    if not fields:
        return Returned(now)
    if "returncode" in fields:
        return Died(now, **fields)
    fields["frames"] = [StackFrame(*frame) for frame in fields["frames"]]
    fields["deliberate"] = fields["deliberate"] and RemoteError(*fields["deliberate"])
    if isinstance(own, Failure):  # which still has its pickled exception
        return dataclasses.replace(own, time=now, **fields)
    return Failure(now, **fields)
