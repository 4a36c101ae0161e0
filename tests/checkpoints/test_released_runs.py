"""The unfinished runs that each release left in `tests/fixtures` go on, and end as an unbroken run does.

The releases themselves wrote them, from the programs in `support.released`. They must never be made again.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import reference, released, tiny
from support.running import on_ranks, read_lines

import abreast

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=2e-5, rtol=0, check_device=False)


@pytest.mark.parametrize(
    ("run", "devices"), [("format-1/run", 1), ("format-1/run-zero1", 1), ("format-2/run", 3)]
)
def test_a_run_of_train_goes_on(tmp_path, run, devices):
    """Each stopped at step 4 of 10, on two ranks: the first under fsdp, the others under zero1."""
    root = shutil.copytree(FIXTURES, tmp_path / "copy")
    out, data = root / run, root / "format-1/train.jsonl"
    paths = {"model": out.parent / "model", "train_file": data, "output_dir": out}
    summary = abreast.train(**reference.OPTIONS, **paths, devices=devices, use_cpu=True)

    expected, trained = map(tiny.AUTO_CLASSES["causal-lm"].from_pretrained, (paths["model"], out))
    losses = [loss for loss, _ in reference.train(expected, read_lines(data))]
    logged = read_lines(out / "metrics.jsonl")
    assert summary["resumed_from_step"] == 4
    assert logged[:4] == read_lines(FIXTURES / run / "metrics.jsonl")
    assert [line["loss"] for line in logged] == pytest.approx(losses, abs=1e-5)
    assert reference.distance(trained, expected) < 2e-5


def trainer_outcome(folder, ranks, resume):
    trainer = released.trainer_script(folder, ranks, resume)
    return {
        "log": trainer.state.log_history,
        "best": (trainer.state.best_global_step, trainer.state.best_metric),
        "counted steps": trainer.pop_callback(released.Counter).steps,
        "weights": trainer.model.state_dict(),
    }


def scripts(root, ranks):
    with contextlib.chdir(root / "format-2"):
        seen = {
            "format-1": released.engine_loop("../format-1/engine", strategy="fsdp" if ranks > 1 else "ddp"),
            "format-2": released.engine_loop("engine", strategy="zero1" if ranks > 1 else "ddp"),
            "trainer": trainer_outcome("trainer", ranks, resume=True),
        }
        if ranks == 1:
            seen["unbroken engine"] = released.engine_loop("unbroken-engine")
            seen["unbroken trainer"] = trainer_outcome("unbroken-trainer", ranks, resume=None)
    return seen


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("released")


@pytest.fixture(scope="module")
def seen(root):
    copies = {ranks: shutil.copytree(FIXTURES, root / str(ranks)) for ranks in (1, 3)}
    return {
        ranks: on_ranks(ranks, copy / "logs", scripts, copy, ranks, use_cpu=True)[0]
        for ranks, copy in copies.items()
    }


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_users_loop_goes_on(seen, release, ranks):
    """Each stopped at step 7 of 10, in its second epoch."""
    (state, losses, weights), (_, all_losses, expected) = seen[ranks][release], seen[1]["unbroken engine"]
    assert state == {"best": 0.5}
    assert losses == pytest.approx(all_losses[7:], abs=1e-5)
    assert_same(weights, expected)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_trainer_goes_on_with_its_log_its_callback_and_its_best_model(seen, root, ranks):
    """It was killed in step 5 of 8, and had saved the steps 2, which is the best, and 4."""
    resumed, unbroken = seen[ranks]["trainer"], seen[1]["unbroken trainer"]
    stored = json.loads((FIXTURES / "format-2/trainer/checkpoint-4/trainer_state.json").read_text())
    assert resumed["log"][:6] == stored["log_history"]
    for name, count in (("loss", 8), ("eval_loss", 4)):
        ours, theirs = ([line[name] for line in each["log"] if name in line] for each in (resumed, unbroken))
        assert len(ours) == count
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert resumed["counted steps"] == 8
    assert resumed["best"] == (2, stored["best_metric"])
    assert_same(resumed["weights"], unbroken["weights"])

    out, other = root / f"{ranks}/format-2/trainer", root / "1/format-2/unbroken-trainer"
    assert_same(*(load_file(each / "checkpoint-8/model.safetensors") for each in (out, other)))
    assert {each.name for each in out.glob("checkpoint-*")} == {"checkpoint-2", "checkpoint-8"}
    assert {each.name for each in out.glob("checkpoints/step-*")} == {"step-2", "step-8"}
