"""A step in parts, weights that change in mid-run, and closing. Each number of ranks is started once."""

import copy
import io
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import transformers
from support import tiny
from support.running import on_ranks
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.checkpoint import checkpoint

import abreast
from abreast.parallel import buckets
from abreast.parallel.splitting import ExampleSize

pytestmark = pytest.mark.slow

STRATEGIES = ["ddp", "zero1", "fsdp"]
STEPS, BATCH, CLIP = 6, 5, 0.5
ROWS = list(torch.randint(1, 20, (STEPS * BATCH, 4), generator=torch.Generator().manual_seed(0)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.unused = nn.Linear(3, 3)
        self.register_buffer("shift", torch.rand(6))

    def forward(self, ids):
        states = self.embedding(ids) + self.shift
        for layer in self.layers:
            states = layer(states).tanh()
        return states


class Script:
    """What a user's code does around a step. Each subclass runs in a plain loop and on an engine."""

    strategies = STRATEGIES

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.model, self.head, self.seen = Net(), nn.Linear(6, 1), []

    def build_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, 1e-2, eps=1e-6, weight_decay=0.1, fused=True)

    def build_scheduler(self, optimizer):
        self.optimizer, self.scheduler = optimizer, StepLR(optimizer, 1, 0.9)
        return self.scheduler

    def loss(self, model, ids):
        return (model(ids).sum(-1) - ids % 3).square().sum(), ids.numel()

    def begin(self, step):
        pass

    before_update = after_update = None


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


class Watches(Script):
    def before_update(self):
        self.after_update()
        first, second = self.model.layers[0], self.model.layers[1]
        first.weight.grad, first.bias.grad = first.weight.grad.sign(), None
        second.weight.grad.neg_()
        self.optimizer.param_groups[0]["lr"] *= 0.8

    def after_update(self):
        named = self.model.named_parameters()
        self.seen.append({name: whole(weight.grad) for name, weight in named if weight.grad is not None})

    def begin(self, step):
        self.model.zero_grad()


class Freezes(Script):
    def begin(self, step):
        if step in (1, 4):
            self.model.layers[1].requires_grad_(step == 4)
        if step == 2:
            self.model.embedding.requires_grad_(False)


class Thaws(Script):
    """The optimizer holds the first layer from the start, gets the second later, and never the embedding."""

    def __init__(self, seed=0):
        super().__init__(seed)
        nn.ModuleList([self.model.embedding, *self.model.layers[:2]]).requires_grad_(False)

    def build_optimizer(self, parameters):
        return super().build_optimizer([*parameters, *self.model.layers[0].parameters()])

    def begin(self, step):
        if step == 1:
            self.model.requires_grad_(True)
        if step == 2:
            self.add({"params": list(self.model.layers[1].parameters()), "lr": 0.02, "betas": (0.5, 0.9)})

    def add(self, group):
        self.optimizer.add_param_group(group)


class ThawsOnSchedule(Thaws):
    def build_scheduler(self, optimizer):
        self.optimizer, self.scheduler = optimizer, LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return self.scheduler

    def add(self, group):
        super().add(group)
        self.scheduler.base_lrs.append(0.03)
        self.scheduler.lr_lambdas.append(self.scheduler.lr_lambdas[0])


class Appends(Thaws):
    strategies = ("ddp", "fsdp", "zero1")

    def add(self, group):
        self.optimizer.param_groups[0]["params"] += group["params"]


class Distils(Script):
    strategies = ("ddp", "zero1")

    def build_optimizer(self, parameters):
        return super().build_optimizer([*parameters, *self.head.parameters()])

    def loss(self, model, ids):
        return (self.head(model(ids))[..., 0] - ids % 3).square().sum(), ids.numel()

    def begin(self, step):
        if step in (2, 4):  # meanwhile only the head trains
            self.model.requires_grad_(step == 4)


class DistilsWithSgd(Distils):
    """Unlike Adam, SGD shows the scale of a gradient."""

    def build_optimizer(self, parameters):
        return torch.optim.SGD([*parameters, *self.head.parameters()], 0.1, momentum=0.9)


class ScheduleFree(torch.optim.SGD):
    """As such optimizers do, it moves the weights for an evaluation and counts its steps in its groups."""

    def __init__(self, parameters):
        super().__init__([{"params": parameters, "train_mode": True, "k": 0}], 0.1)

    @torch.no_grad()
    def train(self, mode=True):
        (group,) = self.param_groups
        for weight in group["params"] if group["train_mode"] != mode else ():
            weight.mul_(2 if mode else 0.5)
        group["train_mode"] = mode

    def eval(self):
        self.train(False)

    def step(self):
        (group,) = self.param_groups
        assert group["train_mode"]
        group["k"] += 1
        for weight in group["params"]:
            if weight.grad is not None:
                weight.grad.div_(group["k"])
        super().step()


class HasModes(Script):
    strategies = ("ddp", "fsdp")

    def build_optimizer(self, parameters):
        return ScheduleFree(list(parameters))


class Normalizing(torch.optim.Adagrad):
    """It needs whole matrices, has state before its first step, and takes an argument that no group holds."""

    def __init__(self, parameters, order):
        super().__init__(parameters, 0.05, initial_accumulator_value=0.1)
        self.order = order

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None and weight.ndim == 2:
                weight.grad.div_(torch.linalg.matrix_norm(weight.grad, self.order))
        super().step()


class OwnOptimizer(Freezes):
    strategies = ("ddp", "zero1")

    def build_optimizer(self, parameters):
        return Normalizing(parameters, "nuc")


class OddWeights(Script):
    """One is in another type, one is laid out by columns, and one has a hook that needs all its gradient."""

    strategies = ("ddp", "zero1")

    def __init__(self, seed=0):
        super().__init__(seed)
        first, second, _ = self.model.layers
        self.model.gain = nn.Parameter(torch.ones(6, dtype=torch.float64))
        first.weight.data = first.weight.data.t()
        second.weight.register_hook(lambda gradient: gradient / gradient.norm())

    def loss(self, model, ids):
        return ((model(ids) * model.gain).sum(-1).float() - ids % 3).square().sum(), ids.numel()


class WatchesAlone(Script):
    """Only rank 0 has a hook and an `after_update`."""

    strategies = ("zero1",)

    def __init__(self, seed=0):
        super().__init__(seed)
        if seed == 0:
            self.after_update = lambda: self.seen.append(
                [whole(each.weight.grad) for each in self.model.layers]
            )

    def begin(self, step):
        if step == 3 and self.after_update:
            self.after_update = None
            self.model.layers[2].weight.register_hook(lambda gradient: self.seen.append(whole(gradient)))


class PushesFrozen(Script):
    """It gives a gradient to weights that autograd leaves alone."""

    strategies = ("zero1",)

    def __init__(self, seed=0):
        super().__init__(seed)
        self.model.layers[1].requires_grad_(False)

    def build_optimizer(self, parameters):
        return super().build_optimizer(self.model.parameters())

    def before_update(self):
        for weight in self.model.layers[1].parameters():
            weight.grad = self.model.layers[0].bias.grad.expand_as(weight).clone()

    def after_update(self):
        self.model.layers[1].zero_grad()


RESUMED = [
    Freezes,
    Thaws,
    ThawsOnSchedule,
    Appends,
    Distils,
    DistilsWithSgd,
    HasModes,
    OwnOptimizer,
    OddWeights,
]
SCRIPTS = [Watches, WatchesAlone, PushesFrozen, *RESUMED]
CASES = [(kind, strategy) for kind in SCRIPTS for strategy in kind.strategies]


def plain(script):
    optimizer = script.build_optimizer([each for each in script.model.parameters() if each.requires_grad])
    scheduler, norms = script.build_scheduler(optimizer), []
    for step, ids in enumerate(torch.stack(ROWS).split(BATCH)):
        script.begin(step)
        torch.div(*script.loss(script.model, ids)).backward()
        norms.append(nn.utils.clip_grad_norm_(script.model.parameters(), CLIP).item())
        for call in filter(None, [script.before_update, optimizer.step, script.after_update]):
            call()
        scheduler.step()
        optimizer.zero_grad()
        script.model.zero_grad()
    getattr(optimizer, "eval", lambda: None)()
    evaluation = torch.div(*script.loss(script.model, torch.stack(ROWS[:4]))).item()
    return {
        "weights": script.model.state_dict(),
        "norms": norms,
        "evaluation": evaluation,
        "seen": script.seen,
    }


def engine_for(script, **options):
    usual = {"optimizer": script.build_optimizer, "scheduler": script.build_scheduler, "loss": script.loss}
    usual |= {"batch_size": BATCH, "max_grad_norm": CLIP, "shuffle": False, "micro_batch_tokens": 1}
    return abreast.Engine(script.model, collate=torch.stack, **usual | options)


def fit(script, engine, stop=STEPS):
    norms = []
    for step in engine.steps(ROWS):
        if (number := step.end // BATCH - 1) < stop:
            script.begin(number)
            engine.begin_step(step)
            engine.backward()
            norms.append(engine.finish_step(script.before_update, script.after_update).grad_norm)
    evaluation = engine.evaluate(ROWS[:4])
    return {"weights": engine.state_dict(), "norms": norms, "evaluation": evaluation, "seen": script.seen}


def refusal(action):
    with pytest.raises(abreast.UsageError) as raised:
        action()
    return str(raised.value)


def refusals(rank, size, folder):
    script = Script()
    engine = engine_for(script)
    step = next(engine.steps(ROWS))
    seen = {"backward was called out of order: begin_step comes next": refusal(engine.backward)}
    engine.begin_step(step)
    seen["backward comes next"] = refusal(engine.finish_step)
    engine.backward()
    seen["finish_step comes next"] = refusal(lambda: engine.save_checkpoint(folder))
    seen["inside a step"] = refusal(lambda: engine.finish_step(lambda: engine.train_step(step)))
    script.model.requires_grad_(False)
    seen["nothing to train"] = refusal(lambda: engine.train_step(step))
    engine.close()
    seen["is closed"] = refusal(lambda: engine.train_step(step))
    seen["there is nothing to train"] = refusal(lambda: engine_for(script))

    for strategy in STRATEGIES if size > 1 else ():
        script = Script()
        engine = engine_for(script, strategy=strategy)
        engine.train_step(step)
        script.model.layers[1].bias.requires_grad_(rank != 1)
        message = refusal(lambda: engine.train_step(step))  # noqa: B023 (called at once)
        seen[f"{strategy}: The ranks disagree about layers.1.bias"] = f"{strategy}: {message}"

    script = Distils()
    seen["not one of the sharded model's"] = refusal(lambda: engine_for(script, strategy="fsdp"))
    assert type(script.model.layers[0]) is nn.Linear
    seen["Use strategy ddp or fsdp"] = refusal(lambda: engine_for(HasModes(), strategy="zero1"))
    script = Thaws()
    script.model.embedding.half()
    seen["float16, such as embedding.weight"] = refusal(lambda: fit(script, engine_for(script)))
    script = Thaws()
    script.model.embedding.bfloat16()
    seen["embedding.weight in torch.bfloat16"] = refusal(
        lambda: fit(script, engine_for(script, strategy="fsdp"))
    )
    engine = engine_for(Script(), strategy="fsdp")
    seen["keep_initial_weights=True"] = refusal(lambda: engine.close(gather=False))
    engine.close()
    seen["its shards are gone"] = refusal(lambda: engine.evaluate(ROWS))
    return seen


def llama():
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny.config("llama", tie_word_embeddings=True))


def train_llama(model, **options):
    engine = abreast.Engine(
        model,
        optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1),
        loss=lambda model, ids: (model(ids, labels=ids).loss * len(ids), len(ids)),
        collate=torch.stack,
        activation_checkpointing=True,
        **options,
    )
    engine.train_step(next(engine.steps(ROWS)))
    return engine


