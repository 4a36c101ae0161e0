"""abreast's Trainer gives the weights, logs and metrics of transformers' own, on any number of ranks."""

import functools
import json
import os

import pytest
import transformers
from support import trainer_scripts as scripts
from support.running import on_ranks

import abreast

pytestmark = pytest.mark.slow

TOLERANCE = 2e-5
SPLIT = {
    "classification": "as the task classification",
    "causal": "as the task causal-lm",
    "seq2seq": "as the task seq2seq",
    **dict.fromkeys(["tags", "images", "speech", "loss_function"], "with your collator"),
    "own_optimizer": "as the task classification",
}
UNSPLIT = {"class_weights": "class weights", "in_batch_negatives": "depends on the others"}
RANDOM = ["augmented", "masked", "dropout"]
RUNS = {
    1: [*SPLIT, *UNSPLIT, *RANDOM, "batch_norm"],
    3: [*SPLIT, *UNSPLIT, *RANDOM, "batch_norm", "seq2seq:fsdp", "images:fsdp", "speech:zero1"],
}


def outcome_of(library, name, folder, **arguments):
    trainer = scripts.trainer_for(library, getattr(scripts, name), folder, **arguments)
    if name in UNSPLIT:  # or transformers would add up the accumulated means, and not divide them
        trainer.model_accepts_loss_kwargs = False
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    metrics = {name: value for name, value in trainer.evaluate().items() if "second" not in name}
    del metrics["eval_runtime"]
    is_ours = library is abreast
    weights = trainer.engine.state_dict() if is_ours else trainer.model.state_dict()
    is_first = is_ours and trainer.is_world_process_zero()
    summary = json.loads((folder / "summary.json").read_text()) if is_first else None
    return {"weights": weights, "losses": losses, "metrics": metrics, "summary": summary}


def batch_arguments(name, ranks):
    """A loss that cannot be split gets batches of 2 on any number of ranks."""
    per_device = 2 if name in UNSPLIT else scripts.GLOBAL_BATCH // ranks
    accumulation = scripts.GLOBAL_BATCH // ranks // per_device
    return {"per_device_train_batch_size": per_device, "gradient_accumulation_steps": accumulation}


def run_all(root):
    ranks, outcomes = int(os.environ["WORLD_SIZE"]), {}
    for run in RUNS[ranks]:
        name, _, strategy = run.partition(":")
        arguments = batch_arguments(name, ranks) | {"strategy": strategy or "auto"}
        outcomes[run] = outcome_of(abreast, name, root / run, **arguments)
    return outcomes


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folders = {ranks: tmp_path_factory.mktemp("trainer") for ranks in RUNS}
    return {
        ranks: on_ranks(ranks, root / "logs", run_all, root, use_cpu=True)[0]
        for ranks, root in folders.items()
    }


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    @functools.cache
    def outcome(name):
        arguments = batch_arguments(name, 1) | {"dataloader_num_workers": 0}
        return outcome_of(transformers, name, tmp_path_factory.mktemp("original"), **arguments)

    return outcome


def distance(first, second):
    return max(
        (first["weights"][name] - weight).abs().max().item() for name, weight in second["weights"].items()
    )


@pytest.mark.parametrize(
    ("ranks", "run"),
    [(ranks, run) for ranks in RUNS for run in RUNS[ranks] if run.split(":")[0] in SPLIT | UNSPLIT],
)
def test_the_result_is_that_of_transformers_trainer_in_one_process(ours, theirs, ranks, run):
    name, outcome = run.split(":")[0], ours[ranks][run]
    expected, untrained = theirs(name), {"weights": getattr(scripts, name)()["model"].state_dict()}

    assert (SPLIT | UNSPLIT)[name] in outcome["summary"]["batching"]
    assert outcome["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert distance(outcome, expected) < TOLERANCE < distance(untrained, expected) / 10
    assert outcome["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
    assert (outcome["summary"]["fast_paths"]["unpadded"] is True) == ("task" in SPLIT.get(name, ""))


@pytest.mark.parametrize("name", RANDOM)
def test_random_transforms_and_masks_follow_the_example_and_not_the_ranks(ours, name):
    assert "your own batches" not in ours[3][name]["summary"]["batching"]
    assert distance(ours[1][name], ours[3][name]) < TOLERANCE


def test_batch_norm_keeps_the_users_batches(ours, theirs):
    assert all("BatchNorm" in ours[ranks]["batch_norm"]["summary"]["batching"] for ranks in RUNS)
    assert distance(ours[1]["batch_norm"], theirs("batch_norm")) < TOLERANCE
