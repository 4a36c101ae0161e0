"""A signal saves the run, and the same script ends as an unbroken one, through every front end."""

import os
import signal
import subprocess
import sys

import pytest
import transformers
from support import reference, tiny

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, time
import torch, transformers, abreast
from abreast.cluster.signals import stop_signal
from support import tiny
from torch.optim.optimizer import register_optimizer_step_post_hook

front_end, folder, devices, rows = sys.argv[1], sys.argv[2], int(sys.argv[3]), tiny.id_rows("causal-lm", 12)
os.environ.update(SCRIPT=str(os.getpid()), SIGNAL=sys.argv[4])  # a task's globals are part of its run
options = {"output_dir": folder, "max_steps": 6, "learning_rate": 1e-3, "adam_epsilon": 1e-6}
options |= {"devices": devices, "use_cpu": True}
collate = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
steps = []

def after_step():
    "The last rank signals the script after its second step, and waits until a rank knows of it."
    steps.append(None)
    script, number, rank, ranks = (int(os.environ[n]) for n in ("SCRIPT", "SIGNAL", "RANK", "WORLD_SIZE"))
    if number and len(steps) == 2 and rank == ranks - 1:
        os.kill(script, number)
        deadline = time.monotonic() + 1
        while stop_signal() is None and time.monotonic() < deadline:
            time.sleep(0.01)

def loss(model, batch):
    count = int((batch["labels"][:, 1:] != -100).sum())
    return model(**batch).loss * count, count

def load():
    return transformers.AutoModelForCausalLM.from_pretrained("model")

def own_loop():
    adam = lambda weights: torch.optim.AdamW(weights, 1e-3, eps=1e-6)
    engine = abreast.Engine(load(), optimizer=adam, loss=loss, collate=collate, batch_size=6)
    engine.load_checkpoint(f"{folder}/checkpoints")
    engine.save_on_signal(f"{folder}/checkpoints")
    for epoch in range(engine.epoch, 3):
        for step in engine.steps(rows, epoch):
            engine.train_step(step)
            after_step()
    engine.save(folder)

class Task(abreast.Task):
    auto_class = "AutoModelForCausalLM"
    encode = lambda self, row: row
    collate = lambda self, examples: collate([{k: v.tolist() for k, v in each.items()} for each in examples])
    loss = lambda self, model, batch: loss(model, batch)

    def prepare_model(self, setup):
        if "RANK" in os.environ:
            register_optimizer_step_post_hook(lambda *_: after_step())

class AfterStep(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        after_step()

try:
    if front_end == "train":
        abreast.train(model="model", task=Task, train_file=rows, batch_size=6, precision="fp32", **options)
    elif front_end == "Trainer":
        args = abreast.TrainingArguments(per_device_train_batch_size=6 // devices, **options)
        trainer = abreast.Trainer(load(), args, collate, rows, callbacks=[AfterStep()])
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model()
    else:
        abreast.launch(own_loop, devices=devices, use_cpu=True)
except KeyboardInterrupt:
    sys.exit(130)
except abreast.AbreastError as error:
    print(error)
    sys.exit(error.exit_status)
"""


@pytest.mark.parametrize("front_end", ["train", "Trainer", "Engine"])
def test_a_run_stopped_by_each_signal_in_turn_ends_as_an_unbroken_one(tmp_path, monkeypatch, front_end):
    tiny.save_model(tmp_path / "model", "llama", "causal-lm")
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))

    def run(folder, devices, number=0):
        words = [sys.executable, "script.py", front_end, folder, str(devices), str(int(number))]
        ended = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert ended.returncode == (number and 128 + number), ended.stdout + ended.stderr
        assert "Traceback" not in ended.stderr

    for devices, number, step in ((2, signal.SIGTERM, 2), (3, signal.SIGINT, 4)):
        run("out", devices, number)
        assert (tmp_path / f"out/checkpoints/step-{step}").is_dir()
    run("out", 1)
    run("unbroken", 1)
    models = (transformers.AutoModel.from_pretrained(tmp_path / name) for name in ("out", "unbroken"))
    assert reference.distance(*models) < 2e-5