def anatomy(model):
    """Each module's class, attributes and hooks. transformers adds some of its own in the first pass."""
    return [
        (
            type(module),
            {name: len(each) if isinstance(each, dict) else 0 for name, each in vars(module).items()},
        )
        for module in model.modules()
    ], model.is_gradient_checkpointing


def closed(rank):
    model, seen = llama(), {}
    model(ROWS[0][None], labels=ROWS[0][None])
    before, weights = anatomy(model), list(model.parameters())
    train_llama(model, strategy="fsdp", keep_initial_weights=True).close(gather=False)
    seen["without gathering"] = copy.deepcopy(model.state_dict())
    train_llama(model, strategy="fsdp").close()
    train_llama(model, strategy="fsdp").close()
    assert anatomy(model) == before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    if rank == 0:
        assert all(one is other for one, other in zip(weights, model.parameters(), strict=True))
        seen["twice"] = pickle.loads(pickle.dumps(model)).state_dict()
        seen["generated"] = model.eval().generate(ROWS[0][None], max_new_tokens=3, do_sample=False)

    model = llama()
    model(ROWS[0][None], labels=ROWS[0][None])
    train_llama(model, strategy="ddp").close()
    assert anatomy(model) == before
    assert all(weight.grad is None for weight in model.parameters())

    script = Script()  # nothing else holds its parameters, and its blocks have no checkpointing of their own
    engine = engine_for(script, strategy="fsdp", activation_checkpointing=True)
    fit(script, engine)
    engine.close()
    torch.save(script.model, io.BytesIO())
    assert "forward" not in vars(script.model.layers[0])
    return seen | {"net": script.model.state_dict()}


