"""Writes and reads tensors with torch's Distributed Checkpoint, as safetensors only."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoints.manifest import TENSOR_FILES
from abreast.cluster.ranks import Ranks

Tensors = dict[str, torch.Tensor]

FILE_BYTES = 64 * 2**20
"""The target size of a tensor file. It is small because the writer holds each file in memory."""


def read_tensors(folder: Path, tensors: Tensors) -> None:
    """Load `tensors` in place, whether full or sharded, and however they were sharded when saved."""
    from torch.distributed import checkpoint

    # The reader takes every safetensors file of a folder, and the user may have put others in this one.
    with tempfile.TemporaryDirectory(prefix="abreast-") as own:
        for file in folder.glob(TENSOR_FILES):
            Path(own, file.name).symlink_to(file.absolute())
        checkpoint.load(tensors, storage_reader=checkpoint.HuggingFaceStorageReader(own), no_dist=True)


def write_tensors(folder: Path, tensors: Tensors, ranks: Ranks) -> list[Path]:
    """Write every rank's `tensors` into `folder`, and return the files that this rank wrote."""
    from torch.distributed import checkpoint

    file_numbers: dict[str, int] = {}
    for sizes in ranks.all_gather_object({name: _local(tensor).nbytes for name, tensor in tensors.items()}):
        number, filled = 1, 0
        for name, size in sizes.items():
            if filled and filled + size > FILE_BYTES:
                number, filled = number + 1, 0
            filled += size
            file_numbers.setdefault(name, number)
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    writer.per_thread_copy_ahead = 0  # or it would start CUDA on device 0, from every rank's thread
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    try:
        checkpoint.save(contiguous, storage_writer=writer, process_group=ranks.cpu_group)
    except checkpoint.CheckpointException as failure:  # a BaseException, raised on every rank
        (error, _), *_ = failure.failures.values()
        raise error from None
    return sorted(folder.glob(f"shard-{ranks.rank + 1:05}-*"))


def copy_to_host(tensors: Tensors, buffers: Tensors) -> Tensors:
    """Return copies of `tensors` on the CPU. `buffers` are earlier copies, whose memory is used again."""
    buffers = {
        name: each for name, each in buffers.items() if name in tensors and each.shape == tensors[name].shape
    }
    for name in buffers:
        _local(buffers[name]).copy_(_local(tensors[name]))
    return {
        name: buffers[name] if name in buffers else tensors[name].to("cpu", copy=True) for name in tensors
    }


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
