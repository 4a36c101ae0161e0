"""Lets the launchers of one job exchange values and errors, once they are connected.

Each launcher is called a node, though a scheduler may have started several on one host (see `Placement`).
"""

import importlib
import itertools
import math
import re
import signal
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from abreast.cluster.schedulers import Placement
from abreast.cluster.signals import Interrupted, collected_signals
from abreast.errors import AbreastError, JobError, printable
from abreast.launcher.rendezvous.addresses import LOOPBACK_ADDRESS
from abreast.launcher.rendezvous.messages import CUT_OFF, LOST, WORKER_STORE, Message, MessageLog
from abreast.redaction import redact

T = TypeVar("T")

POLL_SECONDS = 0.02
FAILED = "failed"
FINISHED = "finished"

MAX_TEXT_LENGTH = 1 << 17
OUR_CLASS = re.compile(r"(abreast(?:\.[a-z]\w*)+):(\w+)")


class RemoteError(NamedTuple):
    """An error as it travels to other nodes: a class name and a message, never a pickle."""

    class_name: str
    message: str
    signal: int | None = None

    @classmethod
    def of(cls, error: BaseException) -> "RemoteError":
        """Describe `error`. A class from outside abreast becomes its nearest base in it, or `JobError`."""
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted(signal.SIGINT)
        elif not isinstance(error, AbreastError):
            error = JobError(summary_of(error))
        bases = [base for base in type(error).__mro__ if issubclass(base, AbreastError)]
        name = next(filter(OUR_CLASS.fullmatch, (f"{base.__module__}:{base.__qualname__}" for base in bases)))
        return cls(name, str(error), error.signal if isinstance(error, Interrupted) else None)

    def rebuild(self, where: str, error_class: type[AbreastError] | None = None) -> AbreastError:
        """Create the error again, with `where` before its message unless that is empty."""
        message = f"{where}: {self.message}" if where else self.message
        if self.signal:
            return Interrupted(self.signal, message)
        error_class = error_class or _our_class(self.class_name)
        return error_class.__new__(error_class, message)  # a subclass's __init__ may take anything


def safe_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask secrets, shorten, and escape terminal controls. An error can quote data or HTTP headers."""
    text = redact(text, secrets)
    if len(text) > MAX_TEXT_LENGTH:  # only now, since shortening could cut a secret in two
        text = f"{text[: MAX_TEXT_LENGTH // 2]} [...] {text[-MAX_TEXT_LENGTH // 2 :]}"
    return printable(re.sub(r"\r\n?", "\n", text))


def summary_of(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: sys.exit({error.code!r}) was called"
    return "".join(traceback.format_exception_only(error)).strip()


def _our_class(name: str) -> type[AbreastError]:
    """Return abreast's error class of that name, or `JobError` if this version has none."""
    if not (parts := OUR_CLASS.fullmatch(name)):
        return JobError
    try:
        found = getattr(importlib.import_module(parts[1]), parts[2], None)
    except ModuleNotFoundError:
        return JobError
    return found if isinstance(found, type) and issubclass(found, AbreastError) else JobError


class NodeLost(JobError):
    """Another node's command was killed, or the link to it is down."""


class Member(NamedTuple):
    rank: int
    host: str
    address: str
    title: str = "node 0"
    """A scheduler's task keeps the number that it was given."""

    def __str__(self) -> str:
        return f"{self.title} ({self.host}, {self.address})"


