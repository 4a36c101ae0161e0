"""What one command makes of its surroundings, before any worker starts."""

import contextlib
import os
import socket
import uuid

import pytest
import torch
from support.notices import with_notices

from abreast.cluster import host
from abreast.cluster.hazards import Links, nccl_settings
from abreast.cluster.schedulers import HostView, SchedulerTask
from abreast.errors import UsageError
from abreast.launcher import Launch, Nodes, join_job
from abreast.launcher.rendezvous import connect
from abreast.launcher.rendezvous.addresses import require_interfaces
from abreast.launcher.rendezvous.connect import JoinTimeout, find_master
from abreast.launcher.workers.launch import worker_environment
from abreast.notices import collected, diverted
from abreast.options.settings import LaunchOptions

ALONE_UNDER_TORCHRUN = {
    **{"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"},
    **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "4000"},
}


@pytest.fixture
def join(monkeypatch, tmp_path):
    """Returns the options as filled in, what was told, and a worker's variables."""

    def join_under(variables, **given):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            with collected() as told, join_job(LaunchOptions(**given)) as (options, nodes):
                launch = Launch(options.devices, not options.use_cpu, tmp_path, nodes=nodes)
                return options, "\n".join(told), worker_environment(launch, 0, 1, "run")

    return join_under


def test_a_batch_script_takes_its_own_node_and_says_what_is_idle(join, pretend_gpus, monkeypatch):
    pretend_gpus(4)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(host, "allowed_cores", lambda: [0])
    options, told, _ = join({"SLURM_JOB_ID": "1", "SLURM_NTASKS": "8", "SLURM_JOB_NUM_NODES": "2"})
    assert (options.nodes, options.devices, options.use_cpu) == (1, 4, False)
    assert "Recognised Slurm: 1 task on 1 node, with 4 GPUs." in told
    assert "put `srun --ntasks-per-node 1` before it" in told
    assert "1 of this node's 64 cores. Raise --cpus-per-task" in told


def test_a_process_of_torchrun_is_one_device_unless_told(join, pretend_gpus):
    pretend_gpus(4)
    options, told, _ = join(ALONE_UNDER_TORCHRUN)
    assert options.devices == 1
    assert "3 GPU(s) of this node stand idle" in told
    assert join(ALONE_UNDER_TORCHRUN, devices=2)[0].devices == 2


def test_options_that_cannot_hold_are_refused(join):
    two = ALONE_UNDER_TORCHRUN | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    mpi = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    cases = [
        (ALONE_UNDER_TORCHRUN, {"node_rank": 1}, "node_rank is 1, but torchrun has started 1 task on 1 node"),
        (two, {"master_port": 4000}, "which torchrun uses itself"),
        (mpi, {}, "Give that host as master_addr"),
        ({"SLURM_JOB_ID": "1"}, {"nodes": 2}, "Several nodes need master_addr"),
    ]
    for variables, given, fault in cases:
        with pytest.raises(UsageError, match=fault):
            join(variables, **given)


@pytest.mark.parametrize(
    ("gpus", "free_mib", "inherited", "disabled", "notice"),
    [
        (2, 64, {}, None, "may run out"),  # sockets would take 68 MB there
        (4, 64, {}, None, "may run out"),
        (4, 256, {}, "1", "will use sockets"),
        (4, 256, {"NCCL_SHM_DISABLE": "0"}, None, "may run out"),
        (4, 8192, {}, None, ""),
        (1, 0, {}, None, ""),
    ],
)
def test_a_small_dev_shm_gets_sockets_only_if_they_fit(
    gpus, free_mib, inherited, disabled, notice, join, pretend_gpus, monkeypatch
):
    pretend_gpus(gpus)
    monkeypatch.setattr(host, "free_shared_bytes", lambda: free_mib * 2**20)
    _, told, variables = join(inherited)
    assert variables.get("NCCL_SHM_DISABLE") == disabled
    assert notice in told
    assert ("--shm-size" in told) == bool(notice)


@pytest.mark.parametrize(("gpus", "free_mib", "warns"), [(1, 16, True), (1, 64, False), (4, 400, True)])
def test_the_network_between_hosts_needs_dev_shm_too(gpus, free_mib, warns):
    variables, notices = with_notices(nccl_settings, Links(gpus, True, free_mib * 2**20, False, False), {})
    assert (variables, len(notices)) == ({}, warns)


