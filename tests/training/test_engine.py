"""Hand-written loops. Each number of ranks is started once, for all the cases."""

import copy
import csv
import itertools
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from support import tiny
from support.running import on_ranks
from torch import nn

import abreast
from abreast.checkpoints.locks import locked_folder
from abreast.launcher import stop_signal
from abreast.parallel.randomness import epoch_order

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
STRATEGIES = ["ddp", "zero1", "fsdp"]
BATCH, EPOCHS = 8, 2


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.unused = nn.Linear(3, 3)
        self.register_buffer("kept", torch.rand(8) > 0.3)
        self.register_buffer("order", torch.randperm(8).short())  # a type that no backend sends

    def forward(self, ids):
        states = self.embedding(ids)
        for layer in self.layers:
            states = layer(states).tanh()[..., self.order.long()]
        return states.masked_fill(~self.kept, 0).sum(-1)


def tagger(seed=0):
    torch.manual_seed(seed)
    return Tagger()


def sequences(count=35):  # the last step has three examples
    draw = torch.Generator().manual_seed(count)
    return [torch.randint(1, 30, (2 + number * 7 % 13,), generator=draw) for number in range(count)]


def collate(examples):
    return nn.utils.rnn.pad_sequence(examples, batch_first=True)


def loss(model, ids):
    errors = (model(ids) - ids % 3).square()[ids > 0]
    return errors.sum(), len(errors)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-2, eps=1e-6)


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)


def engine_for(model, **options):
    usual = {"optimizer": adamw, "loss": loss, "collate": collate, "scheduler": decay, "length": len}
    return abreast.Engine(model, **usual | {"batch_size": BATCH, "max_grad_norm": 1} | options)


@pytest.fixture(scope="module")
def plain():
    model, data, losses = tagger(), sequences(), []
    optimizer = adamw(model.parameters())
    scheduler = decay(optimizer)
    for epoch in range(EPOCHS):
        for indices in torch.tensor(epoch_order(len(data), 42, epoch)).split(BATCH):
            mean = torch.div(*loss(model, collate([data[index] for index in indices])))
            mean.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append(mean.item())
    return model, losses


def fit(engine, stop=None):
    losses = []
    for epoch in range(engine.epoch, EPOCHS):
        for step in engine.steps(sequences(), epoch):
            result = engine.train_step(step)
            losses.append(result.loss)
            if result.step == stop:
                return losses
    return losses


def refusal(action):
    try:
        action()
    except abreast.UsageError as error:
        return str(error)
    return None


class OnGpu(torch.Tensor):
    """Stands in for a GPU's tensor: it must be moved to the CPU before it is sent."""

    def to(self, *arguments, **keywords):
        return self.as_subclass(torch.Tensor).to(*arguments, **keywords)

    def __reduce_ex__(self, protocol):
        raise AssertionError("A tensor was sent from the device.")


def nested_results(model, ids):
    for score in model(ids)[:, 0].as_subclass(OnGpu):
        yield {"pair": (score, "text"), "object": SimpleNamespace(scores=[score])}


def all_cases(folder, ranks):
    rank, seen = int(os.environ["RANK"]), {}
    for strategy in STRATEGIES:
        engine = engine_for(tagger(seed=rank), strategy=strategy, micro_batch_tokens=30)
        start = engine.state_dict()
        seen[strategy] = {
            "losses": fit(engine),
            "weights": engine.state_dict(),
            "evaluation": engine.evaluate(sequences(13)),
            "predictions": engine.predict(sequences(13), lambda model, ids: model(ids)[:, 0]),
            "nested": engine.predict(sequences(13), nested_results),
        }
        engine.save(folder / f"{ranks}-{strategy}.safetensors")
        engine.load_state_dict(start)
        seen[strategy]["restored"] = engine.evaluate(sequences(13))

    # Each start takes the run a stretch further: to mid-epoch, to the epoch's end, to the last step.
    strategy, stop = {3: ("fsdp", 3), 2: ("zero1", 5), 1: ("ddp", None)}[ranks]
    engine = engine_for(tagger(), strategy=strategy)
    state = engine.load_checkpoint(folder / "checkpoints")
    seen["resumed"] = {"state": state, "epoch": engine.epoch, "losses": fit(engine, stop)}
    seen["resumed"]["weights"] = engine.state_dict()
    engine.save_checkpoint(folder / "checkpoints", ranks=ranks)

    seen["fast paths"] = engine_for(tagger()).fast_paths

    seen["uneven data"] = refusal(lambda: engine.evaluate(sequences(13 + rank)))
    with mock.patch("torch.cuda.set_per_process_memory_fraction"):  # a GPU allocates 20 MiB at a time
        lean = engine_for(nn.Linear(1000, 1000), memory_limit="14MB")
    seen["lean"] = type(lean.optimizer).__name__, type(next(iter(lean.optimizer.param_groups[0]["params"])))

    sys.argv[1:] = [
        "--model",
        f"{folder}/t5",
        "--data",
        str(folder),
        "--output_dir",
        f"{folder}/loop-{ranks}",
    ]
    seen["example"] = runpy.run_path(str(EXAMPLES / "loop_after.py"))["best"]
    if ranks == 1:
        sys.argv[-1] = f"{folder}/loop-before"
        with mock.patch("torch.utils.data.DataLoader", loader_in_the_engines_order()):
            seen["example before"] = runpy.run_path(str(EXAMPLES / "loop_before.py"))["best"]
        seen["refusals"] = refusals(folder)
    return seen