class Nodes:
    """The nodes of a job; by default this one alone. Every node must make the same calls in one order."""

    def __init__(self, log: MessageLog | None = None, members: dict[str, Member] | None = None) -> None:
        self._log = log or MessageLog()
        self._set_members(members or {self._log.me: Member(0, "localhost", LOOPBACK_ADDRESS)})
        self.count = len(self.members)
        self.placement = Placement()
        self._topic_numbers = itertools.count()
        self._posts: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        self._departure: AbreastError | None = None

    def _set_members(self, by_sender: dict[str, Member]) -> None:
        self._by_sender = by_sender
        self.members: Sequence[Member] = sorted(by_sender.values())
        self.rank = by_sender[self._log.me].rank

    @property
    def shows_output(self) -> bool:
        """Whether this command prints to the terminal. Of commands that share one, only the first does."""
        return self.placement.shows_output

    def reorder(self, order: Sequence[int]) -> None:
        """Renumber the nodes. `order` holds their present ranks, and node 0 stays first."""
        new = {rank: place for place, rank in enumerate(order)}
        members = {sender: old._replace(rank=new[old.rank]) for sender, old in self._by_sender.items()}
        self._set_members(members)
        for posts in self._posts.values():  # of nodes that are ahead of this one
            posts[:] = [(new[rank], value) for rank, value in posts]

    def gather(self, value: Any, topic: str | None = None) -> list[Any]:
        """Return every node's JSON-able `value`, by node rank. Wait for as long as the nodes are alive."""
        topic = topic or self.new_topic()

        def is_complete() -> bool:
            if len(self.read(topic)) == self.count:
                return True
            self.require_all(topic)
            return False

        self.post(topic, value)
        wait_until(is_complete)
        values = dict(self._posts.pop(topic))
        return [values[rank] for rank in range(self.count)]

    @contextmanager
    def holding(self, lock: AbstractContextManager[None]) -> Iterator[None]:
        """Take `lock` on one node after another, so that the first of those on a shared disk holds it."""
        with ExitStack() as held:
            for rank in range(self.count):
                if rank == self.rank:
                    held.enter_context(lock)
                self.gather(None)
            yield

    def new_topic(self) -> str:
        return str(next(self._topic_numbers))

    def post(self, topic: str, value: Any = None) -> None:
        self._log.post(topic, value)

    def read(self, topic: str) -> list[tuple[int, Any]]:
        """Return the rank and value of each post so far, in the order that all nodes share."""
        for message in () if self._departure else self._log.unread():  # stop where a node left
            if member := self._by_sender.get(message.sender):  # else a latecomer, which refuses itself
                if error := departure(message, member, self.members[0]):
                    self._departure = error
                    break
                self._posts[message.topic].append((member.rank, message.value))
        return self._posts[topic]

    def require_all(self, topic: str) -> None:
        """Raise if, as of the last `read`, a node has gone that we would wait for under `topic`."""
        if self._departure:
            raise self._departure
        if topic != FINISHED and (finished := self._posts[FINISHED]):
            raise JobError(
                f"{self.members[finished[0][0]]} finished while this node waited for it. "
                "Run the same command on every node."
            )

    def open_worker_store(self) -> int:
        """Have node 0 open a fresh store for one group of workers, and return its port."""
        self.close_worker_store()
        self.gather(None)
        return self.read(WORKER_STORE)[-1][1]

    def close_worker_store(self) -> None:
        """On node 0, drop the connections to the workers' store, by having a fresh one take its place."""
        if self.rank == 0:
            self.post(WORKER_STORE)

    def finish(self) -> None:
        self.gather(None, FINISHED)


def post_failure(log: MessageLog, error: BaseException) -> None:
    """Tell the other nodes that this one leaves with `error`, which they then raise too."""
    remote = RemoteError.of(error)
    log.post(FAILED, remote._replace(message=safe_text(remote.message)))


def departure(message: Message, sender: Member, master: Member) -> AbreastError | None:
    """Return the error to raise if the message says that a node has gone."""
    if message.topic == FAILED:
        return RemoteError(*message.value).rebuild(str(sender))
    if message.topic in (LOST, CUT_OFF):
        return NodeLost(
            f"Lost {sender if message.topic == LOST else master}: its command was killed, or its machine or "
            "the network is down. Once it is back, run the same command again on every node."
        )
    return None


def wait_until(find: Callable[[], T], pause: float = POLL_SECONDS, deadline: float = math.inf) -> T | None:
    """Poll `find` for a true result. A signal raises `Interrupted`, so that other nodes learn the reason."""
    found = None
    with collected_signals() as signals:
        while not signals and not (found := find()) and time.monotonic() < deadline:
            time.sleep(pause)
    if signals:
        raise Interrupted(signals[0])
    return found