def only_evaluates(rank, strategy):
    script = Script(seed=rank)
    script.model.requires_grad_(strategy == "zero1")
    engine = engine_for(script, strategy=strategy, optimizer=None, scheduler=None)
    assert all(weight.grad is None for weight in script.model.parameters())
    assert hasattr(script.model.unused.weight, "to_local") == (strategy == "fsdp")
    assert "has no optimizer" in refusal(lambda: engine.train_step(next(engine.steps(ROWS))))
    return engine.evaluate(ROWS[:4])


def in_lockstep():
    class Talks(Script):
        def loss(self, model, ids):
            dist.all_reduce(torch.ones(1, device=ids.device))
            return super().loss(model, ids)

    script = Talks()
    engine = engine_for(script, length=lambda row: ExampleSize(1, alone=True, lockstep=True))
    seen, passes = fit(script, engine), []
    examples = next(engine.steps(ROWS)).examples
    parts = engine.runner.map(lambda model, ids: ids, examples, torch.stack, passes.append)
    return seen | {"rows": torch.cat([ids for _, ids in parts]), "passes": passes}


def divided(folder):
    """Return the weights that this rank has state for, in a run and in one resumed from it."""
    holders = []
    for _ in range(2):
        script = OwnOptimizer()
        engine = engine_for(script, strategy="zero1")
        engine.load_checkpoint(folder)
        fit(script, engine, 1)
        engine.save_checkpoint(folder)
        holders.append(
            [name for name, each in script.model.named_parameters() if each in engine.optimizer.state]
        )
        engine.close()
    return holders


