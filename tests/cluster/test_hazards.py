"""What is known to make a job fail later is said beforehand, with its fix."""

import resource
import socket
from importlib import metadata

import pytest

from abreast.cluster import hazards
from abreast.doctor import machine
from abreast.doctor.machine import check_host_name, check_limits


@pytest.fixture
def limits(monkeypatch, tmp_path):
    values = {}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (values.get(kind, resource.RLIM_INFINITY),) * 2)
    monkeypatch.setattr(hazards.host, "read_groups", lambda *_: [[values.get("pids", "max")]])
    monkeypatch.setattr(hazards, "_INFINIBAND", tmp_path)
    monkeypatch.setattr(hazards.platform, "release", lambda: values.get("kernel", "6.8.0-generic"))
    return values


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        (resource.RLIMIT_NOFILE, 256, "ulimit -n"),
        (resource.RLIMIT_NPROC, 300, "ulimit -u"),
        ("pids", "300", "--pids-limit"),
        (resource.RLIMIT_MEMLOCK, 65536, "ulimit -l"),
        ("kernel", "5.15.153.1-microsoft-standard-WSL2", "NCCL_CUMEM_HOST_ENABLE=0"),
    ],
)
def test_a_low_limit_or_wsl2_is_a_warning(limit, value, words, limits):
    assert not [*check_limits(2, spans_hosts=True)]
    limits[limit] = value
    (finding,) = check_limits(2, spans_hosts=True)
    assert finding.status == "warning"
    assert words in finding.fix


def test_locked_memory_matters_only_for_infiniband_between_hosts(limits, monkeypatch, tmp_path):
    limits[resource.RLIMIT_MEMLOCK] = 65536
    assert not [*hazards.nccl_hazards(8, spans_hosts=False), *hazards.nccl_hazards(0, spans_hosts=True)]
    monkeypatch.setattr(hazards, "_INFINIBAND", tmp_path / "absent")
    assert not [*hazards.nccl_hazards(8, spans_hosts=True)]


@pytest.mark.parametrize(
    ("address", "spans_hosts", "words"),
    [
        (None, False, ["does not resolve"]),
        ("127.0.1.1", True, ["resolves to 127.0.1.1"]),
        ("127.0.1.1", False, []),
        ("10.0.0.4", True, []),
    ],
)
def test_the_hosts_own_name(address, spans_hosts, words, monkeypatch):
    def resolve(*_, **__):
        if address is None:
            raise socket.gaierror(-2, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert all(it in finding.detail for it, finding in zip(words, check_host_name(spans_hosts), strict=True))


def pretend_installed(monkeypatch, versions, requirements=()):
    monkeypatch.setattr(machine, "installed", versions.get)
    monkeypatch.setattr(metadata, "requires", lambda name: requirements)


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("", "ok", "torchvision 0.1 loads"),
        ("raise RuntimeError('operator torchvision::nms does not exist')", "warning", "in one command"),
        ("import os; os._exit(3)", "warning", "ended with status 3"),
    ],
)
def test_a_compiled_package_is_loaded_in_a_process_of_its_own(source, status, words, monkeypatch, tmp_path):
    (tmp_path / "torchvision.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pretend_installed(monkeypatch, {"torchvision": "0.1"})
    (finding,) = machine.check_builds(gpus=0)
    assert finding.status == status
    assert words in f"{finding.detail} {finding.fix}"


def test_libraries_that_do_not_suit_each_other(monkeypatch):
    requirements = ["torch>=9", 'torch>=10; extra == "dev"', "absent>=1", "not a (requirement"]
    pretend_installed(monkeypatch, {"peft": "0.1", "torch": "2.1+cpu"}, requirements)
    assert [it.detail for it in machine.check_builds(gpus=0)] == [
        "peft 0.1 needs torch>=9, but it is 2.1+cpu."
    ]


def test_deepspeed_without_a_toolkit(monkeypatch, tmp_path):
    pretend_installed(monkeypatch, {"deepspeed": "0.16"})
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert ["nvcc" in it.detail for it in machine.check_builds(gpus=1)] == [True]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch()
    assert not [*machine.check_builds(gpus=1)]
