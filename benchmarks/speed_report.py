"""The tables, the chart and the verdict of `speed.py`. As a command, it makes them again from stored runs."""

import argparse
import sys
from pathlib import Path
from statistics import geometric_mean, median

from stored_runs import StoredRuns
from workloads import WORKLOADS

Contenders = dict[str, list[dict]]
"""The runs of abreast and its peers, and perhaps of the default Trainer and of one rank."""
Ratios = dict[str, dict[str, float]]
COLOURS = {"abreast": "#1f6feb", "best peer": "#d98a1c", "default Trainer": "#8b949e"}
COLUMNS = {
    "best": "Speed over best peer",
    "target": "Target",
    "computed": "Tokens computed, as a share",
    "memory": "Memory against best peer",
    "first_step": "First step against it",
    "default": "Speed over default",
    "scaling": "Over one rank",
    "share": "Share of product rate",
}


def grouped(runs: list[dict]) -> dict[str, Contenders]:
    """Leaves out a round that was stopped before both abreast and a peer had run."""
    results: dict[str, Contenders] = {}
    for run in runs:
        ran = {each["contender"] for each in runs if all(each[at] == run[at] for at in ("workload", "round"))}
        if "abreast" in ran and any(map(is_peer, ran)):
            results.setdefault(run["workload"], {}).setdefault(run["contender"], []).append(run)
    return results


def is_peer(contender: str) -> bool:
    return contender not in ("abreast", "default", "one rank")


def middle(runs: list[dict], figure: str) -> float:
    return median(run[figure] for run in runs)


def ratios_of(name: str, contenders: Contenders) -> dict[str, float]:
    peers = (runs for contender, runs in contenders.items() if is_peer(contender))
    ours, best = contenders["abreast"], max(peers, key=lambda runs: middle(runs, "speed"))
    against = {"best": best, "default": contenders.get("default"), "scaling": contenders.get("one rank")}
    ratios = {key: middle(ours, "speed") / middle(runs, "speed") for key, runs in against.items() if runs}
    ratios |= {figure: middle(ours, figure) / middle(best, figure) for figure in ("memory", "first_step")}
    if all("computed_tokens" in run for run in ours):
        ratios["computed"] = median(run["computed_tokens"] / run["work"][1] for run in ours)
    if target := WORKLOADS[
        name
    ].target:  # the useful FLOPs count every copy of a prefix, so there is no share
        return ratios | {"target": target}
    useful = median(peer["useful_flops"] / peer["work"][1] for peer in best) * middle(ours, "speed")
    return ratios | {"share": useful / middle(best + contenders.get("default", []), "product_rate")}


def mean(ratios: Ratios, figure: str) -> float:
    return geometric_mean(each[figure] for each in ratios.values())


def print_runs(results: dict[str, Contenders]) -> None:
    for name, contenders in results.items():
        ours = contenders["abreast"]
        print(f"{name}: {ours[0]['setup']}, {len(ours)} rounds of {ours[0]['steps']} steps")
    print("\n| Workload | Contender | Tokens/s (range) | Peak GiB | First step, s | Whole, s | Final loss |")
    print("|---" * 7 + "|")
    for name, contenders in results.items():
        for contender, runs in contenders.items():
            speeds, loss = [run["speed"] for run in runs], runs[0]["loss"]
            print(
                f"| {name} | {contender} | {median(speeds):.0f} ({min(speeds):.0f} to {max(speeds):.0f}) | "
                f"{middle(runs, 'memory'):.2f} | {middle(runs, 'first_step'):.0f} | "
                f"{middle(runs, 'whole'):.0f} | {'' if loss is None else f'{loss:.3f}'} |"
            )


