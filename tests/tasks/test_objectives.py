"""An objective needs only a model's config, and any loss of chunked log-probabilities has its gradient."""

import contextlib
import logging
import types
from unittest import mock

import numpy as np
import pytest
import torch
from support import reference, tiny
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from abreast.cluster.devices import DeviceKind
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.fast_paths.chunked_loss import ChunkedLoss, LogitTransform
from abreast.fast_paths.repeated_key_heads import RepeatedKeyHeads
from abreast.parallel.layout import Layout
from abreast.tasks.causal_lm import CausalLMObjective
from abreast.tasks.classification import ClassificationObjective
from abreast.tasks.masked_lm import MaskedLMObjective
from abreast.tasks.seq2seq import Seq2SeqObjective

ALONE = types.SimpleNamespace(rank=0, device=torch.device("cpu"), all_gather_object=lambda value: [value])
TARGETS, WIDTH, CLASSES = 11, 8, 16
SETS = {"num_labels": 3, "problem_type": "multi_label_classification"}


@pytest.mark.parametrize(
    ("kind", "model_type", "data", "changes"),
    [
        (CausalLMObjective, "llama", "causal-lm", {}),
        (MaskedLMObjective, "bert", "causal-lm", {}),
        (Seq2SeqObjective, "t5", "seq2seq", {}),
        (ClassificationObjective, "llama", "classification", {"num_labels": 3}),
        (ClassificationObjective, "bert", "multi-label", SETS),
    ],
)
def test_a_config_is_enough_for_the_models_own_loss_in_each_layout(kind, model_type, data, changes):
    model = tiny.AUTO_CLASSES[kind.name].from_config(tiny.config(model_type, **changes))
    objective, rows = kind(model.config), tiny.id_rows(data, 5)
    setup = Setup(model, DeviceKind.local(False), "fp32", Layout("ddp", 64), objective, runs_user_code=False)
    objective.prepare_model(setup)
    unpadded = verified_fast_paths(setup, ALONE)
    assert (unpadded.as_json()["unpadded"], unpadded.notices) == (True, ())
    examples = [{name: np.atleast_1d(values) for name, values in row.items()} for row in rows]
    for paths in (unpadded, unpadded.without("unpadded", "off")):
        with paths.applied(model):
            following = objective.using(paths)
            summed, count = following.training_loss(model, following.collate(examples))
        torch.testing.assert_close(summed / count, reference.own_loss(model, rows))


def head(is_trained=True):
    torch.manual_seed(0)
    layer = nn.Linear(WIDTH, CLASSES).requires_grad_(is_trained)
    return layer, torch.randn(TARGETS, WIDTH, requires_grad=True), torch.randint(CLASSES, (TARGETS,))


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, torch.arange(CLASSES) / 9, 2.0)])
@pytest.mark.parametrize("way", ["frozen", "autograd", "in place"])
@pytest.mark.parametrize(("dtype", "loss_scale"), [(None, 1), (torch.float16, 2**20)])
def test_any_loss_of_log_probabilities_has_autograds_gradient(transform, way, dtype, loss_scale):
    layer, states, targets = head(way != "frozen")
    path, leaves = (
        ChunkedLoss(transform, 4 * CLASSES),
        [states, *layer.parameters()][: 1 if way == "frozen" else 3],
    )
    accumulator = GradientAccumulator(lambda weight: None) if way == "in place" else None

    def loss(values):
        return values.cumsum(0).mul(0.1).sin().sum() / 2**8 * loss_scale

    logits = transform.scale * layer(states) + (0 if transform.shift is None else transform.shift)
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    plain = -nn.functional.cross_entropy(logits, targets, reduction="none")
    expected = torch.autograd.grad(loss(plain), leaves)
    for leaf in leaves:
        leaf.grad = torch.zeros_like(leaf)
    computing = accumulator.computing_loss() if accumulator else contextlib.nullcontext()
    with path.applied(layer, accumulator):
        with torch.autocast("cpu", dtype, dtype is not None), computing:
            chunked = path.log_probabilities(layer, states, targets)
        loss(chunked).backward()
    for ours, theirs in zip([chunked, *(leaf.grad for leaf in leaves)], [plain, *expected], strict=True):
        assert (ours - theirs).norm() < (5e-3 if dtype else 1e-5) * theirs.norm()


@pytest.mark.parametrize(("is_trained", "for_cross_entropy", "for_any_loss"), [(True, 3, 4), (False, 2, 2)])
def test_the_products_with_the_vocabulary_are_as_few_as_can_be(is_trained, for_cross_entropy, for_any_loss):
    (layer, states, targets), path = head(is_trained), ChunkedLoss(logits_per_chunk=4 * CLASSES)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}

    def products(loss):
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            loss().backward()
        return counter.get_total_flops() / (2 * TARGETS * WIDTH * CLASSES)

    assert products(lambda: path.of_states(layer, states, targets, 0)) == for_cross_entropy
    assert products(lambda: path.log_probabilities(layer, states, targets).exp().sum()) == for_any_loss


def test_a_batch_without_targets_has_a_gradient_of_zero():
    layer, states, targets = head()
    ChunkedLoss().log_probabilities(layer, states[:0], targets[:0]).sum().backward()
    assert layer.weight.grad.count_nonzero() == 0


def test_a_trial_that_raises_in_a_users_loop_logs_its_traceback(caplog):
    setup = Setup(nn.Linear(2, 2), DeviceKind.local(False), "fp32", Layout("ddp", 64))
    broken = {
        "unsupported_reason": mock.Mock(return_value=None),
        "verify": mock.Mock(side_effect=OSError("no")),
    }
    with mock.patch.multiple(RepeatedKeyHeads, **broken), caplog.at_level(logging.DEBUG, "abreast"):
        (notice,) = verified_fast_paths(setup, ALONE).notices
    assert "raised OSError: no" in notice
    assert [record.exc_info[0] for record in caplog.records] == [OSError]
