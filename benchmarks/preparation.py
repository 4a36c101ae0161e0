"""Time and private memory to prepare 100,000 and 1,000,000 rows, and to find them in the cache again."""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil


def prepare(file: str) -> None:
    from abreast.options import resolve
    from abreast.planner.hardware import find_hardware
    from abreast.run.prepare import prepare_job

    peak, process = 0, psutil.Process()

    def watch() -> None:
        nonlocal peak
        while True:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    settings = resolve({"model": "distilbert/distilbert-base-uncased", "train_file": file})
    job = prepare_job(settings, find_hardware(settings))
    print(json.dumps([len(job.stores["train"]), time.perf_counter() - started, peak / 2**20]))


def measure(title: str, file: Path) -> list[float]:
    environment = os.environ | {"ABREAST_CACHE": str(file.parent / "cache")}
    output = subprocess.check_output([sys.executable, __file__, file], env=environment)
    rows, seconds, memory = result = json.loads(output)
    print(f"{title}: {rows:,} rows in {seconds:.1f} s, {memory:.0f} MiB private")
    return result


def main() -> int:
    draw = random.Random(0)
    words = ["card", "transfer", "pending", "why", "is", "my", "not", "working", "account", "refund", "today"]
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small.csv"), Path(scratch, "large.csv")
        for file, count in ((small, 100_000), (large, 1_000_000)):
            with file.open("w", newline="") as stream:
                rows = ((" ".join(draw.choices(words, k=12)), draw.choice(words)) for _ in range(count))
                csv.writer(stream).writerow(("text", "label"))
                csv.writer(stream).writerows(rows)
        first, second, again = (
            measure("small", small),
            measure("large", large),
            measure("large, again", large),
        )
        with small.open("a") as stream:
            stream.write("one more row,card\n")
        edited = measure("small, edited", small)
    print(f"{second[1] / first[1]:.1f}x the time, {second[2] / first[2]:.2f}x the memory")
    scales = second[1] <= 12 * first[1] and second[2] < 1.5 * first[2]
    return 0 if scales and again[1] < second[1] / 5 and edited[0] == first[0] + 1 else 1


if __name__ == "__main__":
    sys.exit(prepare(sys.argv[1]) if sys.argv[1:] else main())
