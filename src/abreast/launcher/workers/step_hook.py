"""Counts the optimizer steps of the user's code, and samples its weights so that drift can be detected.

It uses torch's global optimizer hooks. It adds no collective, and never makes the host wait for a GPU.
"""

import linecache
import os
import re
import sys
import traceback
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from abreast.cluster.mailbox import Mailbox, append_event, note_progress
from abreast.launcher.workers.tracebacks import LAUNCHER_FILES, is_user_file

if TYPE_CHECKING:
    import torch

    from abreast.cluster.devices import HostCopy

TENSORS_SAMPLED = 8
VALUES_PER_TENSOR = 16
MAX_OPTIMIZERS = 16  # a script may build one for every batch
MAX_STEPS_BETWEEN_SAMPLES = 1000

Replication = Literal["engine", "sharded", "unsure", "replicas"]

SHARDING_CALLERS = ("deepspeed.", "torch.distributed.optim.")
SHARDING_LIBRARIES = (
    *("megatron", "fairscale", "colossalai", "torchrec", "smdistributed.modelparallel"),
    "torch.distributed.pipelining",
)
SHARDING_SWITCHES = ("ACCELERATE_USE_PARALLELISM_CONFIG", "ACCELERATE_USE_MEGATRON_LM")
SHARDING_WORDS = re.compile(
    r"\bi?recv\b|batch_isend_irecv|recv_object_list|tp_plan|tp_size|all_to_all"  # split among the ranks
    r"|(?i:local_?sgd|diloco)|ModelAverager|params_and_buffers_to_ignore"  # allowed to drift
    r"|\bJoin\(|join_uneven_inputs|with [^\n]*\.join\((\)|\w+=)"  # ranks count their steps differently
)
COLLECTIVE_WORDS = re.compile(r"all_reduce|all_gather|reduce_scatter|\b(broadcast|scatter)\(")


@dataclass
class _OptimizerState:
    name: str
    """Equal on all ranks whose optimizers hold tensors of the same shapes."""
    replication: Replication
    steps: int = 0
    next_sample: int = 0


