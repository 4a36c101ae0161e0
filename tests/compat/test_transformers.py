import warnings
from unittest import mock

import pytest
import torch
import transformers
from support import tiny
from support.running import job_for

from abreast.compat.transformers import enable_activation_checkpointing
from abreast.models.loading import build_model
from abreast.models.model_object import ModelObject


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("compat") / "model", "llama", "causal-lm")


@pytest.fixture
def kernelize():
    """Stands in for the one function through which a model's layers get their kernels from the hub."""
    with mock.patch.object(transformers.modeling_utils, "kernelize") as kernelize:
        yield kernelize


def test_checkpointing_runs_a_block_twice_and_gives_no_deprecation_warning(folder):
    model, passes = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    with warnings.catch_warnings(action="error"):
        enable_activation_checkpointing(model)
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    model.train()(torch.tensor([[3, 4, 5]])).logits.sum().backward()
    assert passes == [True, True]  # the reentrant form would make its first pass without gradients


def test_a_loaded_model_asks_the_hub_for_no_kernels(folder, tmp_path, kernelize):
    rows = tiny.write_jsonl(tmp_path / "train.jsonl", tiny.id_rows("causal-lm", 8))
    job = job_for(model=folder, task="causal-lm", train_file=rows, output_dir=tmp_path / "out")
    model = build_model(job.model_spec, "fp32", torch.device("cpu"))
    model.train().eval()
    kernelize.assert_not_called()


@pytest.mark.parametrize("on_meta", [False, True])
def test_the_copy_of_a_users_model_asks_the_hub_for_no_kernels(folder, tmp_path, request, on_meta):
    given = ModelObject.store(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path)
    model = given.load(given.config, torch.float32, on_meta=on_meta)
    kernelize = request.getfixturevalue("kernelize")
    model.train().eval()
    kernelize.assert_not_called()
