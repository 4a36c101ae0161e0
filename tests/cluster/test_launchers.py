"""Under real launchers, and on two hosts."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest
from support.campaign import KnownRun
from support.hosts import two_hosts
from support.running import command

pytestmark = pytest.mark.slow

TASK = """
import json, os, pathlib, psutil
from abreast.cluster.schedulers import PLACE_VARIABLES
from abreast.launcher import Launch, join_job, run_workers
from abreast.notices import shown_by
from abreast.options.settings import LaunchOptions

def look():
    names = "RANK LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK MASTER_ADDR GLOO_SOCKET_IFNAME".split()
    return " ".join(os.environ[name] for name in names), sorted(filter(PLACE_VARIABLES.fullmatch, os.environ))

told = []
with shown_by(told.append), join_job(LaunchOptions(use_cpu=True)) as (options, nodes):
    family = [psutil.Process(), *psutil.Process().children()]
    listening = [at.laddr.ip for each in family for at in each.net_connections() if at.status == "LISTEN"]
    launch = Launch(options.devices, False, pathlib.Path("logs"), nodes=nodes)
    ((place, inherited),) = run_workers(launch, look)
with open(f"task-{nodes.rank}.json", "w") as file:
    json.dump({"told": told[:1], "place": place, "inherited": inherited, "listening": listening}, file)
"""


def finished(commands, cwd):
    """The output of each command, which is some words and extra variables. All must succeed."""
    with contextlib.ExitStack() as cleanup:
        processes = []
        for words, variables in commands:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(words, cwd=cwd, env=os.environ | variables, **pipes))
            cleanup.enter_context(processes[-1])
            cleanup.callback(processes[-1].terminate)
        outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return [output for output, _ in outputs]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun_trains_one_job_to_the_weights_of_one_process(tmp_path):
    run = KnownRun(tmp_path, steps=4)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    train = command("train", **run.options, output_dir=tmp_path / "out", save_steps=2)
    variables = {"ABREAST_CACHE": str(tmp_path / "cache"), "OMPI_MCA_oob_tcp_if_include": "lo"}
    (output,) = finished([(mpirun + train, variables)], tmp_path)
    assert run.check(tmp_path / "out")["devices"] == 2
    assert output.count("Recognised Open MPI: 2 tasks on 1 node") == 1
    assert output.count("each (this machine)") == 1
    assert "each of 2 nodes" not in output


def test_torchrun_is_joined_and_not_nested(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    with two_hosts(tmp_path) as (host, _):  # torchrun's own store would listen on every interface
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 1, "--nproc_per_node", 2]
        words = host.command([*torchrun, "--master_addr", host.address, "--master_port", 29500, "task.py"])
        finished([(words, {"OMPI_COMM_WORLD_SIZE": "1", "PMI_SIZE": "1", "PMIX_RANK": "0"})], tmp_path)
    first, second = (json.loads((tmp_path / f"task-{rank}.json").read_text()) for rank in range(2))
    assert (first["place"], second["place"]) == ("0 0 2 0 127.0.0.1 lo", "1 1 2 0 127.0.0.1 lo")
    assert first["told"] + second["told"] == [
        "Recognised torchrun: 2 tasks on 1 node, with 1 CPU process each."
    ]
    assert first["listening"] + second["listening"] == ["127.0.0.1"]
    ours = [f"TORCHELASTIC_{name}" for name in ("MAX_RESTARTS", "RESTART_COUNT", "RUN_ID", "USE_AGENT_STORE")]
    assert first["inherited"] == ours


def test_the_doctor_measures_the_link_between_sagemakers_hosts(tmp_path, sagemaker):
    names = ["algo-2", "algo-10"]
    with two_hosts(tmp_path) as hosts:
        commands = []
        for name, host in zip(names, hosts, strict=True):
            host.hosts_file.write_text(f"{hosts[0].address} algo-2\n")
            variables = sagemaker(name, sorted(names), network_interface_name="eth0")
            commands.append((host.command(command("doctor", "--json", "--use-cpu")), variables))
        first, second = map(json.loads, finished(commands, tmp_path))
    assert first == second
    assert first["ok"]
    assert first["notices"] == ["Recognised SageMaker: 2 tasks on 2 nodes, with 1 CPU process each."]
    assert (first["all_reduce"]["ranks"], first["all_reduce"]["backend"]) == (2, "gloo")
    assert first["all_reduce"]["bus_bytes_per_second"] > 0
    for check in ("versions", "devices", "precision", "shared memory", "disk"):
        assert {finding["host"] for finding in first["checks"] if finding["check"] == check} == set(names)
