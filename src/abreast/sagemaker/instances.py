"""Checks a job's instance type, and chooses the Deep Learning Container of AWS that can run on it."""

import re
from dataclasses import dataclass

from abreast.errors import UsageError
from abreast.options import Settings
from abreast.planner.hardware import GIB, Hardware, find_hardware
from abreast.sagemaker.bundle import min_torch
from abreast.sagemaker.findings import Findings
from abreast.sagemaker.job_options import JobOptions

# GB of built-in disk, which such a type has in place of a volume. By family, then by the size's number.
_DISKS = {
    "g4dn": {1: 125, 2: 225, 4: 225, 8: 900, 12: 900, 16: 900},
    "g5": {1: 250, 2: 450, 4: 600, 8: 900, 12: 3800, 16: 1900, 24: 3800, 48: 7600},
    "g6": {1: 250, 2: 450, 4: 600, 8: 900, 12: 3760, 16: 1880, 24: 3760, 48: 7520},
    "g6e": {1: 250, 2: 450, 4: 600, 8: 900, 12: 3800, 16: 1900, 24: 3800, 48: 7600},
    "g7e": {2: 1900, 4: 1900, 8: 1900, 12: 3800, 24: 7600, 48: 15200},
    "p3dn": {24: 1800},
    **{family: {24: 8000} for family in ("p4d", "p4de")},
    **{family: {4: 3800, 48: 30400} for family in ("p5", "p5e", "p5en", "p6-b200", "p6-b300")},
}
# The compute capability of each family's GPUs.
_CAPABILITIES = {
    **{"p2": 3.7, "p3": 7.0, "p3dn": 7.0, "g4dn": 7.5, "g5g": 7.5, "p4d": 8.0, "p4de": 8.0, "g5": 8.6},
    **{"g6": 8.9, "g6e": 8.9, "p5": 9.0, "p5e": 9.0, "p5en": 9.0, "p6-b200": 10.0, "p6e-gb200": 10.0},
    **{"p6-b300": 10.3, "p6e-gb300": 10.3, "g7": 12.0, "g7e": 12.0},
}
_SUCCESSORS = {1: "ml.g5.2xlarge", 4: "ml.g5.12xlarge", 8: "ml.g5.48xlarge"}


@dataclass(frozen=True)
class Instances:
    type: str
    count: int
    hardware: Hardware | None
    """The hardware of one instance, or None if it has no GPUs or they are unknown."""

    @classmethod
    def of(cls, name: str, count: int = 1) -> "Instances":
        if name.startswith("local"):
            raise UsageError("There is no local mode. Use `abreast train` or `abreast run` on this machine.")
        if not re.fullmatch(r"ml\.[a-z0-9-]+\.[a-z0-9]+", name):
            raise UsageError(f"instance_type {name!r} is not of the form ml.g5.12xlarge.")
        try:
            return cls(name, count, find_hardware(Settings.model_validate({}), name))
        except UsageError:
            return cls(name, count, None)

    @property
    def is_cpu(self) -> bool:
        return bool(re.match(r"ml\.[cmrt][0-9]", self.type))

    @property
    def is_arm(self) -> bool:
        """Whether the CPUs are Graviton, as in ml.c7g, or Grace, as in ml.p6e-gb200."""
        return bool(re.match(r"ml\.[a-z]+[0-9]+(g|[a-z]*-gb[0-9])", self.type))

    @property
    def compute_capability(self) -> float | None:
        return _CAPABILITIES.get(self.type.split(".")[1])

    @property
    def disk_gb(self) -> int | None:
        size = re.fullmatch(r"ml\.(.+)\.([0-9]*)xlarge", self.type)
        return _DISKS.get(size[1], {}).get(int(size[2] or 1)) if size else None

    def describe_one(self) -> str:
        assert self.hardware
        count, gib = self.hardware.devices_per_node, self.hardware.capacity_bytes / GIB
        gpus = "GPUs" if count > 1 else "GPU"
        return f"{self.type} has {count} {gpus} ({self.hardware.kind.name}, {gib:.1f} GiB)"


