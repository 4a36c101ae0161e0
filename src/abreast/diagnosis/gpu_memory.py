"""Reads the figures in torch's out-of-memory message, which show what has filled the GPU."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from abreast.diagnosis.parsed_log import LogEntry

_GIB = 2**30
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": _GIB, "TiB": 2**40}
_SIZE = rf"(\d{{1,15}}(?:\.\d{{1,3}})?) ({'|'.join(_UNITS)})"
_CONTEXT_BYTES = _GIB  # CUDA's context and libraries, which torch's allocator does not count
_OTHERS_SHARE = 0.3  # a desktop, NCCL's buffers and the contexts of other ranks take less
_FRAGMENTED_SHARE = 0.15
_FULL_SHARE = 0.75


@dataclass(frozen=True)
class GpuMemory:
    """All sizes are in bytes."""

    gpu: int | None
    requested: float
    total: float
    free: float
    allocated: float
    unallocated: float
    """What torch has reserved, but holds no tensor in."""
    others: float
    """What other processes hold."""

    @property
    def is_held_by_others(self) -> bool:
        return self.others >= _OTHERS_SHARE * self.total and self.others + self.free >= self.requested

    @property
    def is_fragmented(self) -> bool:
        is_much = self.unallocated >= _FRAGMENTED_SHARE * self.total
        return is_much and self.unallocated + self.free >= self.requested and not self.is_held_by_others

    def describe(self) -> str:
        parts = [f"Its own tensors take {self.allocated / _GIB:.1f} GiB"]
        if self.is_fragmented:
            parts.append(f"{self.unallocated / _GIB:.1f} GiB is reserved but unused")
        if self.others >= _CONTEXT_BYTES:
            parts.append(f"about {self.others / _GIB:.1f} GiB is held elsewhere")
        return f"{', and '.join(parts)}."


def gpu_memory(message: str) -> GpuMemory | None:
    """Return the figures of a message in the wording of any version of torch, or None if it lacks some."""
    message = " ".join(message.split())
    requested = _size(message, "Tried to allocate {}")
    total = _size(message, "total capaci?ty of {}", "{} total capacity")
    free = _size(message, "{} is free", "{} free")
    allocated = _size(message, "{} is allocated by PyTorch", "{} already allocated")
    if requested is None or not total or free is None or allocated is None:
        return None
    unallocated = _size(message, "{} is reserved by PyTorch but unallocated", "{} cached")
    if unallocated is None:
        reserved = _size(message, "{} reserved in total")
        if reserved is None:
            return None
        unallocated = max(0.0, reserved - allocated)
    # In a container the process does not know its own id, and lists itself as another.
    own = _size(message, "this process has {}")
    if own is None or own > total:
        own = allocated + unallocated + _CONTEXT_BYTES
    gpu = re.search(r"GPU (\d{1,3})\b", message)
    others = max(0.0, total - free - own)
    return GpuMemory(int(gpu[1]) if gpu else None, requested, total, free, allocated, unallocated, others)


def _size(message: str, *wordings: str) -> float | None:
    found = next(filter(None, (re.search(wording.format(_SIZE), message) for wording in wordings)), None)
    return float(found[1]) * _UNITS[found[2]] if found else None


def _is_on_another_ranks_gpu(memory: GpuMemory, entry: LogEntry) -> bool:
    """Whether a rank that is not the first of its node has used GPU 0. Few nodes have over 8 GPUs."""
    rank = entry.origin.rank if entry.origin.local_rank is None else entry.origin.local_rank
    return memory.gpu == 0 and bool((rank or 0) % 8)


CONDITIONS: dict[str, Callable[[GpuMemory, LogEntry], bool]] = {
    "held by others": lambda memory, _: memory.is_held_by_others,
    "held by other ranks": lambda it, entry: it.is_held_by_others and _is_on_another_ranks_gpu(it, entry),
    "held by its own tensors": lambda memory, _: memory.allocated >= _FULL_SHARE * memory.total,
    "fragmented": lambda memory, _: memory.is_fragmented,
    "larger than the GPU": lambda memory, _: memory.requested > memory.total,
}
"""The values of a rule's `when`."""


def holds(condition: str, entry: LogEntry) -> bool:
    """Whether the entry is an out-of-memory error whose figures meet one of `CONDITIONS`."""
    memory = gpu_memory(entry.text)
    return memory is not None and CONDITIONS[condition](memory, entry)
