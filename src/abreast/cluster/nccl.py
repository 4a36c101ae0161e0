"""The settings that NCCL needs where its own choice of a transport would crash or hang."""

from collections.abc import Mapping
from typing import NamedTuple

from abreast.cluster import host
from abreast.notices import logger


class Links(NamedTuple):
    """What the hosts of a job offer NCCL, going by the worst of them."""

    gpus_per_host: int
    spans_hosts: bool
    free_shared_bytes: int
    has_geforce: bool
    has_isolated_gpus: bool
    """Whether a task is denied the devices of the other tasks on its host, as by Slurm's cgroups."""


def nccl_settings(links: Links, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for the workers. What the user has set in `environment` stands."""
    variables: dict[str, str] = {}
    if links.has_isolated_gpus:
        # NCCL takes a GPU that it cannot see for reachable, and then fails to import that GPU's memory.
        variables |= {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}
        outcome = "may crash" if environment.get("NCCL_P2P_DISABLE") == "0" else "is off, which is slower"
        logger.warning(
            f"The tasks of a node cannot open each other's GPUs, so NCCL's peer access {outcome}. "
            "Under Slurm, use --gpus-per-node in place of --gpus-per-task and --gpu-bind."
        )
    elif (
        links.has_geforce
        and links.gpus_per_host > 1
        and not {"NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"} & environment.keys()
    ):
        variables["NCCL_P2P_LEVEL"] = "NVL"
        logger.warning(
            "GeForce cards have no peer access over PCIe, though some drivers claim it and then hang. "
            "NCCL will use it only over NVLink (NCCL_P2P_LEVEL=NVL)."
        )

    free, gpus = links.free_shared_bytes, links.gpus_per_host
    if host.lacks_shared_memory(free, gpus, links.spans_hosts):
        # Without its shared-memory transport NCCL takes the network, which needs shared memory too.
        network_fits = not links.spans_hosts and free >= gpus * host.NETWORK_SHARED_BYTES
        if network_fits and "NCCL_SHM_DISABLE" not in environment:
            variables["NCCL_SHM_DISABLE"] = "1"
            outcome = "NCCL will use sockets, which need less, but are slow, between GPUs without peer access"
        else:
            outcome = "NCCL may run out of it and crash"
        logger.warning(
            f"{host.SHARED_MEMORY} has {free / 2**20:.0f} MiB free, too little for {gpus} GPU(s). "
            f"{outcome}. {host.MORE_SHARED_MEMORY}"
        )
    return variables
