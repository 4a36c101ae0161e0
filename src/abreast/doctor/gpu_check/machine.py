"""What this machine can run, and where the ranks go."""

import importlib.util
import json
from dataclasses import dataclass

from abreast.doctor.gpu_check.cases import Case
from abreast.doctor.gpu_check.processes import CheckError, Runner
from abreast.errors import JobError, UsageError

_PROBE = "-m", "abreast.doctor.gpu_check.probe"


@dataclass(frozen=True)
class Machine:
    facts: dict[str, str]
    cards: int
    has_bf16: bool
    """A CPU always has, if only by emulation."""
    obstacle: str | None = None
    """Why torch cannot use the GPUs that the machine has."""

    def require_cards(self, ranks: int) -> None:
        if not self.cards:
            raise JobError(self.obstacle or "torch finds no GPU on this machine, so there is none to check.")
        if ranks > self.cards:
            raise UsageError(
                f"devices is {ranks}, but this machine shows {self.cards} GPU(s). "
                f"Use --devices {self.cards}, or check CUDA_VISIBLE_DEVICES."
            )

    def reason_to_skip(self, case: Case, ranks: int) -> str | None:
        if case.layout == "context" and ranks % 2:
            return "context_parallel 2 needs an even number of ranks"
        if case.precision == "bf16" and not self.has_bf16:
            return "bf16 needs sm_80 or later"
        if case.precision == "fp16" and not self.cards:
            return "fp16 needs a GPU"
        if case.layout == "graphs" and not self.cards:
            return "CUDA graphs need a GPU"
        if case.check == "attention" and not self.cards:
            return "it is about a GPU's kernels"
        if case.layout == "compiled" and self.cards and importlib.util.find_spec("triton") is None:
            return "compiling for a GPU needs Triton, which is not installed"
        if case.model == "lora" and importlib.util.find_spec("peft") is None:
            return "peft is not installed"
        return None


def examine_machine(runner: Runner) -> Machine:
    answer = runner.folder / "machine.json"
    with runner.python("probe", ([*_PROBE, "describe", str(answer)], {})) as job:
        job.wait(runner.start_seconds)
    machine = Machine(**json.loads(answer.read_text()))
    runner.on_gpu = machine.cards > 0
    return machine


def place_ranks(machine: Machine, runner: Runner, ranks: int) -> str:
    """Set the runner up for the multi-rank cases, and describe the placement."""
    runner.ranks = ranks
    if ranks == 1:
        return "1"
    if not machine.cards:
        return f"{ranks} CPU processes, over gloo"
    if machine.cards >= ranks:
        return f"{ranks}, on a card each, over NCCL"
    runner.shares_card = True
    try:
        with runner.abreast("run", ranks, f"--output_dir={runner.folder}/exchange", *_PROBE, "sum") as job:
            job.wait(runner.case_seconds / 2)
    except CheckError as error:
        runner.ranks, runner.shares_card = 1, False
        return f"1 in every case, so NO EXCHANGE IS CHECKED: NCCL could not share the card. {error}"
    return f"{ranks}, sharing the first card, over NCCL's sockets on loopback"
