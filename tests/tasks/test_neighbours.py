"""An example's loss and answer never depend on the examples that share its batch or its row."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import reference, tiny
from support.running import job_for

import abreast
from abreast.cluster.devices import DeviceKind
from abreast.engine.execution_config import ExecutionConfig
from abreast.fast_paths.choose import verified_fast_paths
from abreast.models.loading import build_model
from abreast.parallel.layout import Layout
from abreast.planner.workload import setup_for
from abreast.tasks.examples import Example, Examples

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
ALONE = SimpleNamespace(rank=0, device=CPU, all_gather_object=lambda value: [value])
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 12}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]}
MODELS = {
    "longrope": ("llama", {"rope_parameters": LONG_ROPE}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 12}),
    "chunks": ("llama4_text", LLAMA4 | {"attention_chunk_size": 32, "attn_temperature_tuning": False}),
    "query scale": ("llama4_text", LLAMA4 | {"floor_scale": 32, "attn_scale": 0.5}),
}


def prepared(folder, model_type, changes, rows, generation=None, **options):
    shape = tiny.config("llama").to_dict()
    names = [*tiny.SHAPES["llama"], "vocab_size", "pad_token_id", "eos_token_id", "bos_token_id"]
    given = {name: shape[name] for name in names} | {"initializer_range": 0.3} | changes
    torch.manual_seed(0)
    model = tiny.AUTO_CLASSES["causal-lm"].from_config(transformers.AutoConfig.for_model(model_type, **given))
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    tiny.tokenizer(False).save_pretrained(folder)
    job = job_for(model=str(folder), train_file=rows, precision="fp32", use_cpu=True, **options)
    model = build_model(job.model_spec, "fp32", CPU)
    setup = setup_for(model, job.task, DeviceKind.local(False), "fp32", Layout("ddp", 640))
    return job, model.eval(), verified_fast_paths(setup, ALONE)


@pytest.mark.parametrize("layout", ["as chosen", "padded", "packed"])
@pytest.mark.parametrize("name", MODELS)
def test_each_example_has_the_loss_that_it_has_alone(tmp_path, name, layout):
    rows = tiny.id_rows("causal-lm", 12)
    options = {"packing": True, "max_length": 64} if layout == "packed" else {"max_length": 32}
    job, model, paths = prepared(tmp_path, *MODELS[name], rows, **options)
    if layout != "as chosen":
        paths = paths.without("unpadded", "the test turns it off")
    task, examples = job.task.using(paths), list(Examples(job.stores["train"], 0))
    with torch.no_grad():
        with paths.applied(model):
            together, _ = task.loss(model, task.collate(examples))
        alone = 0
        for row in sorted(rows, key=lambda row: len(row["input_ids"])):  # dynamic RoPE remembers a long text
            alone += reference.own_loss(model, [row]) * sum(label != -100 for label in row["labels"][1:])
    assert together.item() == pytest.approx(alone.item(), rel=1e-5)
    assert paths.as_json()["padded_batches"] is True
    if layout == "as chosen":
        assert (paths.as_json()["unpadded"] is True) == (name in ("longrope", "dynamic"))


def engine_for(job, model, paths):
    task = job.task.using(paths)

    class EngineOnPaths(abreast.Engine):
        def _choose_execution(self, model, trains):
            return ExecutionConfig("fp32", Layout("ddp", 640), paths)

    parts = {"loss": task.loss, "collate": task.collate, "length": task.size}
    return task, EngineOnPaths(model, optimizer=lambda weights: torch.optim.SGD(weights, 0), **parts)


@pytest.mark.parametrize(
    ("name", "generation"),
    [
        ("longrope", {}),
        ("query scale", {}),
        (None, {"min_length": 9, "sequence_bias": [[[1], 50.0]]}),
        (None, {"repetition_penalty": 3.0, "sequence_bias": [[[0], 3.0]]}),
        (None, {"no_repeat_ngram_size": 1, "sequence_bias": [[[0], 50.0]]}),
    ],
)
def test_each_prompt_gets_the_answer_that_it_gets_alone(tmp_path, name, generation):
    rows = [{"prompt": text, "completion": " w1"} for text in tiny.sentences(10, most=40 if name else 12)]
    options = {"generation_max_length": 4, "validation_file": rows, "max_length": 60}
    job, model, paths = prepared(tmp_path, *MODELS.get(name, ("llama", {})), rows, generation, **options)
    assert paths.as_json()["left_padded_prompts"] is True
    task, engine = engine_for(job, model, paths)
    examples = Examples(job.stores["validation"], 0)

    answers = task.evaluate(engine, examples, predict=True).raw[0]
    engine.close()
    for example, answer in zip(examples, answers, strict=True):
        ids = torch.tensor(example["prompt_ids"]).long()[None]
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)[0, ids.shape[1] :]
        assert np.trim_zeros(answer, "b").tolist() == np.trim_zeros(alone.numpy(), "b").tolist()


def test_a_model_whose_positions_count_the_padding_answers_one_prompt_at_a_time(tmp_path):
    folder = tiny.save_model(tmp_path, "bart", "causal-lm", init_std=0.3)
    job = job_for(model=folder, task="causal-lm", train_file=tiny.id_rows("causal-lm"), use_cpu=True)
    model = build_model(job.model_spec, "fp32", CPU)
    setup = setup_for(model, job.task, DeviceKind.local(False), "fp32", Layout("ddp", 640))
    paths = verified_fast_paths(setup, ALONE)
    assert "its trial gave logits" in paths.as_json()["left_padded_prompts"]
    prompt = Example({"prompt_ids": np.array([7, 8])})
    assert job.task.using(paths)._generation_size(prompt).alone


def test_special_tokens_that_answers_hold_are_predicted_and_others_are_not(tmp_path):
    rows = [{"prompt": "w1 ", "completion": "<user>"}, {"prompt": "w2 ", "completion": "w3"}]
    options = {"test_file": [{"prompt": "w1"}], "generation_max_length": 3}
    job, _, paths = prepared(tmp_path, "llama", {}, rows, **options)
    task, written = (
        job.task.using(paths),
        tiny.tokenizer().convert_tokens_to_ids(["<user>", "<mask>", "w3", "</s>"]),
    )
    engine = SimpleNamespace(predict=lambda *_, **__: [written])
    assert task.evaluate(engine, Examples(job.stores["test"], 0), predict=True).predictions == ["<user> w3"]
