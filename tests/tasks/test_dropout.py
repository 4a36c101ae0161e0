"""Per-example dropout: its masks are random enough, and do not depend on the batch that an example is in."""

import itertools
import types

import pytest
import torch
from support import reference, tiny
from support.running import job_for
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointError, checkpoint

import abreast
from abreast.cluster.devices import DeviceKind
from abreast.compat.torch import CAN_REDISPATCH
from abreast.fast_paths.base import FastPathOptions, FastPaths, Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.fast_paths.per_example_dropout import PerExampleDropout
from abreast.models.loading import build_model
from abreast.parallel.layout import Layout
from abreast.parallel.randomness import per_example_seed
from abreast.planner.workload import setup_for
from abreast.tasks.examples import Example

CPU = torch.device("cpu")
ALONE = types.SimpleNamespace(rank=0, device=CPU, all_gather_object=lambda value: [value])


def masks(rate, seed=42, steps=2, layers=3, examples=3, tokens=128, width=257):
    """Return [steps, layers, examples, tokens, width] factors."""
    path, found = PerExampleDropout(), []
    for step in range(steps):
        path.begin(per_example_seed(seed, step), range(examples), [None] * examples)
        with path.applied(nn.Identity(), None):
            found += [functional.dropout(torch.ones(examples, tokens, width), rate) for _ in range(layers)]
    return torch.stack(found).unflatten(0, (steps, layers))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_masks_have_the_right_rate_everywhere_and_keep_the_mean(rate):
    factors = masks(rate).double()
    dropped = (factors == 0).double()

    assert factors.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    for kept in ((), (0, 1, 2), (3,), (4,), (1, 4)):
        means = dropped.mean([each for each in range(5) if each not in kept])
        scores = (means - rate) / (rate * (1 - rate) * means.numel() / dropped.numel()) ** 0.5
        assert scores.abs().max() < 5
        assert scores.numel() < 100 or 0.8 < scores.std() < 1.2


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_masks_are_independent_between_seeds_steps_layers_examples_and_positions(rate):
    both = torch.stack([masks(rate), masks(rate, seed=43)])
    noise = ((both == 0).double() - rate) / (rate * (1 - rate)) ** 0.5

    def scores(vectors):
        """The correlations of all pairs, in standard deviations."""
        products = vectors @ vectors.T / vectors.shape[1] ** 0.5
        return products[~torch.eye(len(vectors), dtype=torch.bool)]

    for vectors in (noise.flatten(0, 3).flatten(1), *(noise.movedim(each, 0).flatten(1) for each in (4, 5))):
        assert scores(vectors).abs().max() < 5
        assert 0.9 < scores(vectors).std() < 1.1
    # A hash that is too weak shows in the four corners of a rectangle.
    corners = (
        noise[..., :64, :128] * noise[..., 64:, :128] * noise[..., :64, 128:256] * noise[..., 64:, 128:256]
    )
    assert corners.mean().abs() * corners.numel() ** 0.5 < 4


def dropped_logits(model, rows, positions, side):
    """Return each row's logits from one padded batch, as a user's own collator would make it."""
    ids = [torch.tensor(rows[position]["input_ids"]) for position in positions]
    ids, mask = (
        nn.utils.rnn.pad_sequence(each, True, 0, side) for each in (ids, list(map(torch.ones_like, ids)))
    )
    path = PerExampleDropout()
    path.begin(0, positions, [None] * len(positions))
    with path.applied(model, None):
        logits = model(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
    return logits[mask.bool()]


@pytest.mark.parametrize(("attention", "side"), list(itertools.product(["sdpa", "eager"], ["right", "left"])))
def test_an_example_has_the_same_masks_alone_and_however_it_is_padded(attention, side):
    config = tiny.config("gpt2", **tiny.own_dropout("gpt2"))
    model = tiny.AUTO_CLASSES["causal-lm"].from_config(config, attn_implementation=attention).train()
    rows = tiny.id_rows("causal-lm", 4)

    together = dropped_logits(model, rows, [2, 0, 3], side)
    apart = torch.cat([dropped_logits(model, rows, [position], side) for position in (2, 0, 3)])
    torch.testing.assert_close(together, apart)
    assert (together - dropped_logits(model.eval(), rows, [2, 0, 3], side)).abs().max() > 0.01


@pytest.mark.parametrize("way", ["backward", "reentrant", "grad"])
def test_a_users_own_activation_checkpointing_gets_the_same_masks_again(way):
    def gradient(wrap):
        path, weight = PerExampleDropout(), torch.linspace(1, 2, 8, requires_grad=True)
        path.begin(0, [0, 1], [None, None])
        with path.applied(nn.Identity(), None):
            states = torch.ones(2, 5, 8) * weight
            for _ in range(3):
                states = wrap(lambda each: functional.dropout(each.sin(), 0.3).square(), states)
            if way == "grad":
                return torch.autograd.grad(states.sum(), weight)[0]
            states.sum().backward()
        return weight.grad

    plain = gradient(lambda function, states: function(states))
    if way == "grad" and not CAN_REDISPATCH:
        with pytest.raises(CheckpointError):
            gradient(lambda function, states: checkpoint(function, states, use_reentrant=False))
        return
    recomputed = gradient(
        lambda function, states: checkpoint(function, states, use_reentrant=way == "reentrant")
    )
    assert recomputed.equal(plain)


def test_a_tensor_that_is_not_of_the_examples_gets_torchs_own_dropout():
    path = PerExampleDropout()
    path.begin(0, [0, 1], [None, None])
    with path.applied(nn.Identity(), None):
        dropped = functional.dropout(torch.ones(101, 99), 0.25)

    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)