def check_instances(options: JobOptions, findings: Findings) -> Instances:
    instances = Instances.of(options.instance_type, options.instance_count)
    hardware, count = instances.hardware, instances.count
    where = f"{count} x {instances.type}"
    if hardware:
        total = hardware.devices_per_node * count
        line = f"one job over every GPU of {where}, {total} in all: {instances.describe_one()}"
    else:
        line = f"one job over every {'instance' if instances.is_cpu else 'GPU'} of {where}"
        lacks = "has no GPU" if instances.is_cpu else "is not a type that abreast knows"
        findings.note(f"{instances.type} {lacks}, so memory is not checked.")
    findings.say("devices", line)
    if options.distribution:
        findings.note(
            "distribution is not needed: abreast starts one process for each GPU, as torchrun does."
        )

    if hardware and hardware.retired:
        successor = Instances.of(_SUCCESSORS[min(hardware.devices_per_node, 8)])
        findings.expect_failure(f"{instances.type} is retired. Its successor {successor.describe_one()}.")
    if re.match(r"ml\.(trn|inf|dl)[0-9]", instances.type):
        findings.expect_failure(
            f"abreast uses NVIDIA's GPUs, and would leave the accelerators of {instances.type} idle. "
            "Choose a type such as ml.g5.12xlarge."
        )
    if options.security_group_ids and count > 1:
        findings.note(
            "The security group must allow all traffic from itself (inbound) and, for EFA, to itself "
            "(outbound). Each rule must name the group: one for 0.0.0.0/0 does not cover EFA."
        )
    if disk := instances.disk_gb:
        if options.volume_size > disk:
            findings.refuse(
                f"volume_size is {options.volume_size} GB, but {instances.type} has a fixed disk of "
                f"{disk} GB. Leave volume_size out, as a job gets all of that disk."
            )
        if options.volume_kms_key:
            findings.refuse(f"{instances.type} encrypts its own disk, and takes no volume_kms_key.")
    return instances


@dataclass(frozen=True)
class Image:
    torch: str
    python: str
    gpu_name: str
    cpu_name: str | None = None
    transformers: str | None = None

    def describe(self) -> str:
        transformers = f"transformers {self.transformers}, " if self.transformers else ""
        return f"{transformers}torch {self.torch} and Python {self.python}"


def _ubuntu(torch: str, python: str, cuda: str) -> Image:
    name = f"pytorch-training:{torch}-{{}}-py{python.replace('.', '')}-{{}}ubuntu22.04-sagemaker"
    return Image(torch, python, name.format("gpu", f"{cuda}-"), name.format("cpu", ""))


def _amazon_linux(torch: str, cuda: str) -> Image:
    return Image(torch, "3.12", *(f"pytorch:{torch}-{kind}-amzn2023-sagemaker" for kind in (cuda, "cpu")))


def _hugging_face(transformers: str, torch: str, cuda: str) -> Image:
    name = f"huggingface-pytorch-training:{torch}-transformers{transformers}-gpu-py312-{cuda}-ubuntu22.04"
    return Image(torch, "3.12", name, transformers=transformers)


# Oldest first.
_PYTORCH = [
    _ubuntu("2.6.0", "3.12", "cu126"),
    _ubuntu("2.7.1", "3.12", "cu128"),
    _ubuntu("2.8.0", "3.12", "cu129"),
    _ubuntu("2.9.0", "3.12", "cu130"),
    _ubuntu("2.10.0", "3.13", "cu130"),
    _amazon_linux("2.11", "cu130"),
    _amazon_linux("2.12", "cu130"),
    _amazon_linux("2.13", "cu133"),
]
# AWS's only training image for ARM. It is built for EC2, which is enough, as a job brings its entry point.
_ARM = Image("2.7.0", "3.12", "pytorch-training-arm64:2.7.0-gpu-py312-cu128-ubuntu22.04-ec2")
_HUGGING_FACE = [_hugging_face("4.56.2", "2.8.0", "cu129"), _hugging_face("5.3.0", "2.9.0", "cu130")]
NEWEST_TRANSFORMERS = _HUGGING_FACE[-1].transformers
_TAG = re.compile(
    r"(?:^|/)(?:huggingface-)?pytorch(?:-training)?(?P<arm>-arm64)?:(?P<torch>[0-9]+\.[0-9]+)"
    r".*-(?:gpu|cpu|cu(?P<cuda>[0-9]{3}))\b"
)
"""Matches the names of AWS's images, whose tags start with torch's version."""

