"""Speed and peak memory of abreast, the Trainer and TRL, in alternated runs.

A short sweep finds each workload's best peer setting. Every run is added to `--results`, and one that is
already there, from the same setup, is not repeated. Exits 1 if a target is missed. Run nothing else on the
machine meanwhile.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from final_loss import final_loss
from speed_report import read_runs, report
from workloads import DATA, WORKLOADS

from abreast.cluster.devices import SMALL_KERNEL_CACHES, DeviceKind, choose_precision

PEERS = {
    f"{'TRL ' * trl}{sampler} x{accumulation}{' find_unused' * searches}": {
        "trl": trl,
        "train_sampling_strategy": sampler,
        "gradient_accumulation_steps": accumulation,
        "ddp_find_unused_parameters": searches,
        "gradient_checkpointing": False,
    }
    for trl in (False, True)
    for sampler in ("batch_rebalance", "group_by_length")
    for accumulation in (1, 2, 4, 8)
    for searches in (False, True)
}
"""`x4` cuts each device's share of a step into four micro-batches."""


def command(contender: str, name: str, rows: Path, output: Path, given: argparse.Namespace) -> list:
    if contender in ("abreast", "one rank"):
        devices = given.devices if contender == "abreast" else 1
        options = WORKLOADS[name].options(rows) | {"precision": given.precision, "devices": devices}
        options |= {"output_dir": output, "logging_first_step": True}
        return ["-m", "abreast", "train", *(f"--{option}={value}" for option, value in options.items())]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    peer = [f"--nproc-per-node={given.devices}", Path(__file__).with_name("trainer_peer.py")]
    as_it_comes = {"gradient_accumulation_steps": 2} if name in given.halve_default else {}
    settings = json.dumps(PEERS.get(contender, as_it_comes))
    return [*launcher, *peer, name, rows, output, given.precision, settings]


def measure(contender: str, name: str, steps: int, seed: int, given: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        rows, output = Path(scratch, "rows.jsonl"), Path(scratch, "out")
        unseen = WORKLOADS[name].write_sample(given.data, steps, seed, rows)
        words = [sys.executable, *map(str, command(contender, name, rows, output, given))]
        variables = {"OMP_NUM_THREADS": str(given.threads), "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"ABREAST_CACHE": scratch, "PYTHONUNBUFFERED": "1"}
        variables |= SMALL_KERNEL_CACHES  # which helps only a CPU, so the peers get it too
        started = time.perf_counter()
        with subprocess.Popen(
            words, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as run:
            lines = [(time.perf_counter() - started, line) for line in run.stdout]
        whole = time.perf_counter() - started
        if run.returncode:
            sys.exit(f"{contender} failed on {name}:\n" + "".join(line for _, line in lines[-60:]))
        summary = json.loads((output / "summary.json").read_text())
        loss = final_loss(WORKLOADS[name], output, unseen) if steps >= given.steps else None
    return {
        "work": [summary["steps"], summary["train_tokens"]],
        "speed": summary["train_tokens"] / summary["train_seconds"],
        "memory": summary["peak_memory_bytes"] / 2**30,
        "first_step": next(moment for moment, line in lines if line.startswith("step 1/")),
        "whole": whole,
        "loss": loss,
        **{figure: summary.get(figure) for figure in ("useful_flops", "product_rate")},
    }


def cpu_name() -> str:
    """torch knows it from 2.11."""
    return torch.cpu.get_capabilities()["cpu_name"] if hasattr(torch.cpu, "get_capabilities") else "CPU"


class Sitting:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given
        self.runs = read_runs(given.results) if given.results.exists() else []
        on_gpu = torch.cuda.is_available()
        device = torch.cuda.get_device_name() if on_gpu else cpu_name()
        self.setup = f"{device}, {given.precision}, {given.devices} ranks x {given.threads} threads"

    def run(self, name: str, contender: str, number: int | str) -> dict:
        """`number` is that of the round, or "sweep"."""
        given = self.given
        steps, seed = (given.sweep_steps, 0) if number == "sweep" else (given.steps, number)
        key = {"workload": name, "contender": contender, "round": number, "steps": steps}
        key |= {"setup": self.setup}
        if not (found := next((run for run in self.runs if key.items() <= run.items()), None)):
            self.runs.append(found := key | measure(contender, name, steps, seed, given))
            with given.results.open("a") as results:
                print(json.dumps(found), file=results)
        print(f"{name}, {contender}, {number}: {found['speed']:.0f} tokens/s", file=sys.stderr)
        return found

    def best_peer(self, name: str) -> str:
        """Changes one thing at a time, and keeps the change if it is faster."""

        def fastest(*peers: str) -> str:
            return max(peers, key=lambda peer: self.run(name, peer, "sweep")["speed"])

        cuts = (1, 2, 4) if WORKLOADS[name].task == "classification" else (2, 4, 8)
        best = fastest(*(f"batch_rebalance x{cut}" for cut in cuts))
        best = fastest(best, best.replace("batch_rebalance", "group_by_length"))
        if WORKLOADS[name].task == "causal-lm":
            best = fastest(best, f"TRL {best}")
        return fastest(best, f"{best} find_unused")

    def compare(self, name: str, best: str) -> dict[str, list[dict]]:
        contenders = ["abreast", best, "default"] + ["one rank"] * (name in self.given.scaling)
        runs = {contender: [] for contender in contenders}
        for number in range(self.given.rounds):
            turn = contenders if number < self.given.other_rounds else contenders[:2]
            first = number % len(turn)
            for contender in turn[first:] + turn[:first]:
                runs[contender].append(self.run(name, contender, number))
            work = {contender: tuple(runs[contender][-1]["work"]) for contender in turn}
            assert len(set(work.values())) == 1, f"The contenders did unequal work: {work}"
        return runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = {"nargs": "*", "choices": WORKLOADS, "metavar": "WORKLOAD"}
    parser.add_argument("--workloads", default=list(WORKLOADS), **names)
    parser.add_argument("--scaling", default=["seq2seq", "causal-lm"], help="also on one rank", **names)
    parser.add_argument("--halve_default", default=[], help="where the Trainer runs out of memory", **names)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--results", type=Path, default=Path("out/speed.jsonl"))
    parser.add_argument("--chart", type=Path, default=Path("out/speed.svg"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--other_rounds", type=int, default=3, help="of the default Trainer and of one rank")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--sweep_steps", type=int, default=3)
    parser.add_argument("--peer", choices=PEERS, metavar="SETTING", help="in place of the sweep")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    native, *_ = choose_precision("auto", DeviceKind.local(torch.cuda.is_available()), "t5")
    parser.add_argument("--precision", default=native)
    given = parser.parse_args()

    given.results.parent.mkdir(parents=True, exist_ok=True)
    sitting = Sitting(given)
    results = {name: sitting.compare(name, given.peer or sitting.best_peer(name)) for name in given.workloads}
    return 0 if report(results, given.chart) else 1


if __name__ == "__main__":
    sys.exit(main())