def prepared(tmp_path, model_type, task, **options):
    model = tiny.save_model(tmp_path / "model", model_type, task, **tiny.own_dropout(model_type))
    rows = tiny.id_rows(task)
    job = job_for(**reference.OPTIONS, model=model, task=task, train_file=rows, **options)
    return job, build_model(job.model_spec, "fp32", CPU)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "task", "options"),
    [
        ("bart", "seq2seq", {}),
        ("bert", "masked-lm", {}),
        ("roberta", "token-classification", {}),
        ("distilbert", "classification", {}),
        ("gpt2", "classification", {}),
        ("deberta-v2", "classification", {}),
        ("gpt2", "causal-lm", {"packing": True, "max_length": 48}),
        ("llama", "causal-lm", {"lora_r": 2, "lora_dropout": 0.3}),
    ],
)
def test_a_tasks_loss_is_the_same_padded_unpadded_and_in_parts(tmp_path, model_type, task, options):
    job, model = prepared(tmp_path, model_type, task, **options)
    setup = setup_for(model, job.task, DeviceKind.local(False), "fp32", job.plan.layout)
    verified = verified_fast_paths(setup, ALONE)
    assert PerExampleDropout in verified
    assert (verified.as_json()["unpadded"] is True) == (model_type != "deberta-v2")
    padded = verified.without("unpadded", "").without("skip_unread_tokens", "").without("packed_rows", "")
    examples = [Example(job.stores["train"][index], (0, 0, index)) for index in range(3)]

    def loss(paths, *positions):
        own, part = job.task.using(paths), [examples[position] for position in positions]
        batch = own.collate(part)
        paths.get(PerExampleDropout).begin(0, positions, part, batch)
        with paths.applied(model.train()), torch.no_grad():
            return own.loss(model, batch)[0].item()

    whole = loss(verified, 0, 1, 2)
    assert whole == pytest.approx(loss(verified, 2, 0) + loss(verified, 1), rel=1e-6)
    assert whole == pytest.approx(loss(padded, 1, 0) + loss(padded, 2), rel=1e-6)


@pytest.mark.slow
def test_a_model_whose_examples_are_not_its_first_dimension_keeps_torchs_masks_and_says_so(tmp_path):
    job, model = prepared(tmp_path, "xlnet", "classification")
    setup = setup_for(model, job.task, DeviceKind.local(False), "fp32", job.plan.layout)
    paths = verified_fast_paths(setup, ALONE)

    assert PerExampleDropout not in paths
    assert "depend on the devices" in paths.notices[-1]


@pytest.mark.parametrize(
    ("is_gpu", "options", "reason"),
    [
        (False, {}, None),
        (True, {}, "without full_determinism"),
        (True, {"full_determinism": True}, None),
        (False, {"compile": True}, "with compile true"),
    ],
)
def test_a_run_says_which_masks_it_draws(is_gpu, options, reason):
    kind = types.SimpleNamespace(is_gpu=is_gpu)
    task = types.SimpleNamespace(fast_path_options=FastPathOptions(**options))
    setup = Setup(nn.Dropout(), kind, "fp32", Layout("ddp", 10), task)
    found = PerExampleDropout().unsupported_reason(setup, FastPaths())

    assert found is None if reason is None else reason in found


def test_the_plan_counts_the_attention_weights_that_per_example_masks_keep_on_a_gpu(tmp_path):
    tokens, dropout = 2048, {"attention_probs_dropout_prob": 0.1}
    tiny.config("bert", max_position_embeddings=tokens, **dropout).save_pretrained(tmp_path)
    options = {"model": tmp_path, "task": "masked-lm", "hardware": "1xA100-80GB", "max_length": tokens}
    fused, exact = (
        abreast.plan(**options, batch_size=1, attn_implementation="sdpa", full_determinism=each)
        for each in (False, True)
    )

    assert exact["memory_bytes"]["activations"] - fused["memory_bytes"]["activations"] > 2 * 4 * tokens**2
