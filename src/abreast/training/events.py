"""Sends a worker's events to its node's launcher, which shows them and passes them to the trackers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from abreast.cluster.ranks import Ranks
from abreast.notices import diverted

Send = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Events:
    """Every rank reports, and the first of each node is heard."""

    ranks: Ranks
    send: Send

    def report(self, kind: str, **details: Any) -> None:
        if self.ranks.local_rank == 0:
            self.send({"kind": kind, **details})

    def forwarding_notices(self) -> AbstractContextManager[None]:
        return diverted(lambda text: self.report("notice", text=text))