def reentrant():
    class Recomputes(Script):
        def loss(self, model, ids):
            return checkpoint(model.layers[0], model(ids), use_reentrant=True).sum(), ids.numel()

    script = Recomputes()
    fit(script, engine_for(script, strategy="zero1"), 1)


def all_cases(folder, size):
    rank, seen = int(os.environ["RANK"]), {}
    buckets._LEAST_BYTES = 1  # so that even this model has several
    for kind, strategy in CASES:
        script = kind(seed=rank)
        seen[kind.__name__, strategy] = fit(script, engine_for(script, strategy=strategy))
    for kind in RESUMED:  # the first start stops halfway, and the second resumes under another strategy
        script = kind(seed=rank)
        engine = engine_for(script, strategy=kind.strategies[-1 if size > 1 else 0])
        engine.load_checkpoint(folder / kind.__name__)
        seen[kind.__name__, "resumed"] = fit(script, engine, 3 if size > 1 else STEPS)
        engine.save_checkpoint(folder / kind.__name__)
    seen["refusals"], seen["closed"] = refusals(rank, size, folder / "unused"), closed(rank)
    seen["evaluations"] = [only_evaluates(rank, strategy) for strategy in STRATEGIES]
    seen["lockstep"], seen["divided"] = in_lockstep(), divided(folder / f"divided-{size}")
    if size > 1:  # last, since it may leave an exchange half done
        seen["refusals"]["use_reentrant=False"] = refusal(reentrant)
    return (
        seen if rank == 0 else {key: seen[key] for key in ("refusals", "evaluations", "lockstep", "divided")}
    )


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open-step")
    return {size: on_ranks(size, folder / "logs", all_cases, folder, size) for size in (3, 1)}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("kind", "strategy"), CASES)
