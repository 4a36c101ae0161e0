"""Describes the devices that a plan is for: this machine's, an instance type's, or cards given by name."""

import csv
import functools
import re
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from abreast.cluster.devices import DeviceKind, count_devices, free_gpu_bytes, gpu_identities, room_for
from abreast.cluster.drivers import gpu_conditions
from abreast.cluster.hazards import gpu_warnings
from abreast.cluster.host import free_disk_bytes, free_host_bytes
from abreast.cluster.ranks import Ranks
from abreast.cluster.schedulers import Placement
from abreast.errors import UsageError, did_you_mean
from abreast.options import Settings
from abreast.planner.workload import beside_weights

GIB = 2**30
# These cards are in no instance type. Each has its memory in GiB, and whether it supports bf16.
_OTHER_CARDS = {
    "P100": (16, False),
    "A10": (22.5, True),
    "A40": (45, True),
    "A6000": (48, True),
    "L40": (45, True),
    "RTX3060": (12, True),
    "RTX3070": (8, True),
    "RTX3080": (10, True),
    "RTX3090": (24, True),
    "RTX4060": (8, True),
    "RTX4070": (12, True),
    "RTX4080": (16, True),
    "RTX4090": (24, True),
    "RTX5060": (8, True),
    "RTX5070": (12, True),
    "RTX5080": (16, True),
    "RTX5090": (32, True),
}
_CARDS_FORM = re.compile(r"(?:([1-9][0-9]{0,3})X)?(.+?)(?:-([1-9][0-9]{0,3})GI?B?)?")  # as in 8XA100-80GB
_NVLINK_CARDS = ("A100", "H100", "H200", "B200", "B300", "SXM")


@dataclass(frozen=True)
class Hardware:
    name: str
    kind: DeviceKind
    devices_per_node: int
    capacity_bytes: int
    """The memory of one device."""
    has_nvlink: bool = False
    host_bytes: int | None = None
    disk_bytes: int | None = None
    nodes: int = 1
    retired: bool = False
    faults: tuple[str, ...] = ()

    @property
    def devices(self) -> int:
        return self.devices_per_node * self.nodes

    def describe(self) -> str:
        cards = f"{self.devices_per_node} x {self.kind.name}"
        if not self.kind.is_gpu:
            cards += " processes" if self.devices_per_node > 1 else " process"
        nodes = f" on each of {self.nodes} nodes" if self.nodes > 1 else ""
        return f"{cards}{nodes}, {self.capacity_bytes / GIB:.1f} GiB each ({self.name})"

    def larger(self) -> list["Hardware"]:
        """Return the other instance types of this family, or more of these cards, the smallest first."""
        if self.name in _instances():
            family = self.name.rpartition(".")[0] + "."
            relatives = (other for name, other in _instances().items() if name.startswith(family))
            others = [other for other in relatives if other.name != self.name]
        elif self.kind.is_gpu:
            counts = [count for count in (2, 4, 8) if count > self.devices_per_node]
            others = [
                replace(self, name=f"{count} x {self.kind.name}", devices_per_node=count, host_bytes=None)
                for count in counts
            ]
        else:
            others = []
        return sorted(
            others, key=lambda other: (other.devices_per_node, other.capacity_bytes, other.host_bytes or 0)
        )


def find_hardware(settings: Settings, name: str | None = None, *, held_bytes: int = 0) -> Hardware:
    """Return the hardware as the settings limit it. `held_bytes` is host memory that the workers hold."""
    hardware = _local(settings, held_bytes) if name is None else _named(name)
    if (settings.devices or 0) > hardware.devices_per_node:
        raise UsageError(
            f"devices is {settings.devices}, but {hardware.name} has {hardware.devices_per_node} GPU(s)."
        )
    return replace(
        hardware,
        devices_per_node=settings.devices or hardware.devices_per_node,
        capacity_bytes=min(hardware.capacity_bytes, settings.memory_limit or hardware.capacity_bytes),
        nodes=settings.nodes,
    )


def process_bytes(kind: DeviceKind) -> int:
    """Return the host memory that Python, torch and transformers take by themselves."""
    return int((2 if kind.is_gpu else 0.45) * GIB)


