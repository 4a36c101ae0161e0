"""What is chosen for each of the cards that users have, with torch.cuda's answers stood in."""

from types import SimpleNamespace

import pytest
import torch
from support.notices import notices_of

from abreast.cluster import host
from abreast.cluster.devices import DeviceKind, choose_precision, count_devices, warn_without_tf32
from abreast.errors import UsageError
from abreast.launcher import join_job
from abreast.options import Settings
from abreast.options.settings import LaunchOptions
from abreast.planner.hardware import GIB, find_hardware

BUILDS = {
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120",
}
# By the name that `--hardware` takes: the driver's name, the capability and GiB.
CARDS = {
    "P100": ("Tesla P100-PCIE-16GB", (6, 0), 16),
    "V100": ("Tesla V100-SXM2-16GB", (7, 0), 16),
    "T4": ("Tesla T4", (7, 5), 15),
    "A100": ("NVIDIA A100-SXM4-40GB", (8, 0), 40),
    "A10G": ("NVIDIA A10G", (8, 6), 22.5),
    "L4": ("NVIDIA L4", (8, 9), 22.5),
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 80),
    "RTX3060": ("NVIDIA GeForce RTX 3060", (8, 6), 12),
    "RTX3090": ("NVIDIA GeForce RTX 3090", (8, 6), 24),
    "RTX4090": ("NVIDIA GeForce RTX 4090", (8, 9), 24),
    "RTX5090": ("NVIDIA GeForce RTX 5090", (12, 0), 32),
}
# The precision, that of T5, whether it attends unpadded, NCCL_P2P_LEVEL, and NVLink.
CHOICES = {
    "P100": ("fp16", "fp32", False, None, False),
    "V100": ("fp16", "fp32", False, None, True),
    "T4": ("fp16", "fp32", False, None, False),
    "A100": ("bf16", "bf16", True, None, True),
    "A10G": ("bf16", "bf16", True, None, False),
    "L4": ("bf16", "bf16", True, None, False),
    "H100": ("bf16", "bf16", True, None, True),
    "RTX3060": ("bf16", "bf16", True, "NVL", False),
    "RTX3090": ("bf16", "bf16", True, "NVL", False),
    "RTX4090": ("bf16", "bf16", True, "NVL", False),
    "RTX5090": ("bf16", "bf16", True, "NVL", False),
}


@pytest.fixture
def install(monkeypatch, nvidia_smi):
    def cards(*descriptions, build=None):
        def properties(index):
            name, (major, minor), gib = descriptions[index]
            return SimpleNamespace(
                name=name, uuid=f"id-{index}", major=major, minor=minor, total_memory=int(gib * GIB)
            )

        nvidia_smi("")
        monkeypatch.setattr(host, "free_shared_bytes", lambda: 8 * GIB)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(descriptions))
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "get_arch_list", (BUILDS[build] if build else "compute_50").split)

    return cards


def nccl_variables():
    with join_job(LaunchOptions()) as (_, nodes):
        return nodes.placement.variables


@pytest.mark.parametrize("card", CARDS)
def test_the_choices_for_two_of_a_card(card, install):
    install(CARDS[card], CARDS[card])
    precision, for_t5, has_flash, p2p_level, has_nvlink = CHOICES[card]
    local, named = find_hardware(Settings()), find_hardware(Settings(), f"2x{card}")
    for kind in (local.kind, named.kind):
        assert choose_precision("auto", kind)[0] == precision
        assert choose_precision("auto", kind, "t5")[0] == for_t5
        assert kind.has_flash_attention(precision) == has_flash
        assert bool(notices_of(warn_without_tf32, True, kind)) == (precision == "fp16")
    assert nccl_variables() == ({"NCCL_P2P_LEVEL": p2p_level} if p2p_level else {})
    assert (local.devices, named.devices, local.has_nvlink) == (2, 2, has_nvlink)
    assert named.capacity_bytes == pytest.approx(local.capacity_bytes, rel=0.02)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("card", CARDS)
def test_a_build_without_code_for_the_card_is_refused_with_one_that_has(card, build, install):
    install(CARDS[card], build=build)
    advice = {("P100", "13.0"): "cu126", ("V100", "13.0"): "cu126", ("RTX5090", "12.6"): "12.8 or newer"}
    if (card, build) in advice:
        with pytest.raises(UsageError, match=advice[card, build]):
            count_devices(None, False)
    else:
        assert count_devices(None, False) == (1, True)


def test_the_older_of_two_cards_decides(install):
    install(CARDS["A100"], CARDS["T4"])
    with pytest.raises(UsageError, match="has no bf16"):
        choose_precision("bf16", DeviceKind.local(True))


@pytest.mark.parametrize("name", ["NVIDIA RTX A1000", "NVIDIA A100 80GB PCIe"])
def test_cards_that_only_sound_like_nvlink(name, install):
    install((name, (8, 6), 8))
    assert not find_hardware(Settings()).has_nvlink


def test_a_user_may_keep_a_geforces_peer_access(install, monkeypatch):
    install(CARDS["RTX4090"], CARDS["RTX4090"])
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    assert nccl_variables() == {}