@pytest.mark.parametrize("size", [1, 3])
def test_a_script_ends_as_in_a_plain_loop(seen, size, kind, strategy):
    assert_same(seen[size][0][kind.__name__, strategy], plain(kind()))


@pytest.mark.parametrize("kind", RESUMED)
def test_a_resumed_script_ends_as_an_unbroken_one(seen, kind):
    expected = plain(kind())
    assert_same(seen[1][0][kind.__name__, "resumed"], expected | {"norms": expected["norms"][3:]})


@pytest.mark.parametrize("size", [1, 3])
def test_every_rank_gets_a_refusal_that_names_the_cause(seen, size):
    for rank in seen[size]:
        assert {words: text for words, text in rank["refusals"].items() if words not in text} == {}


@pytest.mark.parametrize("size", [1, 3])
def test_closing_leaves_rank_0_a_plain_model(seen, size):
    model, ids, ours = llama(), torch.stack(ROWS), seen[size][0]["closed"]
    assert_same(ours["without gathering"], model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    assert_same(ours["twice"], model.state_dict())
    assert ours["generated"].equal(model.eval().generate(ids[:1], max_new_tokens=3, do_sample=False))
    assert_same(ours["net"], plain(Script())["weights"])


@pytest.mark.parametrize("size", [1, 3])
def test_an_engine_without_an_optimizer_evaluates_the_model_of_rank_0(seen, size):
    script = Script()
    expected = torch.div(*script.loss(script.model, torch.stack(ROWS[:4]))).item()
    assert [rank["evaluations"] for rank in seen[size]] == [pytest.approx([expected] * 3)] * size


def test_under_zero1_each_weight_has_its_state_on_one_rank(seen):
    for shares in zip(*(rank["divided"] for rank in seen[3]), strict=True):
        assert all(shares)
        assert sorted(name for share in shares for name in share) == sorted(dict(Net().named_parameters()))


def test_ranks_in_lockstep_make_equally_many_passes_and_keep_the_order(seen):
    assert_same(seen[3][0]["lockstep"]["weights"], plain(Script())["weights"])
    assert [rank["lockstep"]["passes"] for rank in seen[3]] == [[[0], [1]], [[2], [3]], [[4], []]]
    assert all(rank["lockstep"]["rows"].equal(torch.stack(ROWS[:BATCH])) for rank in seen[3])
