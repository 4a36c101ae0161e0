"""The schedule under fp16, the cap on memory, and the pool of CUDA graphs in a Trainer."""

import math

import pytest
import torch
import transformers
from support import tiny
from support import trainer_scripts as scripts
from torch.optim import lr_scheduler

import abreast

OVERFLOWS = (0, 1, 4, 7)
EXAMPLES = [1e4 if number in OVERFLOWS else 1e-2 for number in range(8)]
LIMIT = 2**28


class Halving:
    """A user's own scheduler, which has only a `step`."""

    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / 2**self.steps


SCHEDULERS = {
    "lambda": lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, 8),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)], [2]
    ),
    "own": Halving,
}


def engine_of(model=None, fused=True, **options):
    torch.manual_seed(0)
    usual = {
        "optimizer": lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=fused),
        "loss": lambda model, batch: ((model(torch.ones_like(batch)).float() * batch).sum(), len(batch)),
        "collate": lambda examples: torch.tensor(examples)[:, None],
    }
    return abreast.Engine(model or torch.nn.Linear(1, 1), batch_size=1, shuffle=False, **usual | options)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_step_that_fp16_skips_leaves_the_schedule_alone_and_a_resume_is_exact(name, fused, tmp_path):
    def run(examples, stop=None, folder=None):
        engine, results = engine_of(fused=fused, precision="fp16", scheduler=SCHEDULERS[name]), []
        if folder:
            engine.load_checkpoint(folder)
        for step in list(engine.steps(examples))[:stop]:
            results.append(engine.train_step(step))
        if stop:
            engine.save_checkpoint(folder)
        engine.close()
        return results, engine.state_dict()

    results, weights = run(EXAMPLES)
    calm, calm_weights = run([each for each in EXAMPLES if each < 1])
    taken = [result for result in results if math.isfinite(result.grad_norm)]
    assert [result.step - 1 for result in results if result not in taken] == list(OVERFLOWS)
    assert [result.learning_rate for result in taken] == [result.learning_rate for result in calm]
    torch.testing.assert_close(weights, calm_weights, atol=1e-4, rtol=0)

    run(EXAMPLES, 5, tmp_path)  # it ends on a skipped step
    resumed, resumed_weights = run(EXAMPLES, None, tmp_path)
    assert [each.learning_rate for each in resumed] == [each.learning_rate for each in results[5:]]
    torch.testing.assert_close(resumed_weights, weights, atol=0, rtol=0)


def test_an_fp16_step_with_a_schedule_does_not_wait_for_its_own_kernels(counted):
    def loss(model, batch):  # with enough kernels that the step before has ended behind them
        return sum(model(batch).float().sum() for _ in range(50)), len(batch)

    engine = engine_of(precision="fp16", scheduler=SCHEDULERS["lambda"], loss=loss)
    first, *others = engine.steps(EXAMPLES[2:])
    engine.train_step(first)
    with counted() as counts:
        for step in others:
            engine.train_step(step)
    assert not counts.wait_places
    assert engine.state.progress.skipped_steps


def allocate_beyond_the_limit():
    torch.empty(LIMIT + 2**20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()


def test_memory_limit_holds_only_while_the_engine_works():
    def greedy(model, batch):
        allocate_beyond_the_limit()
        return model(batch).sum(), 1

    torch.cuda.empty_cache()
    with pytest.raises(abreast.UsageError, match="does not fit"):
        engine_of(torch.nn.Linear(512, 512), memory_limit=2**20)
    allocate_beyond_the_limit()
    engine = engine_of(memory_limit=LIMIT, loss=greedy)
    for work in (lambda: engine.train_step(next(engine.steps(EXAMPLES))), lambda: engine.evaluate(EXAMPLES)):
        with pytest.raises(abreast.JobError, match="Out of memory"):
            work()
        allocate_beyond_the_limit()


def trainer_of(folder, model=None, methods=None, **arguments):
    arguments = scripts.ARGUMENTS | {"use_cpu": False, "devices": 1, "max_steps": 3} | arguments
    rows, collator = scripts.text_rows("causal-lm"), transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    model, args = (
        model or scripts.model_of("llama", "causal-lm"),
        abreast.TrainingArguments(str(folder), **arguments),
    )
    return type("Own", (abreast.Trainer,), methods or {})(model, args, collator, rows, rows[:4])


def test_a_trainers_memory_limit_covers_its_evaluation_and_ends_with_it(tmp_path):
    torch.cuda.empty_cache()
    methods = {"prediction_step": lambda *_, **__: allocate_beyond_the_limit()}
    trainer = trainer_of(tmp_path, methods=methods, memory_limit=LIMIT)
    trainer.train()
    allocate_beyond_the_limit()
    with pytest.raises(abreast.JobError, match=r"out of memory.*Lower per_device_eval_batch_size"):
        trainer.evaluate()
    allocate_beyond_the_limit()


@pytest.mark.parametrize(
    "arguments", [{"strategy": "fsdp"}, {"cpu_offload": True}, {"memory_limit": "1MiB"}], ids=str
)
def test_a_model_that_may_not_fit_stays_on_the_host(arguments, tmp_path):
    model = scripts.model_of("llama", "causal-lm", vocab_size=2**15)
    assert trainer_of(tmp_path, model, **arguments).model.device.type == "cpu"


def test_graphs_get_no_pool_where_memory_is_short(tmp_path):
    # The limit has room for a pass of this wide model, and not for two.
    model = scripts.model_of("llama", "causal-lm", intermediate_size=2**14)
    options = {"per_device_train_batch_size": 27, "max_steps": 1, "memory_limit": 8 * LIMIT}
    trainer = trainer_of(tmp_path, model, cuda_graphs="true", **options)
    trainer.train()
    assert trainer.engine.fast_paths["cuda_graphs"] == "the plan has no memory to spare for it"


def test_an_evaluation_that_runs_out_of_memory_gets_the_pool_of_graphs(tmp_path):
    def prediction_step(self, *arguments, **options):
        had_graphs.append(self.engine.runner._graphs is not None)
        if had_graphs[-1]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return abreast.Trainer.prediction_step(self, *arguments, **options)

    had_graphs, options = [], {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4, "fp16": True}
    trainer = trainer_of(tmp_path, None, {"prediction_step": prediction_step}, cuda_graphs="true", **options)
    trainer.train()
    assert had_graphs == [True, False, False]
    assert trainer.engine.fast_paths["cuda_graphs"].startswith("an evaluation ran out of memory")


def test_weights_that_are_on_the_gpu_already_are_counted_once(monkeypatch):
    model = torch.nn.Linear(1, 1)
    model.frozen = torch.nn.Parameter(torch.zeros(2**22), requires_grad=False)
    model.cuda()
    torch.cuda.empty_cache()
    card, mebibytes_free = torch.cuda.get_device_properties(0), 8
    monkeypatch.setattr("abreast.cluster.devices.nvidia_smi", lambda *_: f"GPU-{card.uuid}, {mebibytes_free}")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (mebibytes_free * 2**20, card.total_memory))
    assert engine_of(model).runner.layout.strategy == "ddp"
