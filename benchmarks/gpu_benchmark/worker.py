"""The entry points of the child processes. They import late, so that the parent never loads torch."""

from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.gpu_benchmark.machine import Machine
from benchmarks.gpu_benchmark.peers import Peer
from benchmarks.gpu_benchmark.workloads import Workload


def examine(connection: Connection, folder: Path) -> None:
    from benchmarks.gpu_benchmark import device

    connection.send(device.examine())


def train(
    connection: Connection, folder: Path, peer: Peer | None, workload: Workload, machine: Machine
) -> None:
    """Train as `peer`, or else with abreast, a round for each request, until the process is killed."""
    from abreast.cluster.devices import DeviceKind, choose_precision
    from benchmarks.gpu_benchmark.clock import RoundClock

    kind = DeviceKind(machine.device, machine.is_gpu, machine.has_bf16)
    precision, *_ = choose_precision("auto", kind, workload.config["model_type"])
    if peer is None:
        from benchmarks.gpu_benchmark import with_abreast

        with_abreast.train(workload, precision, folder, RoundClock(connection, workload.round_steps))
    else:
        from benchmarks.gpu_benchmark import with_trainer

        clock = RoundClock(connection, workload.round_steps)
        with_trainer.train(peer, workload, machine, precision, folder, clock)