_USUAL_ACCOUNT = "763104351884"
_ACCOUNTS = {
    **dict.fromkeys(["us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1"], _USUAL_ACCOUNT),
    **dict.fromkeys(["eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"], _USUAL_ACCOUNT),
    **dict.fromkeys(["ap-northeast-1", "ap-northeast-2", "ap-south-1", "sa-east-1"], _USUAL_ACCOUNT),
    **dict.fromkeys(["ap-southeast-1", "ap-southeast-2"], _USUAL_ACCOUNT),
    **dict.fromkeys(["cn-north-1", "cn-northwest-1"], "727897471807"),
    "af-south-1": "626614931356",
    "ap-east-1": "871362719292",
    "ap-northeast-3": "364406365360",
    "ap-southeast-3": "907027046896",
    "ca-west-1": "204538143572",
    "eu-south-1": "692866216735",
    "il-central-1": "780543022126",
    "me-central-1": "914824155844",
    "me-south-1": "217643126080",
    "us-gov-east-1": "446045086412",
    "us-gov-west-1": "442386744353",
}
_ACCOUNTS_WITHOUT_HUGGING_FACE = {
    "ap-east-2": "975050140332",
    "ap-south-2": "772153158452",
    "ap-southeast-4": "457447274322",
    "ap-southeast-5": "550225433462",
    "ap-southeast-6": "633930458069",
    "ap-southeast-7": "590183813437",
    "eu-central-2": "380420809688",
    "eu-south-2": "503227376785",
    "me-west-1": "124382933778",
    "mx-central-1": "637423239942",
}


def choose_image(
    options: JobOptions, command: str, region: str, instances: Instances, findings: Findings
) -> str:
    """Return the URI of the job's image, and object if that image cannot run the job."""
    if options.image_uri:
        _check_given(options.image_uri, command, instances, findings)
        findings.say("image", options.image_uri)
        return options.image_uri
    asked = {"transformers": options.transformers_version, "torch": options.pytorch_version}
    if command == "train":
        preferred, why = _PYTORCH[::-1], "abreast train brings its own libraries"
    else:
        preferred, why = _nearest_first(options), f"this is the nearest image for abreast on {instances.type}"
    usable = [image for image in preferred if not _incompatibility(image.gpu_name, command, instances)]
    if not usable:
        findings.expect_failure(_describe_lack_of_image(command, instances))
    image = (usable or preferred)[0]
    name = image.cpu_name if instances.is_cpu and image.cpu_name else image.gpu_name
    uri = f"{_registry(region, image)}/{name}"
    findings.say("image", f"{uri}, with {image.describe()}")
    unmet = [
        f"{library} {version}"
        for library, version in asked.items()
        if version and _release(version) != _release(getattr(image, library) or "0.0")
    ]
    if options.py_version and options.py_version not in ("py3", f"py{image.python.replace('.', '')}"):
        unmet.append(options.py_version)
    if unmet:
        tell = findings.note if image == preferred[0] else findings.warn
        tell(f"The job gets {image.describe()}, not {' or '.join(unmet)}: {why}.")
    return uri


def _nearest_first(options: JobOptions) -> list[Image]:
    """Order the images for a script, which is likelier to run on a later version than on an earlier one."""
    if version := options.transformers_version:
        wanted = _release(version)
        if wanted > _release(NEWEST_TRANSFORMERS or ""):
            raise UsageError(
                f"abreast knows no image with transformers {version}. Give transformers_version "
                f"{NEWEST_TRANSFORMERS} and ask for yours in requirements.txt, or give image_uri."
            )
        images = _HUGGING_FACE
        later = [image for image in images if _release(image.transformers or "")[0] >= wanted[0]]
    else:
        wanted = _release(options.pytorch_version or _PYTORCH[-1].torch)
        images = [_ARM, *_PYTORCH]
        later = [image for image in _PYTORCH if _release(image.torch) >= wanted]
        if not later:
            raise UsageError(
                f"abreast knows no image with torch {options.pytorch_version}; its newest has "
                f"{_PYTORCH[-1].torch}. Ask for that, or give image_uri."
            )
    return later + [image for image in reversed(images) if image not in later]


