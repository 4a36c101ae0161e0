"""The image, and the other advice, that each instance type gets."""

import csv
import json
from types import SimpleNamespace

import pytest

from abreast import UsageError

from .stand_ins.user import PLACE, write

V100, GB200 = "ml.p3dn.24xlarge", "ml.p6e-gb200.36xlarge"
TORCH_2_9 = "host/pytorch-training:2.9.0-gpu-py312-cu130-ubuntu22.04-sagemaker"


@pytest.fixture
def floor(monkeypatch):
    """The package's metadata, as far as the choice of an image reads it."""
    from abreast.sagemaker import bundle

    def set_floor(requirement):
        distribution = SimpleNamespace(requires=["torchao>=0.1", requirement])
        monkeypatch.setattr(bundle, "_distribution", lambda: distribution)

    return set_floor


def choose(instance_type, command="run", **options):
    from abreast.sagemaker.findings import Findings
    from abreast.sagemaker.instances import check_instances, choose_image
    from abreast.sagemaker.job_options import read_job_options

    options = read_job_options(PLACE | {"instance_type": instance_type} | options)
    findings = Findings(options.force, str)
    with findings.collect_errors():
        image = choose_image(options, command, "us-east-1", check_instances(options, findings), findings)
    return image.partition("/")[2]


@pytest.mark.parametrize(
    ("instance_type", "options", "image"),
    [
        ("ml.g4dn.xlarge", {"command": "train"}, "pytorch:2.13-cu133"),
        ("ml.g7e.2xlarge", {"command": "train"}, "pytorch:2.13-cu133"),
        ("ml.c5.xlarge", {"command": "train"}, "pytorch:2.13-cpu"),
        ("ml.p5.48xlarge", {"pytorch_version": "2.6"}, "pytorch-training:2.6.0-gpu"),
        (V100, {}, "pytorch-training:2.8.0-gpu-py312-cu129"),
        (V100, {"pytorch_version": "1.13"}, "pytorch-training:2.6.0-gpu-py312-cu126"),
        (V100, {"pytorch_version": "2.7"}, "pytorch-training:2.8.0-gpu"),
        (V100, {"transformers_version": "5.3"}, "huggingface-pytorch-training:2.8.0-transformers4.56.2"),
        ("ml.p3.2xlarge", {"force": True}, "pytorch-training:2.8.0-gpu"),
        ("ml.p6-b200.48xlarge", {"pytorch_version": "2.6"}, "pytorch-training:2.7.1-gpu"),
        ("ml.g7.2xlarge", {"pytorch_version": "2.6"}, "pytorch-training:2.7.1-gpu"),
        ("ml.p6-b300.48xlarge", {"pytorch_version": "2.6"}, "pytorch-training:2.8.0-gpu"),
        (GB200, {}, "pytorch-training-arm64:2.7.0-gpu"),
        ("ml.c7g.xlarge", {}, "pytorch-training-arm64:2.7.0"),
    ],
)
def test_each_type_gets_an_image_that_runs_on_it(instance_type, options, image):
    assert choose(instance_type, **options).startswith(image)


@pytest.mark.parametrize(
    ("instance_type", "options", "message"),
    [
        (V100, {"command": "train"}, "image_uri that has torch .* its build for CUDA 12.6"),
        (GB200, {"command": "train"}, r"image_uri that has torch .* built for ARM \(aarch64\)"),
        (GB200, {"transformers_version": "5.3"}, "Or ask for PyTorch 2.7.0 alone"),
        (V100, {"image_uri": TORCH_2_9}, "has no kernels for the GPUs of ml.p3dn"),
        (GB200, {"image_uri": TORCH_2_9}, "is built for x86 CPUs"),
        ("ml.g5.xlarge", {"image_uri": "host/pytorch-training-arm64:2.7.0-gpu-py312"}, "is built for ARM"),
        ("ml.trn1.32xlarge", {}, "would leave the accelerators of ml.trn1.32xlarge idle"),
    ],
)
def test_a_job_that_its_image_cannot_run_is_refused_unless_forced(instance_type, options, message):
    with pytest.raises(UsageError, match=message):
        choose(instance_type, **options)
    assert choose(instance_type, force=True, **options)


def test_the_oldest_torch_for_train_is_the_packages_floor(floor):
    floor("torch<3,>=2.9.0a0")
    assert TORCH_2_9.endswith(choose("ml.g5.xlarge", "train", image_uri=TORCH_2_9))
    floor("torch>=2.10")
    with pytest.raises(UsageError, match=r"has torch 2\.9, and abreast train needs 2\.10 or later"):
        choose("ml.g5.xlarge", "train", image_uri=TORCH_2_9)


def test_a_submission_warns_of_an_older_image_and_names_both_rules_for_efa(user):
    write({"train.py": ""})
    place = PLACE | {"instance_type": V100, "instance_count": 2, "subnets": "a", "security_group_ids": "sg-1"}
    assert user.types("submit", "--dry_run", entry_point="train.py", **place) == 0
    assert "-cu129-" in json.loads(user.out)["AlgorithmSpecification"]["TrainingImage"]
    assert "warning    The job gets transformers 4.56.2" in user.err
    assert "from itself (inbound) and, for EFA, to itself (outbound)" in user.err


def test_architectures_agree_with_the_fact_sheet(shared):
    from abreast.sagemaker.instances import Instances

    for row in csv.DictReader((shared / "sagemaker/instances.csv").read_text().splitlines()):
        instances = Instances.of(row["instance_type"])
        assert instances.compute_capability == float(row["compute_capability"]), row
        assert instances.is_arm == ("arm64" in row["source"]), row