def job_hardware(model: nn.Module, settings: Settings, ranks: Ranks) -> Hardware:
    """Return the least room that any rank has, with what `model` takes now. Every rank calls this."""
    beside = beside_weights(model)
    on_host = sum(tensor.nbytes for tensor in (*model.parameters(), *beside) if tensor.is_cpu)
    room = host = free_host_bytes() // ranks.local_size + process_bytes(ranks.kind) + on_host
    if ranks.kind.is_gpu:
        room = room_for(model, ranks.device, None)
        room += sum(tensor.nbytes for tensor in beside if tensor.device == ranks.device)
    own = min(room, settings.memory_limit or room), host, ranks.local_size
    rooms, hosts, local_sizes = zip(*ranks.all_gather_object(own), strict=True)
    per_node = ranks.local_size if len(set(local_sizes)) == 1 else ranks.size
    return Hardware(
        "this job",
        ranks.kind,
        per_node,
        min(rooms),
        has_nvlink=_has_nvlink(ranks.kind.name),
        host_bytes=per_node * min(hosts),
        nodes=ranks.size // per_node,
    )


def whole_host(own: Hardware, placement: Placement, commands: int) -> Hardware:
    """Return the whole job's hardware, where several of its `commands` share a host and each has `own`."""
    if placement.tasks_per_host == 1:
        return own
    devices = own.devices_per_node * placement.tasks_per_host
    if own.kind.is_gpu:
        capacity = free_gpu_bytes(own.devices_per_node * placement.sharers)
    else:
        capacity = (own.host_bytes or 0) // devices
    return replace(
        own,
        devices_per_node=devices,
        capacity_bytes=min(own.capacity_bytes, capacity),
        nodes=commands // placement.tasks_per_host,
    )


def _local(settings: Settings, held_bytes: int) -> Hardware:
    count, use_gpus = count_devices(settings.devices, settings.use_cpu)
    kind, host = DeviceKind.local(use_gpus), free_host_bytes() + held_bytes
    return Hardware(
        "this machine",
        kind,
        count,
        free_gpu_bytes(count) if use_gpus else host // count,
        has_nvlink=_has_nvlink(kind.name),
        host_bytes=host,
        disk_bytes=free_disk_bytes(settings.output_dir),
        faults=tuple(gpu_warnings(gpu_conditions(gpu_identities(False)[:count]) if use_gpus else ())),
    )


def _has_nvlink(card: str) -> bool:
    """Guess from a card's name whether it has NVLink. "RTX A1000" must not match "A100"."""
    return "PCI" not in card and "RTX" not in card and any(sign in card for sign in _NVLINK_CARDS)


@functools.cache
def _instances() -> dict[str, Hardware]:
    with Path(__file__).with_name("instances.csv").open(newline="") as file:
        return {
            row["name"]: Hardware(
                row["name"],
                DeviceKind(row["card"], True, row["bf16"] == "yes"),
                int(row["cards"]),
                int(row["card_mib"]) * 2**20,
                has_nvlink=row["nvlink"] == "yes",
                host_bytes=int(row["host_gib"]) * GIB,
                retired=row["retired"] == "yes",
            )
            for row in csv.DictReader(file)
        }


def _named(name: str) -> Hardware:
    for spelling in (name.lower(), f"ml.{name.lower()}"):
        if spelling in _instances():
            return _instances()[spelling]
    # Where instance types have one card in several sizes, the smallest comes last and so is kept.
    largest_first = sorted(_instances().values(), key=lambda other: -other.capacity_bytes)
    cards = {
        other.kind.name.replace(" ", "").upper(): (other.capacity_bytes / GIB, other.kind.has_bf16)
        for other in largest_first
    } | _OTHER_CARDS
    form = _CARDS_FORM.fullmatch(name.replace(" ", "").upper())
    if form is None or form[2] not in cards:
        nearest = (
            did_you_mean(name, _instances()) if "." in name else did_you_mean(form[2] if form else "", cards)
        )
        raise UsageError(
            f"hardware: {name!r} is not known.{nearest} Give an instance type such as ml.g5.12xlarge, "
            f"or cards such as 2xT4 or 8xA100-80GB. The cards are {', '.join(sorted(cards))}."
        )
    card = form[2]
    gib, has_bf16 = cards[card]
    if form[3] and not 0.9 * int(form[3]) <= gib <= int(form[3]):  # a "16GB" T4 has 15 GiB to give
        gib = int(form[3])
    kind = DeviceKind(card, True, has_bf16)
    return Hardware(name, kind, int(form[1] or 1), int(gib * GIB), card in _NVLINK_CARDS)