def _incompatibility(name: str, command: str, instances: Instances) -> str | None:
    """Say why the image of that name cannot run the job. Only the names of AWS's images tell."""
    if not (tag := _TAG.search(name)):
        return None
    torch, least = _release(tag["torch"]), min_torch(command)
    if torch < least:
        return f"has torch {tag['torch']}, and abreast {command} needs {least[0]}.{least[1]} or later"
    if bool(tag["arm"]) != instances.is_arm:
        return f"is built for {'ARM' if tag['arm'] else 'x86'} CPUs, which {instances.type} does not have"
    capability = instances.compute_capability
    if capability and tag["cuda"] and not _has_kernels(torch, int(tag["cuda"]), capability):
        return f"has no kernels for the GPUs of {instances.type}"
    return None


def _has_kernels(torch: tuple[int, int], cuda: int, capability: float) -> bool:
    """Whether torch's build for that CUDA (128 for 12.8) supports GPUs of that compute capability."""
    if cuda < 128:
        return 5.0 <= capability < 10.0
    if capability == 7.0:  # torch 2.7 and 2.11 left Volta out of these builds, and CUDA 13 dropped it
        return cuda < 130 and (2, 8) <= torch <= (2, 10)
    return cuda >= 129 if capability == 10.3 else capability >= 7.5


def _describe_build(command: str, instances: Instances) -> str:
    """Say which torch an image needs for this job."""
    words = ["torch {}.{} or later".format(*min_torch(command))]
    if instances.is_arm:
        words.append("built for ARM (aarch64)")
    if capability := instances.compute_capability:
        example = ", such as its build for CUDA 12.6" if capability == 7.0 else ""
        words.append(f"with kernels for compute capability {capability}{example}")
    return ", ".join(words)


def _describe_lack_of_image(command: str, instances: Instances) -> str:
    text = (
        f"None of AWS's images that abreast knows can run this job on {instances.type}. Choose another "
        f"instance_type, or give an image_uri that has {_describe_build(command, instances)}."
    )
    if not _incompatibility(_ARM.gpu_name, command, instances):
        text += f" Or ask for PyTorch {_ARM.torch} alone, and name transformers in requirements.txt."
    return text


def _release(version: str) -> tuple[int, int]:
    if not (found := re.match(r"([0-9]+)\.([0-9]+)", version)):
        raise UsageError(f"{version!r} is not a version such as 2.8.0.")
    return int(found[1]), int(found[2])


def _registry(region: str, image: Image) -> str:
    accounts = _ACCOUNTS if image.transformers else _ACCOUNTS | _ACCOUNTS_WITHOUT_HUGGING_FACE
    if region not in accounts:
        other = ", or only a PyTorch version and transformers in requirements.txt"
        raise UsageError(
            f"abreast knows no {'Hugging Face' if image.transformers else 'PyTorch'} image in the region "
            f"{region!r}. Give image_uri{other if region in _ACCOUNTS_WITHOUT_HUGGING_FACE else ''}."
        )
    return f"{accounts[region]}.dkr.ecr.{region}.amazonaws.com{'.cn' if region.startswith('cn-') else ''}"


def _check_given(uri: str, command: str, instances: Instances, findings: Findings) -> None:
    needed = _describe_build(command, instances)
    if reason := _incompatibility(uri, command, instances):
        findings.expect_failure(f"image_uri {reason}. Give an image that has {needed}.")
    elif not _TAG.search(uri):
        findings.note(f"image_uri is not checked. It needs {needed}.")
    elif "-cpu-" in uri.rpartition(":")[2] and instances.compute_capability:
        findings.warn(f"image_uri is an image for CPUs, so the GPUs of {instances.type} will be idle.")
