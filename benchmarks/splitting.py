"""How evenly, and how fast, a step is split among many ranks: a simulation on Dolly's real lengths."""

import random
import statistics
import sys
import time

from workloads import DATA, WORKLOADS

from abreast.cluster.devices import DeviceKind
from abreast.fast_paths.choose import expected_fast_paths
from abreast.fast_paths.unpadded import Unpadded
from abreast.models.loading import build_meta_model
from abreast.options import resolve
from abreast.parallel.splitting import Splitter, padded_tokens
from abreast.planner.hardware import find_hardware
from abreast.planner.workload import setup_for
from abreast.run.prepare import prepare_job
from abreast.tasks.examples import Examples

GPU = DeviceKind("A100", is_gpu=True, has_bf16=True)
STEPS = 20


def simulate(population, ranks, per_rank, fixed_cost):
    """The worst step's slowest rank over the lower bound, and the median time to split."""
    overs, seconds = [], []
    for seed in range(STEPS):
        sizes = random.Random(seed).choices(population, k=ranks * per_rank)
        started = time.perf_counter()
        shares = Splitter(ranks, GPU.ample_micro_batch_tokens, fixed_cost).split(sizes)
        seconds.append(time.perf_counter() - started)
        slowest = max(
            sum(padded_tokens(part, sizes) + sum(sizes[i].extra_cost for i in part) for part in share)
            for share in shares
        )
        costs = [size.tokens + size.extra_cost for size in sizes]
        overs.append(slowest / max(sum(costs) / ranks, *costs) - 1)
    return max(overs), statistics.median(seconds)


def main() -> int:
    workload = WORKLOADS["causal-lm"]
    settings = resolve(workload.options(str(DATA / workload.file)))
    job = prepare_job(settings, find_hardware(settings))
    model = build_meta_model(job.model_spec, "bf16")
    paths = expected_fast_paths(setup_for(model, job.task, GPU, "bf16", job.plan.layout))
    fixed_cost = GPU.micro_batch_cost(model.num_parameters())
    is_met = True
    print("| Rows | Ranks | Examples a rank | Slowest over the bound | Split, ms |\n" + "|---" * 5 + "|")
    for task in map(job.task.using, (paths, paths.without("unpadded", "to compare"))):
        population = [task.size(example) for example in Examples(job.stores["train"], 0)]
        for ranks, per_rank in ((8, 8), (8, 32), (64, 8), (512, 8)):
            over, seconds = simulate(population, ranks, per_rank, fixed_cost)
            rows = "unpadded" if Unpadded in task.fast_paths else "padded"
            print(f"| {rows} | {ranks} | {per_rank} | {over:.1%} | {1000 * seconds:.1f} |")
            is_met &= Unpadded not in task.fast_paths or (over <= 0.05 and seconds < 0.05)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
