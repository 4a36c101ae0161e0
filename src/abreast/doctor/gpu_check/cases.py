"""The list of cases, and the form of a result."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

PRECISIONS = ("fp32", "bf16", "fp16")
MODELS = ("causal", "seq2seq", "classifier", "masked", "lora")
LAYOUTS: dict[str, dict[str, Any]] = {
    "single": {"strategy": "ddp"},
    "ddp": {"strategy": "ddp"},
    "zero1": {"strategy": "zero1"},
    "checkpointing": {"strategy": "ddp", "activation_checkpointing": True},
    "graphs": {"strategy": "ddp", "cuda_graphs": True},
    "compiled": {"strategy": "ddp", "compile": True},
    "fsdp": {"strategy": "fsdp"},
    "context": {"strategy": "fsdp", "context_parallel": 2, "activation_checkpointing": True},
    "offload": {"strategy": "fsdp", "cpu_offload": True, "activation_checkpointing": True},
}
"""`single` runs on one rank, and the others on several."""
CORE = (
    "out-of-memory/linear/fp32/ddp",
    "plan/causal/auto/zero1",
    "attention/padded/fp32/ddp",
    "fp16-weights/causal/fp16/ddp",
    "bf16-weights/causal/auto/ddp",
    "gradients/causal/fp32/ddp",
    "gradients/causal/bf16/ddp",
    "gradients/classifier/fp16/ddp",
    "gradients/seq2seq/fp16/zero1",
    "gradients/lora/fp16/checkpointing",
    "gradients/seq2seq/bf16/graphs",
    "gradients/causal/fp16/fsdp",
    "long-tail/causal/fp32/graphs",
    "long-tail/causal/fp16/graphs",
    "dropout/masked/fp16/graphs",
    "dropout/gpt2/fp32/graphs",
    "dropout/seq2seq/fp16/graphs",
)
"""The cases of `abreast doctor --gpu`. They share one start of the workers, which costs as much as eight."""
CORE_SECONDS = 170
STARTED = "started"
"""The file that the workers make before their first case."""


@dataclass(frozen=True)
class Case:
    check: str
    model: str
    precision: str
    layout: str

    @property
    def name(self) -> str:
        return f"{self.check}/{self.model}/{self.precision}/{self.layout}"

    @property
    def options(self) -> dict[str, Any]:
        return {"precision": self.precision, "activation_checkpointing": False, **LAYOUTS[self.layout]}

    def result_file(self, folder: Path) -> Path:
        return folder / f"{self.name.replace('/', '_')}.json"


def all_cases() -> list[Case]:
    gradients = [
        Case("gradients", model, precision, layout)
        for layout in LAYOUTS
        for model in MODELS
        for precision in PRECISIONS
        if model in ("causal", "seq2seq", "lora") or layout in ("single", "ddp", "graphs", "fsdp")
        if layout != "context" or model in ("causal", "lora")
        if layout != "compiled" or (model, precision) == ("causal", "fp32")  # each takes up to a minute
    ]
    return [
        # These come first, since memory that an earlier case left in the heap would count as room.
        Case("out-of-memory", "linear", "fp32", "single"),
        Case("out-of-memory", "linear", "fp32", "ddp"),
        Case("resume", "causal", "auto", "zero1"),
        Case("peak", "causal", "auto", "ddp"),
        Case("plan", "causal", "auto", "single"),
        Case("plan", "seq2seq", "auto", "single"),
        Case("plan", "causal", "auto", "zero1"),
        Case("attention", "padded", "fp32", "ddp"),
        Case("fp16-weights", "causal", "fp16", "ddp"),
        Case("bf16-weights", "causal", "auto", "ddp"),
        *gradients,
        *(Case("long-tail", "causal", precision, "graphs") for precision in ("fp32", "fp16")),
        *(
            Case("dropout", model, precision, "graphs")
            for model in ("masked", "gpt2", "seq2seq")
            for precision in ("fp32", "fp16")
        ),
        Case("plan", "causal", "auto", "fsdp"),
    ]


def named_cases(names: Iterable[str]) -> list[Case]:
    cases = {case.name: case for case in all_cases()}
    return [cases[name] for name in names]


@dataclass(frozen=True)
class Result:
    status: Literal["pass", "fail", "skipped"]
    measured: float | None = None
    limit: float | None = None
    note: str = ""
    fast_paths: dict[str, bool | str] = field(default_factory=dict)


def judge(case: Case, measured: float, limit: float, summary: dict[str, Any], note: str = "") -> Result:
    """Pass a run that is within the limit, ran as the case asked, and lost no fast path in its trial."""
    fast_paths = summary.get("fast_paths", {})
    faults = [
        f"{name} stood down: {reason}"
        for name, reason in fast_paths.items()
        if isinstance(reason, str) and reason.startswith("its trial")
    ]
    ran = summary | {"compile": fast_paths.get("compiled"), "cuda_graphs": fast_paths.get("cuda_graphs")}
    # A path that stood down is the cause of what else differs.
    faults = faults or [
        f"{name} was not {wanted}: {ran[name]}"
        for name, wanted in case.options.items()
        if wanted != "auto" and ran[name] != wanted
    ]
    note = "; ".join(filter(None, [*faults, note]))
    return Result("pass" if measured <= limit and not faults else "fail", measured, limit, note, fast_paths)
