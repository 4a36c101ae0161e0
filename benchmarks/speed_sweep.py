"""Finds each workload's best peer, by short runs that change one setting at a time.

Every run is added to `--results`, and one that is already there is not repeated. `speed.py` reads that file.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from peer_settings import LIBRARIES, SAMPLERS, Peer
from stored_runs import StoredRuns
from timed_runs import add_setup_options, is_possible, measure, setup_of
from workloads import WORKLOADS

STORED_SWEEP = Path(__file__).with_name("speed_sweep.jsonl")


def stored_best(sweep: Path, name: str, given: argparse.Namespace) -> Peer | None:
    """The fastest peer that can run here, among the runs that compare with the workload's newest."""
    stored = StoredRuns(sweep)
    if not (runs := stored.matching({"workload": name})):
        return None
    alike = stored.matching({part: runs[-1][part] for part in ("workload", "setup", "steps", "clock")})
    peers = [Peer.named(run["contender"]) for run in sorted(alike, key=lambda run: -run["speed"])]
    if runs[-1]["clock"] == "cpu":  # it does not see a thread that waits, and so flatters them
        peers = [peer for peer in peers if not peer.threads]
    return next((peer for peer in peers if is_possible(peer, name, given)), None)


def speed_of(peer: Peer, name: str, stored: StoredRuns, given: argparse.Namespace) -> float:
    def figures() -> dict:
        run = measure(str(peer), name, given.steps, 0, given)
        return run | ({"speed": run["work"][1] / run["cpu_seconds"]} if given.clock == "cpu" else {})

    key = {"workload": name, "contender": str(peer), "steps": given.steps}
    speed = stored.once(key | {"setup": setup_of(given), "clock": given.clock}, figures)["speed"]
    print(f"{name}, {peer}: {speed:.0f} tokens/s", flush=True)
    return speed


def search(name: str, stored: StoredRuns, given: argparse.Namespace) -> None:
    """Tunes each library apart, since they differ in what suits them."""

    def fastest(*peers: Peer) -> Peer:
        possible = (peer for peer in peers if is_possible(peer, name, given))
        return max(possible, key=lambda peer: speed_of(peer, name, stored, given))

    def tune(best: Peer) -> None:
        best = fastest(best, replace(best, padding_free=True), replace(best, precomputed=True))
        best = fastest(*(replace(best, accumulation=cut) for cut in (1, 2, 4, 8, 16) if cut >= least))
        best = fastest(*(replace(best, sampler=sampler) for sampler in SAMPLERS))
        as_threads = replace(best, threads=True, accumulation=best.accumulation * given.devices)
        fastest(best, replace(best, find_unused=True), *[as_threads] * (given.devices > 1))

    least = 1 if WORKLOADS[name].task == "classification" else 2  # a whole share may not fit in memory
    for library in LIBRARIES:
        starts = (Peer(library, sampler, 4) for sampler in ("batch_rebalance", "group_by_length"))
        if start := next((peer for peer in starts if is_possible(peer, name, given)), None):
            tune(start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_setup_options(parser)
    parser.add_argument("--results", type=Path, default=Path("out/speed_sweep.jsonl"))
    parser.add_argument("--steps", type=float, default=2.0, help="a fraction gives one short step")
    busy = "cpu counts the CPU seconds of the busiest rank, for a machine that has other work"
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help=busy)
    parser.add_argument("--peers", nargs="+", type=Peer.named, help="to try, in place of the search")
    given = parser.parse_args()
    stored = StoredRuns(given.results)
    for name in given.workloads:
        if not given.peers:
            search(name, stored, given)
        for peer in given.peers or []:
            if is_possible(peer, name, given):
                speed_of(peer, name, stored, given)
        print(f"{name}: the best peer is {stored_best(given.results, name, given)}")


if __name__ == "__main__":
    main()