def print_ratios(heading: str, ratios: Ratios) -> None:
    shown = [figure for figure in COLUMNS if any(figure in each for each in ratios.values())]
    complete = [figure for figure in shown if all(figure in each for each in ratios.values())]
    means = {figure: mean(ratios, figure) for figure in complete if figure != "target"}
    print(f"\n| {heading} |", " | ".join(map(COLUMNS.get, shown)), "|\n" + "|---" * (1 + len(shown)) + "|")
    for name, figures in {**ratios, "Geometric mean": means}.items():
        print(f"| {name} |", " | ".join(f"{figures[at]:.2f}" if at in figures else "" for at in shown), "|")


def missed_targets(unshared: Ratios, shared: Ratios) -> list[str]:
    targets = {}
    for name, each in unshared.items():
        targets[f"{name}: 1.3 times the best peer"] = each["best"] >= 1.3
        targets[f"{name}: 0.8 of its memory"] = each["memory"] <= 0.8
        targets[f"{name}: a first step no later than its"] = each["first_step"] <= 1
        targets[f"{name}: 1.8 times one rank"] = each.get("scaling", 1.8) >= 1.8
    for name, each in shared.items():
        targets[f"{name}: {each['target']} times the best peer"] = each["best"] >= each["target"]
    if unshared:
        targets["1.6 times the best peer where little is shared"] = mean(unshared, "best") >= 1.6
    if with_default := {name: each for name, each in unshared.items() if "default" in each}:
        targets["2.5 times the default Trainer"] = mean(with_default, "default") >= 2.5
    if unshared and shared:
        targets["2 times the best peer over all workloads"] = mean(unshared | shared, "best") >= 2
    return [target for target, is_met in targets.items() if not is_met]


def report(results: dict[str, Contenders], chart: Path) -> bool:
    """Whether every target is met."""
    print_runs(results)
    ratios = {name: ratios_of(name, contenders) for name, contenders in results.items()}
    shared = {name: each for name, each in ratios.items() if "target" in each}
    unshared = {name: each for name, each in ratios.items() if name not in shared}
    for heading, group in {"Little is shared": unshared, "Prefixes are shared": shared}.items():
        if group:
            print_ratios(heading, group)
    print(
        f"\nAll {len(ratios)} workloads: {mean(ratios, 'best'):.2f} times the best peer, as a geometric mean."
    )
    chart.parent.mkdir(parents=True, exist_ok=True)
    chart.write_text(drawn(ratios))
    missed = missed_targets(unshared, shared)
    print(*(f"Missed: {target}" for target in missed), sep="\n")
    return not missed


def drawn(ratios: Ratios) -> str:
    """Bars of speed, with the best peer's as 1."""
    bars = {
        name: [each["best"], 1, *([each["best"] / each["default"]] if "default" in each else [])]
        for name, each in ratios.items()
    }
    scale, most = 440 / max(map(max, bars.values())), max(map(len, bars.values()))
    row_height = 11 + 17 * most
    parts = [
        f'<text x="{120 + 130 * place}" y="20" fill="{colour}" font-weight="bold">{label}</text>'
        for place, (label, colour) in enumerate(list(COLOURS.items())[:most])
    ]
    for row, (name, speeds) in enumerate(bars.items()):
        top = 36 + row_height * row
        parts.append(f'<text x="110" y="{top + 4 + 8 * len(speeds)}" text-anchor="end">{name}</text>')
        for place, (speed, colour) in enumerate(zip(speeds, COLOURS.values(), strict=False)):
            y, width = top + 17 * place, round(speed * scale)
            parts.append(f'<rect x="120" y="{y}" width="{width}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{125 + width}" y="{y + 12}">{speed:.2f}</text>')
    size = f'width="620" height="{36 + row_height * len(ratios)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    given = parser.parse_args()
    if not (results := grouped(StoredRuns(given.results).runs)):
        sys.exit(f"{given.results} has no finished round.")
    for name, contenders in results.items():
        if len({(run["setup"], run["steps"]) for runs in contenders.values() for run in runs}) > 1:
            sys.exit(f"{given.results} has runs of {name} from several setups. Keep those of one.")
    return 0 if report(results, given.chart) else 1


if __name__ == "__main__":
    sys.exit(main())