def loader_in_the_engines_order():
    epochs, loader = itertools.count(), torch.utils.data.DataLoader

    def make(data, batch_size, shuffle, collate_fn):
        order = epoch_order(len(data), 42, next(epochs)).tolist()
        return loader(data, batch_size, sampler=order, collate_fn=collate_fn)

    return make


def refusals(folder):
    def step_with(**options):
        engine = engine_for(tagger(), **options)
        engine.train_step(next(engine.steps(sequences())))

    engine, model, spread = engine_for(tagger()), tagger(), tagger()
    spread.hf_device_map = {"embedding": 0, "layers": 1}
    actions = {
        "must be a function": lambda: engine_for(model, optimizer=adamw(model.parameters())),
        'device_map="auto"': lambda: engine_for(spread),
        "Did you mean 'fsdp'": lambda: engine_for(tagger(), strategy="fdsp"),
        "does not fit": lambda: engine_for(nn.Linear(1000, 1000), memory_limit="7MB"),
        "whole matrices": lambda: engine_for(tagger(), strategy="fsdp", optimizer=torch.optim.Adafactor),
        "(mean * n, n)": lambda: step_with(loss=lambda model, ids: model(ids).mean()),
        "give its dataset": lambda: engine.steps(torch.utils.data.DataLoader(sequences())),
        "no examples": lambda: engine.evaluate([]),
        "engine.steps": lambda: engine.train_step(sequences()),
        "one for each": lambda: engine.predict(sequences(), lambda model, ids: []),
        "not this model's": lambda: engine.load_state_dict({}),
        "still going": lambda: engine.load_checkpoint(folder / "taken"),
        "an earlier run": lambda: engine.save_checkpoint(folder / "checkpoints"),
        "batch_size: was 8, is now 4": lambda: engine_for(tagger(), batch_size=4).load_checkpoint(
            folder / "checkpoints"
        ),
    }
    with locked_folder(folder / "taken", "another"):
        return {words: refusal(action) for words, action in actions.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    tiny.save_model(folder / "t5", "t5", "seq2seq")
    for name, count in (("train.csv", 37), ("validation.csv", 13)):
        with (folder / name).open("w", newline="") as file:
            pairs = zip(tiny.sentences(count), tiny.sentences(count, seed=1, most=5), strict=True)
            csv.writer(file).writerows([("text", "target"), *pairs])
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return {ranks: on_ranks(ranks, folder / "logs", all_cases, folder, ranks) for ranks in (3, 2, 1)}


def assert_same(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_module_ends_as_in_a_plain_loop(seen, plain, folder, ranks, strategy):
    model, losses = plain
    first, *others = (rank[strategy] for rank in seen[ranks])
    assert_same(first["weights"], model.state_dict())
    assert_same(safetensors.torch.load_file(folder / f"{ranks}-{strategy}.safetensors"), model.state_dict())
    assert all(other["weights"] == {} and other["losses"] == first["losses"] for other in others)
    assert first["losses"] == pytest.approx(losses, abs=1e-5)
    held_out = collate(sequences(13))
    for rank in (first, *others):
        assert rank["evaluation"] == pytest.approx(torch.div(*loss(model, held_out)).item(), abs=1e-5)
        assert rank["restored"] == pytest.approx(torch.div(*loss(tagger(), held_out)).item(), abs=1e-5)
        assert_same({"all": torch.stack(rank["predictions"])}, {"all": model(held_out)[:, 0].detach()})


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_tensors_nested_in_predictions_come_to_the_host_without_their_batch(seen, strategy):
    for rank in seen[3]:
        for result, expected in zip(rank[strategy]["nested"], rank[strategy]["predictions"], strict=True):
            (score, text), (same,) = result["pair"], result["object"].scores
            assert (type(score), score.untyped_storage().nbytes(), text) == (torch.Tensor, 4, "text")
            assert score == same == expected


def test_a_checkpoint_resumes_on_other_devices_and_strategies(seen, plain):
    stretches = [seen[ranks][0]["resumed"] for ranks in (3, 2, 1)]
    assert [stretch["state"] for stretch in stretches] == [{}, {"ranks": 3}, {"ranks": 2}]
    assert [stretch["epoch"] for stretch in stretches] == [0, 0, 1]
    assert [value for stretch in stretches for value in stretch["losses"]] == pytest.approx(
        plain[1], abs=1e-5
    )
    assert_same(stretches[-1]["weights"], plain[0].state_dict())


def test_a_loop_gets_the_fast_paths_that_are_safe_for_it(seen):
    paths = seen[2][0]["fast paths"]
    assert [name for name, outcome in paths.items() if outcome is True] == [
        "in_place_embeddings",
    ]
    assert paths["unpadded"] == "the loop has its own collate and loss"


def signalled_loop(folder, stop_at, target):
    """The last rank sends SIGTERM to itself or its launcher after step `stop_at`."""
    engine = engine_for(tagger())
    done = engine.load_checkpoint(folder).get("done", [])
    engine.save_on_signal(folder, lambda: {"done": done})
    for epoch in range(engine.epoch, EPOCHS):
        for step in engine.steps(sequences(), epoch):
            done.append(engine.train_step(step).step)
            if done[-1] == stop_at and engine.rank == engine.devices - 1:
                os.kill(target(), signal.SIGTERM)
                while stop_signal() is None:
                    time.sleep(0.01)
    return done, engine.state_dict()


def test_a_loop_saves_on_a_signal_however_it_was_started(tmp_path, plain):
    script, folder = tmp_path / "loop.py", tmp_path / "checkpoints"
    script.write_text(
        f"import os, sys\nsys.path[:0] = {[str(path) for path in Path(__file__).parents[:2]]}\n"
        "from test_engine import signalled_loop\n"
        f"signalled_loop({str(folder)!r}, int(sys.argv[1]), getattr(os, sys.argv[2]))\n"
    )
    for starter, arguments in (
        ([], [2, "getpid"]),
        (["-m", "abreast", "run", "--devices", "2", "--use_cpu"], [5, "getppid"]),
    ):
        words = [sys.executable, *starter, script, *map(str, arguments)]
        ended = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=240)
        assert ended.returncode == 143, ended.stderr
        assert f"Stopped after step {arguments[0]}, which is saved." in ended.stderr
    ((done, weights),) = abreast.launch(signalled_loop, folder, None, None, devices=1)
    assert done == list(range(1, 11))
    assert_same(weights, plain[0].state_dict())


def test_ranks_with_different_data_are_refused(seen):
    assert all("rank 1 has 14 examples, not 13" in rank["uneven data"] for rank in seen[2])


def test_a_model_is_sharded_when_memory_is_short(seen):
    assert seen[3][0]["lean"][1].__name__ == "DTensor"
    assert seen[1][0]["lean"] == ("AdamW", nn.Parameter)


def test_mistakes_are_refused_with_their_fix(seen):
    for words, message in seen[1][0]["refusals"].items():
        assert words in (message or "no refusal"), words


def test_the_example_loop_gives_its_plain_versions_weights_on_any_number_of_ranks(seen, folder):
    def weights(name):
        return copy.deepcopy(transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / name).state_dict())

    assert (weights("loop-1")["shared.weight"] - weights("t5")["shared.weight"]).abs().max() > 1e-3
    for ranks in (1, 2, 3):
        assert_same(weights(f"loop-{ranks}"), weights("loop-before"))
        assert seen[ranks][0]["example"] == pytest.approx(seen[1][0]["example before"], abs=1e-5)
    for ranks in (2, 3):
        assert_same(weights(f"loop-{ranks}"), weights("loop-1"))
