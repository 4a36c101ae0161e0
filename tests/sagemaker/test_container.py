"""What the container decides about its image and its host."""

import shutil
import subprocess
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from abreast import JobError
from abreast.sagemaker.container import packages
from abreast.sagemaker.container.entry import collect_results
from abreast.sagemaker.container.host import driver_variables

UNSUPPORTED_DRIVER = 803  # CUDA_ERROR_SYSTEM_DRIVER_MISMATCH


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in of libcuda")
@pytest.mark.parametrize(
    ("host", "image", "init_status", "is_used"),
    [
        ("570.86.15", "580.95.05", 0, True),
        ("570.86.15", "580.95.05", UNSUPPORTED_DRIVER, True),  # CUDA 13 has no other chance there
        ("535.230.02", "575.57.08", 0, True),
        ("560.35.03", "575.57.08", UNSUPPORTED_DRIVER, False),
        ("590.44.01", "610.43.02", UNSUPPORTED_DRIVER, False),
        ("580.95.05", "580.95.05", 0, False),
        ("580.105.08", "580.95.05", 0, False),
    ],
)
def test_the_compatibility_library_never_replaces_a_driver_that_would_do(
    tmp_path, monkeypatch, host, image, init_status, is_used
):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/amazon/efa/lib")
    library, link, version = (tmp_path / name for name in (f"libcuda.so.{image}", "libcuda.so.1", "version"))
    source = f"int cuInit(unsigned flags) {{ return {init_status}; }}"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, text=True, check=True)
    link.symlink_to(library)
    version.write_text(f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {host}  Release Build")
    expected = {"LD_LIBRARY_PATH": f"{tmp_path}:/opt/amazon/efa/lib"} if is_used else {}
    assert driver_variables(link, version) == expected


@pytest.mark.parametrize("version", ["2.9.0+cu130", "2.10.0", "2.13.0a0+8145d630e8.nv26.6"])
def test_an_images_torch_is_accepted_from_the_floor_onwards(monkeypatch, version):
    monkeypatch.setattr(packages, "_installed_version", lambda name: version)
    packages.require_torch("train", [2, 9])
    with pytest.raises(JobError, match=r"image-too-old: abreast train needs torch 2\.14 or later"):
        packages.require_torch("train", [2, 14])


def test_the_python_that_a_job_asks_for_is_the_packages():
    major, minor = metadata.metadata("abreast")["Requires-Python"].removeprefix(">=").split(".")
    start = Path(packages.__file__).with_name("start.py").read_text()
    assert f"sys.version_info < ({major}, {minor})" in start


def test_a_models_folders_go_into_the_model_and_logs_do_not(tmp_path):
    host = SimpleNamespace(is_first=True, model=tmp_path / "model", reports=tmp_path / "reports")
    of_model, others = (
        ["summary.json", "1_Pooling/config.json", "base_config/config.json"],
        ["logs/rank-0.log"],
    )
    for name in of_model + others:
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).touch()
    collect_results(host, SimpleNamespace(masks={}), tmp_path / "out")
    assert all((host.model / name).exists() for name in of_model)
    assert [path.name for path in host.reports.iterdir()] == ["logs"]
