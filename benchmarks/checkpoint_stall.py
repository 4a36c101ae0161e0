"""How long a checkpoint of distilgpt2 holds up training on two devices, in abreast and in the Trainer.

The pause is the time that the loop waits. The whole cost also counts how much slower the next steps are,
which matters where the background writer takes its CPU time from the training.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.running import attempt_for, job_for, on_ranks

from abreast.training.hook import Hook
from abreast.training.worker import TrainingRun

MODEL, SAVE_STEPS, SAVES, ROUNDS = "distilbert/distilgpt2", 3, 2, 2
STEPS = SAVE_STEPS * (SAVES + 1)
ROWS = [
    {"input_ids": list(range(start, start + 64)), "labels": list(range(start, start + 64))}
    for start in range(64)
]


def with_abreast(attempt) -> tuple[list[float], list[float]]:
    ends, pauses = [], []

    class StepEnded(Hook):
        def after_step(self, state, result):
            ends.append(time.perf_counter())

    class HooksEnded(Hook):
        def after_step(self, state, result):
            pauses.append(time.perf_counter() - ends[-1])

    loop = TrainingRun(attempt, lambda event: None)
    loop.hooks = [StepEnded(), *loop.hooks, HooksEnded()]
    loop.run()
    return ends, pauses[SAVE_STEPS - 1 :: SAVE_STEPS][:SAVES]


def with_trainer(folder) -> tuple[list[float], list[float]]:
    ends, pauses = [], []

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.perf_counter())

        def on_save(self, *args, **kwargs):
            pauses.append(time.perf_counter() - ends[-1])

    on_cpu = not torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=STEPS,
        save_steps=SAVE_STEPS,
        use_cpu=on_cpu,
        ddp_backend="gloo" if on_cpu else "nccl",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=[Timed()]).train()
    return ends, pauses[:SAVES]


def main() -> int:
    pauses, costs = {"abreast": [], "Trainer": []}, {"abreast": [], "Trainer": []}
    for _, contender in itertools.product(range(ROUNDS), pauses):
        with tempfile.TemporaryDirectory() as scratch:
            options = {"train_file": ROWS, "batch_size": 4, "max_steps": STEPS, "save_steps": SAVE_STEPS}
            work = (
                (with_abreast, attempt_for(job_for(2, model=MODEL, output_dir=scratch, **options)))
                if contender == "abreast"
                else (with_trainer, scratch)
            )
            ends, paused = on_ranks(2, scratch, *work)[0]
        undisturbed = ends[SAVE_STEPS - 1] - ends[SAVE_STEPS - 2]
        pauses[contender] += paused
        costs[contender].append((ends[-1] - ends[SAVE_STEPS - 1]) / SAVES - SAVE_STEPS * undisturbed)
    for contender in pauses:
        spread = ", ".join(f"{pause:.2f}" for pause in pauses[contender])
        print(
            f"{contender}: pause {statistics.median(pauses[contender]):.2f} s ({spread}), "
            f"whole cost {statistics.median(costs[contender]):.2f} s"
        )
    ratio = statistics.median(pauses["abreast"]) / statistics.median(pauses["Trainer"])
    print(f"the pause is {ratio:.2f} of the Trainer's")
    return int(ratio > 1 / 3)


if __name__ == "__main__":
    sys.exit(main())
