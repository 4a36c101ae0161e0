"""Without a launcher the script's own process is rank 0, with its own model, callbacks and signals."""

import gc
import json
import os
import random
import signal
import threading

import accelerate
import optuna
import psutil
import pytest
import torch
import transformers
from support import reference
from support import trainer_scripts as scripts

import abreast
from abreast.checkpoints import manager

pytestmark = pytest.mark.slow


class At(transformers.TrainerCallback):
    """Calls `action` after a step, on one rank."""

    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_step_end(self, args, state, control, **_):
        if (state.global_step, args.process_index) == (self.step, self.rank):
            self.action()


def trainer_in(folder, *callbacks, script=scripts.classification, devices=3, **arguments):
    arguments = {"per_device_train_batch_size": 6 // devices, "devices": devices} | arguments
    return scripts.trainer_for(
        abreast, lambda: script() | {"callbacks": list(callbacks)}, folder, **arguments
    )


def saved(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def fail():
    raise KeyError("the power is out")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    trainer_in(folder, devices=1, save_strategy="steps", save_steps=1).train()
    return folder


@pytest.mark.parametrize(
    ("strategy", "action", "rank", "error"),
    [
        ("ddp", interrupt, 0, KeyboardInterrupt),
        ("fsdp", interrupt, 0, KeyboardInterrupt),
        ("fsdp", fail, 0, KeyError),
        ("fsdp", fail, 2, KeyError),
        ("ddp", fail, 1, KeyError),
        ("ddp", die, 1, abreast.JobError),
    ],
)
def test_the_script_keeps_the_trained_model_and_can_go_on(tmp_path, unbroken, strategy, action, rank, error):
    trainer = trainer_in(tmp_path / "out", At(3, action, rank), strategy=strategy)
    weights = list(trainer.model.parameters())
    with pytest.raises(error):
        trainer.train()
    assert all(now is before for now, before in zip(trainer.model.parameters(), weights, strict=True))
    trainer.save_model(tmp_path / "saved")
    assert reference.distance(saved(tmp_path / "saved"), saved(unbroken / "checkpoint-3")) < 2e-5
    trainer.remove_callback(At)
    if action is interrupt:
        trainer.train(resume_from_checkpoint=True)
        assert reference.distance(trainer.model, saved(unbroken / "checkpoint-10")) < 2e-5
    assert len(trainer.predict(trainer.eval_dataset).predictions) == scripts.ROWS


def test_a_model_whose_shards_died_with_a_worker_is_not_saved_as_trained(tmp_path):
    trainer = trainer_in(tmp_path, At(3, die, 1), strategy="fsdp")
    with pytest.raises(abreast.JobError, match="rank 1"):
        trainer.train()
    assert reference.distance(trainer.model, scripts.classification()["model"]) == 0
    with pytest.raises(abreast.UsageError, match="back at the weights that it began with"):
        trainer.save_model()


def test_the_workers_serve_every_call_and_end_with_the_trainer(tmp_path):
    class Noting(abreast.Trainer):
        def prediction_step(self, *arguments, **options):
            (tmp_path / f"{os.getpid()}.pid").touch()
            return super().prediction_step(*arguments, **options)

    args = abreast.TrainingArguments(str(tmp_path / "out"), **scripts.ARGUMENTS, devices=3)
    trainer = Noting(args=args, **scripts.classification())
    before = trainer.evaluate()
    trainer.train()
    assert trainer.evaluate()["eval_loss"] != before["eval_loss"]
    with torch.no_grad():  # what the script changes between two calls reaches the workers
        trainer.model.classifier.weight.zero_()
    assert (trainer.predict(trainer.eval_dataset).predictions.std(0) < 1e-6).all()
    workers = {int(file.stem) for file in tmp_path.glob("*.pid")} - {os.getpid()}
    assert len(workers) == 2
    assert (args.world_size, trainer.accelerator.num_processes) == (1, 1)
    del trainer
    gc.collect()
    assert not [pid for pid in workers if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def with_head():
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + (head(outputs.logits) - 1).square().mean()
        return (loss, outputs) if return_outputs else loss

    script, head = scripts.classification(), torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD([*script["model"].parameters(), *head.parameters()], 0.05, momentum=0.9)
    return script | {"optimizers": (optimizer, None), "methods": {"compute_loss": compute_loss}}


@pytest.mark.parametrize("script", [with_head, scripts.stream, scripts.own_sampler, scripts.own_loader])
def test_a_run_that_is_stopped_at_an_epochs_end_resumes_on_other_devices_as_if_unbroken(tmp_path, script):
    def run(folder, devices, *callbacks, resume=None):
        batch = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3 // devices}
        trainer = trainer_in(
            folder, *callbacks, script=script, devices=devices, eval_strategy="epoch", **batch
        )
        trainer.train(resume)
        weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
        return weights, [(line["step"], line.get("eval_loss", 0)) for line in trainer.state.log_history]

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "broken", 1, At(5, interrupt))
    resumed, whole = run(tmp_path / "broken", 3, resume=True), run(tmp_path / "whole", 1)
    torch.testing.assert_close(resumed, whole, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("action", "error"), [(interrupt, KeyboardInterrupt), (fail, KeyError)])
def test_a_notebook_resumes_with_the_scheduler_that_it_has_built_and_used(tmp_path, action, error):
    options = {"script": scripts.own_optimizer, "devices": 1, "save_strategy": "steps", "save_steps": 4}
    whole, broken = trainer_in(tmp_path / "whole", **options), trainer_in(tmp_path, At(7, action), **options)
    whole.train()
    with pytest.raises(error):
        broken.train()
    broken.remove_callback(At)
    broken.train(resume_from_checkpoint=True)
    assert reference.distance(broken.model, whole.model) == 0


def test_the_best_model_has_its_weights_from_before_a_later_thaw(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_strategy": "steps"}
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 4}
    trainer = scripts.trainer_for(abreast, scripts.thawing, tmp_path, devices=2, **best, **every)
    trainer.compute_metrics, trainer.args.metric_for_best_model = lambda _: {"same": 0}, "same"
    trainer.train()
    assert reference.distance(trainer.model, saved(tmp_path / "checkpoint-1")) == 0


def test_a_callback_that_draws_layers_to_train_draws_the_same_on_every_rank(tmp_path):
    class Drawing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model=None, **_):
            for layer in model.bert.encoder.layer:
                layer.requires_grad_(random.random() < 0.5)

    alone, three = (trainer_in(tmp_path / str(devices), Drawing(), devices=devices) for devices in (1, 3))
    alone.train()
    three.train()
    assert reference.distance(alone.model, three.model) < 2e-5


def test_a_run_that_is_extended_evaluates_each_epoch_once_and_spares_the_scripts_accelerator(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    for epochs in (1, 2):
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": epochs}
        options |= {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
        trainer = trainer_in(tmp_path, devices=2, **options)
        trainer.evaluate()
        trainer.train(resume_from_checkpoint=True)
    assert [line["step"] for line in trainer.state.log_history if "eval_loss" in line] == [5, 10]
    assert (accelerator.is_main_process, accelerator.num_processes) == (True, 1)


def test_neftune_adds_noise_in_training_and_leaves_no_hook(tmp_path, unbroken):
    trainer = trainer_in(tmp_path, devices=2, neftune_noise_alpha=5)
    trainer.train()
    assert 1e-4 < reference.distance(trainer.model, saved(unbroken / "checkpoint-10")) < 0.1
    assert not trainer.model.get_input_embeddings()._forward_hooks


def test_the_plan_is_traced_and_saves_are_timed_and_in_the_background(tmp_path, monkeypatch):
    threads, write = [], manager.write_tensors
    monkeypatch.setattr(
        manager, "write_tensors", lambda *given: threads.append(threading.current_thread()) or write(*given)
    )
    trainer_in(tmp_path, devices=1, save_strategy="steps", save_steps=4, save_minutes=1e-9).train()
    assert [each is threading.main_thread() for each in threads] == [False] * 9 + [True]
    assert {folder.name for folder in tmp_path.glob("checkpoint-*")} == {
        f"checkpoint-{n}" for n in (4, 8, 9, 10)
    }
    assert json.loads((tmp_path / "summary.json").read_text())["predicted_memory_bytes"] > 0


def test_a_search_trains_each_trial_in_its_own_folder_on_every_device(tmp_path):
    script = scripts.classification()
    arguments = scripts.ARGUMENTS | {"devices": 2, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    trainer = abreast.Trainer(
        args=abreast.TrainingArguments(str(tmp_path), **arguments),
        **script | {"model": None, "compute_metrics": None},
        model_init=lambda: scripts.classification()["model"],
    )

    class PruneSecond(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1

    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)},
        n_trials=3,
        backend="optuna",
        pruner=PruneSecond(),
    )
    summaries = {file.parent.name: json.loads(file.read_text()) for file in tmp_path.glob("*/summary.json")}
    assert {name: each["devices"] for name, each in summaries.items()} == {"run-0": 2, "run-2": 2}
    assert best.run_id in ("0", "2")


def test_what_the_loss_logs_and_collects_comes_from_training_alone(tmp_path):
    def compute_loss(self, model, inputs, return_outputs=False):
        loss = model(**inputs).loss
        self.losses.append(loss.detach())
        self.log({"mine": 1})
        return loss

    script = scripts.classification() | {"methods": {"compute_loss": compute_loss}}
    trainer = trainer_in(tmp_path, script=lambda: script, devices=1, max_steps=2)
    trainer.losses = []
    trainer.train()
    assert len(trainer.losses) == sum("mine" in line for line in trainer.state.log_history) >= 2
    assert all(type(loss) is torch.Tensor for loss in trainer.losses)