@pytest.mark.parametrize(("listed", "isolated"), [("GPU-id-0", True), ("GPU-id-0\nGPU-id-1", False)])
def test_peer_access_is_off_where_a_task_cannot_open_its_neighbours_gpu(
    listed, isolated, join, pretend_gpus, nvidia_smi, monkeypatch
):
    """nvidia-smi obeys a cgroup, which breaks peer access, and not CUDA_VISIBLE_DEVICES, which does not."""

    def with_a_neighbour(self, value):
        return [value, value._replace(gpus=["id-1"]) if isinstance(value, HostView) else value]

    pretend_gpus(1)
    nvidia_smi(listed)
    monkeypatch.setattr(host, "free_shared_bytes", lambda: 2**33)
    monkeypatch.setattr(Nodes, "gather", with_a_neighbour)
    monkeypatch.setattr(Nodes, "reorder", lambda self, order: None)
    _, told, variables = join({"SLURM_JOB_ID": "1"})
    found = [variables.get(f"NCCL_{name}") for name in ("P2P_DISABLE", "NVLS_ENABLE", "CUMEM_HOST_ENABLE")]
    assert found == (["1", "0", "0"] if isolated else [None] * 3)
    assert ("--gpus-per-node" in told) == isolated


def test_gpus_that_torch_cannot_use_are_not_passed_over(join, nvidia_smi, pretend_gpus, monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11070).")

    pretend_gpus(0)
    nvidia_smi("GPU-aa, 515.65, Tesla T4\nGPU-bb, 515.65, Tesla T4")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(UsageError, match=r"has 2 x Tesla T4, but torch \S+ is built without CUDA.*--use_cpu"):
        join({})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", too_old)
    with pytest.raises(UsageError, match=r"driver \(515.65\) is too old for this torch's CUDA 13.0"):
        join({})
    assert join({}, use_cpu=True)[0].use_cpu
    assert join({"CUDA_VISIBLE_DEVICES": ""})[0].use_cpu
    nvidia_smi("Failed to initialize NVML: Driver/library version mismatch")
    with pytest.raises(UsageError, match="Restart the machine"):
        join({})
    nvidia_smi("No devices were found")
    assert join({})[0].use_cpu


@pytest.mark.parametrize(
    ("built", "runs"),
    [("sm_70 sm_80", True), ("sm_60 compute_60", True), ("gfx90a", True), ("sm_61 sm_80 compute_120", False)],
)
def test_a_card_that_torch_has_no_code_for_is_refused(join, pretend_gpus, monkeypatch, built, runs):
    pretend_gpus(1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    with contextlib.nullcontext() if runs else pytest.raises(UsageError, match=r"no code for GPU 0.*sm_75"):
        assert not join({})[0].use_cpu


@pytest.mark.parametrize(
    ("library", "choice", "exists"),
    [
        *[("NCCL", choice, True) for choice in ("en", "ib,ens5", "=ens5", "^docker,lo", "^=en")],
        *[("NCCL", choice, False) for choice in ("eth0", "=en", "^en,lo")],
        ("GLOO", "ens5", True),
        ("GLOO", "en", False),
    ],
)
def test_a_chosen_interface_must_exist(library, choice, exists, monkeypatch):
    monkeypatch.setattr("abreast.launcher.rendezvous.addresses._interfaces", lambda: {"lo": [], "ens5": []})
    with contextlib.nullcontext() if exists else pytest.raises(UsageError, match="interfaces are lo, ens5"):
        require_interfaces({f"{library}_SOCKET_IFNAME": choice}, use_gpus=True)


def test_two_jobs_that_want_the_same_ports_each_find_their_own(monkeypatch):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        ports = [listener.getsockname()[1] for listener in listeners]
    monkeypatch.setattr(connect, "candidate_ports", lambda job: ports)

    def find(rank, job, seconds=60):
        task = SchedulerTask("Slurm", rank, 2, job=job)
        return find_master(rank, "127.0.0.1", None, task, JoinTimeout(seconds, seconds))

    with find(0, "a") as (a, _), find(0, "b") as (b, _):
        with find(1, "a") as (found_a, _), find(1, "b") as (found_b, _):
            assert (found_a, found_b) == (a, b)
            assert a != b
        with pytest.raises(UsageError, match="task 0 did not answer"), find(1, "c", seconds=0.1):
            pass
        with pytest.raises(UsageError, match="The port is in use"), find(0, "c"):
            pass


def test_a_name_that_comes_late_is_waited_for(monkeypatch):
    resolve, told = socket.getaddrinfo, []

    def once_told(name, *arguments, **keywords):
        if not told:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve("127.0.0.1", *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", once_told)
    task = SchedulerTask("SageMaker", 1, 2, job=uuid.uuid4().hex, names_come_late=True)
    with diverted(told.append), find_master(1, "algo-1", 4000, task, JoinTimeout(60, 0)) as (master, _):
        assert master.address == "127.0.0.1"
    assert told == ["Waiting up to 60 s for the name algo-1 to resolve."]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": "5000", "slurm/job_7/memory.stat": "anon 1000"},
        ),
        (
            "4:memory:/docker/a",
            {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"},
        ),
    ],
)
def test_a_jobs_memory_limit_counts(membership, files, tmp_path):
    tree = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.free_host_bytes(tmp_path) == 4000
