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
        unmerged = replace(workload, settings=settings.model_copy(update={"merge_lora": False}))
        if fastest_fitting(settings, replace(estimator, workload=unmerged)):
            yield (
                f"leaving out merge_lora, which takes {workload.merge_bytes / GIB:.0f} GiB of host memory; "
                "`abreast export --merge_lora` merges later, on a larger machine"
            )
    # A loaded model is a Trainer script's, which has arguments in place of flags, and cannot share rows.
    in_script = workload.is_loaded
    auto = _AUTO_LAYOUT | ({"context_parallel": settings.context_parallel} if in_script else {})
    free = settings.model_copy(update=auto)
    held = [name for name, value in auto.items() if getattr(settings, name) != value]
    if held and (layout := fastest_fitting(free, estimator)):
        divides = in_script and settings.strategy == "ddp" != layout.strategy
        caveat = "; that takes AdamW or SGD, not built ahead, and unquantized weights" * divides
        yield f"leaving {' and '.join(held)} to the plan, which would use {_named(layout)}{caveat}"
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

    if (workload.task.config if in_script else settings.model) and not workload.in_4bit:
        adapted, counts = workload.with_lora(), workload.weights.everything
        has_adapter = counts.trained < counts.frozen if in_script else settings.lora_r
        lora, in_4bit = "--lora_r 16", "--load_in_4bit"
        if in_script:
            lora, in_4bit = "peft's get_peft_model", "BitsAndBytesConfig(load_in_4bit=True)"
        if not has_adapter and fastest_fitting(free, replace(estimator, workload=adapted)):
            yield f"training a LoRA adapter: {lora}"
        if fastest_fitting(free, replace(estimator, workload=replace(adapted, in_4bit=True))):
            both = in_4bit if has_adapter else (" and " if in_script else " ").join([lora, in_4bit])
            yield f"a LoRA adapter on 4-bit weights: {both}"

    offloading = free.model_copy(update={"cpu_offload": True})
    can_offload = hardware.kind.is_gpu and not sharding_obstacle(offloading, estimator)
    if can_offload and (layout := fastest_fitting(offloading, estimator)):
        host = estimator.host_bytes(layout) / GIB
        option = "cpu_offload=True" if in_script else "--cpu_offload"
        yield f"{option}, which is slow and takes {host:.0f} GiB of host memory"

    can_shorten = workload.task.longest(2, 1) is not None
    has_room = estimator.memory(smallest, traced=False).total < capacity
    if in_script and has_room and not can_shorten:
        is_whole_batch = workload.task.size(workload.longest).alone
        yield "a lower per_device_train_batch_size" if is_whole_batch else "smaller examples"
    if can_shorten and has_room:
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
                yield f"examples cut to {shorter:,} tokens" if in_script else f"shorter examples: {limits}"
                break

    if settings.memory_limit == capacity:
        enough = math.ceil(10 * estimator.memory(smallest).total / GIB) / 10
        option = f'memory_limit="{enough}GiB"' if in_script else f"--memory_limit {enough}GiB"
        yield f"{option}, if the device has that much"


def _named(layout: Layout) -> str:
    checkpointing = " and activation checkpointing" if layout.activation_checkpointing else ""
    sharing = f", context_parallel {layout.context_parallel}" if layout.context_parallel > 1 else ""
    return f"strategy {layout.strategy}{sharing}{checkpointing}"