class StepHook:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._states: weakref.WeakKeyDictionary[Any, _OptimizerState] = weakref.WeakKeyDictionary()
        self._shapes: Counter[int] = Counter()
        self._pending: deque[tuple[dict[str, Any], HostCopy]] = deque()

    def before_step(self, optimizer: "torch.optim.Optimizer", *_: object) -> None:
        """Count a step and perhaps sample. After the step, a sharded optimizer's weights would be stale."""
        import torch

        if torch.compiler.is_compiling():
            return
        if (state := self._states.get(optimizer)) is None:
            state = self._states[optimizer] = self._new_state(optimizer)
        if state.replication == "engine":  # the engine notes its own steps, and keeps its ranks together
            return
        note_progress()
        steps, state.steps = state.steps, state.steps + 1
        is_due = steps >= state.next_sample and state.name
        if not (is_due or self._pending):
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        while self._pending and self._pending[0][1].ready:
            sample, copy = self._pending.popleft()
            self._send(sample, copy.read())
        if is_due:
            state.next_sample = steps + 1 + min(steps // 8, MAX_STEPS_BETWEEN_SAMPLES)
            self._sample(
                optimizer, {"optimizer": state.name, "steps": steps, "replication": state.replication}
            )

    def _new_state(self, optimizer: "torch.optim.Optimizer") -> _OptimizerState:
        if self._shapes.total() >= MAX_OPTIMIZERS:
            return _OptimizerState("", "sharded")
        tensors = _tensors(optimizer)
        shapes = zlib.crc32(repr([tuple(tensor.shape) for tensor in tensors]).encode())
        self._shapes[shapes] += 1
        return _OptimizerState(f"{shapes}-{self._shapes[shapes]}", replication_of(tensors))

    def _sample(self, optimizer: "torch.optim.Optimizer", sample: dict[str, Any]) -> None:
        import torch
        import torch.distributed as dist

        sample["joined"] = dist.is_initialized() and dist.get_world_size() > 1
        tensors = _tensors(optimizer) if sample["joined"] and sample["replication"] != "sharded" else []
        tensors = [
            tensor
            for tensor in tensors
            if tensor.requires_grad and tensor.is_floating_point() and tensor.layout == torch.strided
            if (tensor.is_cpu or tensor.is_cuda) and tensor.numel() and tensor.device == tensors[0].device
        ]
        if not tensors:
            self._send(sample, [])
            return
        last = len(tensors) - 1
        places = sorted({last * place // (TENSORS_SAMPLED - 1) for place in range(TENSORS_SAMPLED)})
        pieces = [_strided_sample(tensors[place].detach().reshape(-1)) for place in places]
        sample["sizes"] = [len(piece) for piece in pieces]
        values = torch.cat(pieces)
        if values.is_cpu:
            self._send(sample, values.tolist())
            return
        from abreast.cluster.devices import HostCopy

        with torch.cuda.device_of(values):
            self._pending.append((sample, HostCopy(values)))

    def _send(self, sample: dict[str, Any], values: list[float]) -> None:
        """Send each sampled tensor as two numbers: a weighted sum of its values, and their range."""
        sample["tensors"] = []
        for size in sample.pop("sizes", []):
            piece, values = values[:size], values[size:]
            total = sum(value * (1 + place / size) for place, value in enumerate(piece))
            sample["tensors"].append((total, max(piece) - min(piece)))
        append_event(self._mailbox.samples, sample)


def _tensors(optimizer: "torch.optim.Optimizer") -> "list[torch.Tensor]":
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _strided_sample(flat: "torch.Tensor") -> "torch.Tensor":
    stride = len(flat) // VALUES_PER_TENSOR + 1  # the 1 keeps it from following a column
    return flat[::stride]


def replication_of(tensors: "Sequence[torch.Tensor]") -> Replication:
    """Guess, from within an optimizer's step, whether its weights should be the same on every rank.

    No public hook tells that, so this goes by the tensors, the callers and the user's source. Code that could
    be sharding by hand is "unsure".
    """
    import torch
    import torch.distributed as dist

    stack = [
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename not in LAUNCHER_FILES
    ]
    callers = [str(frame.f_globals.get("__name__")) for frame in stack]
    if any(name.startswith(("abreast.engine.", "abreast.parallel.")) for name in callers):
        return "engine"
    are_whole = all(
        type(tensor) in (torch.nn.Parameter, torch.Tensor) and not hasattr(tensor, "ds_id")
        for tensor in tensors
    )
    are_flat_shards = "torch.distributed.fsdp" in sys.modules and all(tensor.ndim == 1 for tensor in tensors)
    if (
        not are_whole
        or are_flat_shards
        or any(name.startswith(SHARDING_CALLERS) for name in callers)
        or any(name in sys.modules for name in SHARDING_LIBRARIES)
        or any(os.environ.get(name, "").lower() == "true" for name in SHARDING_SWITCHES)
    ):
        return "sharded"
    files = {frame.f_code.co_filename for frame in stack} | _loaded_files()
    source = "".join(line for file in filter(is_user_file, files) for line in linecache.getlines(file))
    if SHARDING_WORDS.search(source):
        return "sharded"
    is_plain = source and not COLLECTIVE_WORDS.search(source) and dist.get_pg_count() <= 1
    return "replicas" if is_plain else "unsure"


def _loaded_files() -> set[str]:
    """Return the files of all modules and notebook cells, without making a lazy module import more."""
    modules = [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]
    spaces = (object.__getattribute__(module, "__dict__") for module in modules)
    files = {file for space in spaces if isinstance(file := space.get("__file__"), str)}
    return {file for file in files if file.endswith(".py")} | set(linecache.cache)
