"""Speed and peak memory of abreast and its best peer among the Trainer, TRL and Unsloth, in alternated runs.

Each workload's peer is the winner of `speed_sweep.py`, or those that `--peer` names. Every run is added to
`--results`, and one that is already there, from the same setup, is not repeated. A round covers every
workload before the next begins. Exits 1 if a target is missed. Run nothing else on the machine meanwhile.
"""

import argparse
import functools
import sys
from pathlib import Path

from peer_settings import Peer
from speed_report import grouped, report
from speed_sweep import STORED_SWEEP, stored_best
from stored_runs import StoredRuns
from timed_runs import WORKLOAD_NAMES, add_setup_options, is_possible, measure, setup_of
from workloads import WORKLOADS


def peers_of(name: str, given: argparse.Namespace) -> list[str]:
    named = [Peer.named(settings) for workload, settings in given.peer if workload == name]
    peers = named or [stored_best(given.sweep, name, given)]
    if peers == [None]:
        raise ValueError(f"{given.sweep} has no peer of {name} that can run. Give --peer or --unsloth.")
    if unable := [peer for peer in peers if not is_possible(peer, name, given)]:
        raise ValueError(f"{unable[0]} cannot run {name}, or needs --unsloth.")
    return list(map(str, peers))


def run_round(
    name: str, number: int, peers: list[str], stored: StoredRuns, given: argparse.Namespace
) -> list:
    contenders = ["abreast", *peers]
    if number < given.other_rounds:
        contenders += ["default"] * (name in given.default) + ["one rank"] * (name in given.scaling)
    first, steps, runs = number % len(contenders), given.steps or WORKLOADS[name].steps, []
    for contender in contenders[first:] + contenders[:first]:
        key = {"workload": name, "contender": contender, "round": number, "steps": steps}
        timed = functools.partial(measure, contender, name, steps, number, given, with_loss=not number)
        runs.append(run := stored.once(key | {"setup": setup_of(given)}, timed))
        figures = f"{run['speed']:.0f} tokens/s, {run['whole']:.0f} s in all"
        print(f"{name}, {contender}, {number}: {figures}", file=sys.stderr)
    work = {run["contender"]: tuple(run["work"]) for run in runs}
    assert len(set(work.values())) == 1, f"The contenders did unequal work: {work}"
    return runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_setup_options(parser)
    peer = {"nargs": 2, "action": "append", "metavar": ("WORKLOAD", "SETTINGS")}
    parser.add_argument("--peer", default=[], help="such as: lora 'TRL batch_rebalance x4'", **peer)
    parser.add_argument("--sweep", type=Path, default=STORED_SWEEP, help="the runs of speed_sweep.py")
    parser.add_argument("--default", default=[], help="also under the default Trainer", **WORKLOAD_NAMES)
    parser.add_argument("--halve_default", default=[], help="where that runs out of memory", **WORKLOAD_NAMES)
    parser.add_argument("--scaling", default=[], help="also on one rank", **WORKLOAD_NAMES)
    parser.add_argument("--results", type=Path, default=Path("out/speed.jsonl"))
    parser.add_argument("--chart", type=Path, default=Path("out/speed.svg"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--other_rounds", type=int, default=1, help="of the default Trainer and of one rank")
    parser.add_argument("--steps", type=int, help="in place of each workload's own number")
    given = parser.parse_args()
    if unknown := {workload for workload, _ in given.peer} - set(WORKLOADS):
        parser.error(f"--peer names no workload with {', '.join(unknown)}.")
    if "dpo" in given.default:
        parser.error("The default Trainer cannot run dpo.")
    try:
        peers = {name: peers_of(name, given) for name in given.workloads}
    except ValueError as error:
        parser.error(str(error))

    stored, runs = StoredRuns(given.results), []
    for number in range(given.rounds):
        for name in given.workloads:
            runs += run_round(name, number, peers[name], stored, given)
    return 0 if report(grouped(runs), given.chart) else 1


if __name__ == "__main__":
    sys.exit(main())
