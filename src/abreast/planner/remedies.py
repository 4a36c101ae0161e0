"""Suggests changes that would make a run fit. None is applied, since most change the result or the cost."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from abreast.options import Settings
from abreast.parallel.layout import Layout
from abreast.planner.choice import fastest_fitting, sharding_obstacle
from abreast.planner.hardware import GIB
from abreast.planner.memory import Estimator

_AUTO_LAYOUT = {
    "strategy": "auto",
    "micro_batch_tokens": None,
    "activation_checkpointing": None,
    "cpu_offload": False,
    "context_parallel": None,
}
_SHORTEST_WORTH_NAMING = 64


def remedies(settings: Settings, estimator: Estimator, smallest: Layout) -> Iterator[str]:
    hardware, workload = estimator.hardware, estimator.workload
    capacity = hardware.capacity_bytes
    if workload.merge_bytes:
        unmerged = replace(workload.model_spec, settings=settings.model_copy(update={"merge_lora": False}))
        if fastest_fitting(settings, replace(estimator, workload=replace(workload, model_spec=unmerged))):
            yield (
                f"leaving out merge_lora, which takes {workload.merge_bytes / GIB:.0f} GiB of host memory; "
                "`abreast export --merge_lora` merges later, on a larger machine"
            )
    free = settings.model_copy(update=_AUTO_LAYOUT)
    held = [name for name, value in _AUTO_LAYOUT.items() if getattr(settings, name) != value]
    if held and (layout := fastest_fitting(free, estimator)):
        yield f"leaving {' and '.join(held)} to the plan, which would use {_named(layout)}"
        return

    per_device = settings.batch_size_per_device
    for nodes, other in itertools.product(sorted({1, hardware.nodes}), hardware.larger()):
        other = replace(other, nodes=nodes)
        batch_size = per_device * other.devices if per_device else estimator.batch_size
        if layout := fastest_fitting(free, replace(estimator, hardware=other, batch_size=batch_size)):
            where = f"{nodes} x {other.name}" if nodes > 1 else other.name
            yield f"{where} ({other.devices} {'GPUs' if other.devices > 1 else 'GPU'}), with {_named(layout)}"
            break

    if smallest.context_parallel > 1:  # one example is too long, so more devices would each hold less of it
        for nodes in (2 * hardware.nodes, 4 * hardware.nodes):
            more = replace(hardware, nodes=nodes)
            batch_size = per_device * more.devices if per_device else estimator.batch_size
            if layout := fastest_fitting(free, replace(estimator, hardware=more, batch_size=batch_size)):
                yield f"{nodes} such machines (--nodes {nodes}), with {_named(layout)}"
                break

    if settings.model and not workload.in_4bit:
        adapted = workload.with_lora()
        lora = "" if settings.lora_r else "--lora_r 16 "
        if lora and fastest_fitting(free, replace(estimator, workload=adapted)):
            yield "training a LoRA adapter: --lora_r 16"
        if fastest_fitting(free, replace(estimator, workload=replace(adapted, in_4bit=True))):
            yield f"a LoRA adapter on 4-bit weights: {lora}--load_in_4bit"

    offloading = free.model_copy(update={"cpu_offload": True})
    can_offload = hardware.kind.is_gpu and not sharding_obstacle(offloading, estimator)
    if can_offload and (layout := fastest_fitting(offloading, estimator)):
        host = estimator.host_bytes(layout) / GIB
        yield f"--cpu_offload, which is slow and takes {host:.0f} GiB of host memory"

    can_shorten = workload.task.longest(2, 1) is not None
    if can_shorten and estimator.memory(smallest, traced=False).total < capacity:
        lengths = {"max_length": len(workload.longest["input_ids"])}
        if workload.task.name == "seq2seq":
            lengths["max_target_length"] = len(workload.longest["labels"])
        for shorter in (max(lengths.values()) // part for part in (2, 4, 16, 64, 256, 1024)):
            if shorter < _SHORTEST_WORTH_NAMING:
                break
            shortened = replace(estimator, workload=workload.shortened(shorter))
            layout = replace(smallest, micro_batch_tokens=shortened.workload.width)
            if shortened.total_bytes(layout) <= capacity < estimator.total_bytes(smallest):
                limits = " ".join(f"--{name} {shorter}" for name in lengths if lengths[name] > shorter)
                yield f"shorter examples: {limits}"
                break

    if settings.memory_limit == capacity:
        enough = math.ceil(10 * estimator.memory(smallest).total / GIB) / 10
        yield f"--memory_limit {enough}GiB, if the device has that much"


def _named(layout: Layout) -> str:
    checkpointing = " and activation checkpointing" if layout.activation_checkpointing else ""
    sharing = f", context_parallel {layout.context_parallel}" if layout.context_parallel > 1 else ""
    return f"strategy {layout.strategy}{sharing}{checkpointing}"
