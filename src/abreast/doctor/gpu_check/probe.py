"""The two small programs that come before the cases: one describes the machine, and one tries NCCL."""

import json
import os
import platform
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from abreast.cluster.devices import count_devices
from abreast.cluster.drivers import gpu_libraries, nvidia_smi
from abreast.doctor.machine import installed
from abreast.errors import UsageError
from abreast.version import VERSION


def describe(destination: str) -> None:
    """Write the fields of a `Machine` to a JSON file."""
    try:
        (count, on_gpus), gpu_problem = count_devices(None, use_cpu=False), None
    except UsageError as error:
        count, on_gpus, gpu_problem = 0, False, str(error)
    cards = [torch.cuda.get_device_properties(index) for index in range(count if on_gpus else 0)]
    facts = {
        "abreast": VERSION,
        "Python": f"{platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores",
        "torch": str(torch.__version__),
        **{package: installed(package) or "not installed" for package in ("transformers", "peft", "triton")},
        "Cards": "none in use, so the cases run on the CPU",
    }
    if cards:
        models = Counter(
            f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
            for card in cards
        )
        facts["Cards"] = ", ".join(f"{number} x {model}" for model, number in models.items())
        facts |= {"Driver": nvidia_smi("driver_version").partition("\n")[0] or "unknown", **gpu_libraries()}
    has_bf16 = all(card.major >= 8 for card in cards)
    machine = {"facts": facts, "cards": len(cards), "has_bf16": has_bf16, "gpu_problem": gpu_problem}
    Path(destination).write_text(json.dumps(machine))


def sum_on_first_card() -> None:
    """A rank's program. It fails unless the ranks can sum a tensor on their first GPU over NCCL."""
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    ones = torch.ones(2**20, device="cuda")
    dist.all_reduce(ones)
    if not ones.eq(dist.get_world_size()).all():
        raise SystemExit("NCCL's sum is wrong.")
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "describe":
        describe(sys.argv[2])
    else:
        sum_on_first_card()
