"""Scripts run under both Trainers give the same weights, logs, events and files, on one rank and on three."""

import functools
import json

import pytest
import safetensors.torch
import transformers
from support import trainer_scripts as scripts
from support.running import on_ranks

import abreast

pytestmark = pytest.mark.slow

TOLERANCE = 2e-5
SPLIT = {
    **dict.fromkeys(
        ["classification", "own_optimizer", "own_sampler", "hub_stream", "thawing", "masking", "best_model"],
        "as the task classification",
    ),
    **dict.fromkeys(["causal", "stream", "forking", "restless"], "as the task causal-lm"),
    "seq2seq": "as the task seq2seq",
    **dict.fromkeys(["tags", "images", "speech", "loss_function"], "with your collator"),
}
UNSPLIT = {
    "class_weights": "class weights",
    "in_batch_negatives": "depends on the others",
    **dict.fromkeys(["own_loader", "sharded_loader"], "your get_train_dataloader"),
}
RANDOM = ["augmented", "masked", "dropout"]
RUNS = {
    "one rank": [*SPLIT, *UNSPLIT, *RANDOM, "batch_norm"],
    "three ranks": [
        *(SPLIT.keys() - {"seq2seq", "speech"}),
        *("seq2seq:fsdp", "speech:zero1", "class_weights", "own_loader", "sharded_loader", "gathering"),
    ],
    "launched": ["seq2seq", "speech", "stream", "images:fsdp", "in_batch_negatives", *RANDOM, "batch_norm"],
}
COMPARED = [
    (how, run) for how, runs in RUNS.items() for run in sorted(runs) if run not in [*RANDOM, "batch_norm"]
]
ONLY_THEIRS = {"optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"}
ONLY_OURS = ("checkpoints/", "logs/", "summary.json", "metrics.jsonl", "report.html")


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def note(self, event, args, state, control, **_):
        self.seen.append((event, state.global_step))


for _event in vars(transformers.TrainerCallback):
    if _event.startswith("on_"):
        setattr(Events, _event, functools.partialmethod(Events.note, _event))


def without_times(figures):
    return {name: value for name, value in figures.items() if not name.endswith(("_second", "runtime"))}


def outcome_of(library, run, folder, ranks, **arguments):
    """A loss that cannot be split gets batches of 2 on any number of ranks."""
    name, _, strategy = run.partition(":")
    per_device = 2 if name in [*UNSPLIT, "gathering"] else scripts.GLOBAL_BATCH // ranks
    arguments |= {
        "per_device_train_batch_size": per_device,
        "gradient_accumulation_steps": scripts.GLOBAL_BATCH // ranks // per_device,
        **({"strategy": strategy} if strategy else {}),
        **({} if name == "best_model" else {"save_strategy": "steps", "save_steps": 4}),
    }
    trainer = scripts.trainer_for(library, getattr(scripts, name), folder, eval_strategy="epoch", **arguments)
    if per_device < scripts.GLOBAL_BATCH // ranks:  # or transformers would add up the accumulated means
        trainer.model_accepts_loss_kwargs = False
    trainer.add_callback(events := Events())
    output = trainer.train()
    metrics = trainer.evaluate()
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return None
    is_whole = library is transformers or "devices" in arguments
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    weights = trainer.model.state_dict() if is_whole or not strategy else saved
    files = {file.relative_to(folder).as_posix() for file in folder.rglob("[!.]*") if file.is_file()}
    return {
        "weights": saved | weights,
        "logs": [without_times(line) for line in trainer.state.log_history if "train_loss" not in line],
        "output": (output.global_step, output.training_loss, trainer.state.best_global_step or 0),
        "keys": [sorted(line) for line in trainer.state.log_history],
        "metrics": without_times(metrics),
        "events": events.seen,
        "files": {name for name in files if name.rpartition("/")[2] not in ONLY_THEIRS},
        "configs": [json.loads(file.read_bytes()) for file in sorted(folder.glob("**/*config.json"))],
        "masking": [each for each in trainer.callback_handler.callbacks if isinstance(each, scripts.Masking)],
        "summary": library is abreast and json.loads((folder / "summary.json").read_text()),
    }


def launched(root):
    return {run: outcome_of(abreast, run, root / run, 3) for run in RUNS["launched"]}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    @functools.cache
    def under_a_launcher():
        root = tmp_path_factory.mktemp("launched")
        return on_ranks(3, root / "logs", launched, root, use_cpu=True)[0]

    @functools.cache
    def outcome(how, run):
        if how == "launched":
            return under_a_launcher()[run]
        ranks = 1 if how == "one rank" else 3
        return outcome_of(abreast, run, tmp_path_factory.mktemp("ours"), ranks, devices=ranks)

    return outcome


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    @functools.cache
    def outcome(name):
        return outcome_of(transformers, name, tmp_path_factory.mktemp("theirs"), 1, dataloader_num_workers=0)

    return outcome


def distance(first, second):
    shared = first.keys() & second.keys()
    assert len(shared) > len(second) / 4
    return max((first[name] - second[name]).abs().max().item() for name in shared)


@pytest.mark.parametrize(("how", "run"), COMPARED)
def test_the_result_is_that_of_transformers_trainer_in_one_process(ours, theirs, how, run):
    name, outcome = run.split(":")[0], ours(how, run)
    expected, untrained = theirs(name), getattr(scripts, name)()["model"].state_dict()

    assert (SPLIT | UNSPLIT).get(name, "exchanges data") in outcome["summary"]["batching"]
    assert (outcome["summary"]["fast_paths"]["unpadded"] is True) == ("task" in SPLIT.get(name, ""))
    if name == "forking":
        assert outcome["summary"]["computed_tokens"] < 0.85 * outcome["summary"]["train_tokens"]
    assert distance(outcome["weights"], expected["weights"]) < TOLERANCE
    assert distance(untrained, expected["weights"]) > 10 * TOLERANCE
    assert outcome["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
    assert outcome["output"] == pytest.approx(expected["output"], rel=1e-4)
    assert outcome["keys"] == expected["keys"]
    # With accumulation, transformers counts an epoch in its passes, of which three ranks make a third.
    accumulates = name not in SPLIT and how != "one rank"
    for line, their_line in zip(outcome["logs"], expected["logs"], strict=True):
        assert line == pytest.approx(
            their_line | {"epoch": line["epoch"]} if accumulates else their_line, rel=1e-3
        )
    events = [each for each in expected["events"] if not (accumulates and each[0] == "on_substep_end")]
    assert outcome["events"] == events
    assert {name for name in outcome["files"] if not name.startswith(ONLY_OURS)} == expected["files"]
    assert outcome["configs"] == expected["configs"]
    for callback, their_callback in zip(outcome["masking"], expected["masking"], strict=True):
        assert callback.norms == pytest.approx(their_callback.norms, rel=1e-3)
        assert distance(callback.average.state_dict(), their_callback.average.state_dict()) < TOLERANCE


@pytest.mark.parametrize("name", RANDOM)
def test_random_transforms_and_masks_follow_the_example_and_not_the_ranks(ours, name):
    assert "your own batches" not in ours("launched", name)["summary"]["batching"]
    assert distance(ours("one rank", name)["weights"], ours("launched", name)["weights"]) < TOLERANCE


def test_batch_norm_keeps_the_users_batches(ours, theirs):
    assert all(
        "BatchNorm" in ours(how, "batch_norm")["summary"]["batching"] for how in ("one rank", "launched")
    )
    assert distance(ours("one rank", "batch_norm")["weights"], theirs("batch_norm")["weights"]) < TOLERANCE
