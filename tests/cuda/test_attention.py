"""A GPU's kernels for unpadded attention, against matrix products."""

import random

import pytest
import torch

from abreast.fast_paths.base import FastPaths
from abreast.fast_paths.sequence_bounds import AttentionOptions, GridPacking, SequenceBounds, grid_width
from abreast.fast_paths.varlen_attention import reference_attention, varlen_attention

LENGTHS, KEY_LENGTHS = [70, 3, 0, 9, 31, 1, 33, 2], [5, 40, 0, 1, 7, 22, 2, 9]


def leaves(lengths, key_lengths, dtype, key_heads=2):
    torch.manual_seed(0)
    shapes = (sum(lengths), 4), (sum(key_lengths), key_heads), (sum(key_lengths), key_heads)
    return [torch.randn(1, *each, 16, device="cuda", dtype=dtype, requires_grad=True) for each in shapes]


def with_gradients(states, inputs):
    return [each.float() for each in (states, *torch.autograd.grad(states.float().sin().sum(), inputs))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", ["self", "causal", "cross", "bias"])
def test_the_grid_attends_as_each_sequence_does_alone(kind, dtype):
    bounds = SequenceBounds.of(LENGTHS, "cuda")
    key_bounds = SequenceBounds.of(KEY_LENGTHS, "cuda") if kind == "cross" else bounds
    inputs, bias = leaves(LENGTHS, key_bounds.lengths, dtype), None
    trained = list(inputs)
    if kind == "bias":
        trained.append(bias := torch.randn(1, 4, 70, 70, device="cuda", dtype=dtype, requires_grad=True))
    results = []
    # A rate that drops nothing still takes the kernel for dropout.
    options = AttentionOptions(kind == "causal", dropout=1e-12, scale=0.3)
    for attend in (lambda *given: varlen_attention(*given, has_flash=False), reference_attention):
        results.append(with_gradients(attend(inputs, bounds, key_bounds, bias, options), trained))
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("causal", [False, True])
def test_without_flash_the_backward_pass_draws_the_dropout_masks_of_the_forward_pass(causal):
    bounds, inputs = SequenceBounds.of(LENGTHS, "cuda"), leaves(LENGTHS, LENGTHS, torch.float32)
    states = varlen_attention(inputs, bounds, bounds, None, AttentionOptions(causal, 0.3), has_flash=False)
    (for_values,) = torch.autograd.grad(states, inputs[2], states.detach())
    # The result is linear in the values, so these agree only if the masks do.
    assert (for_values * inputs[2]).sum().item() == pytest.approx(states.square().sum().item(), rel=1e-4)


def test_a_row_may_be_shorter_than_the_longest_example_of_its_run():
    bounds, inputs = SequenceBounds.of([5, 9], "cuda"), leaves([5, 9], [5, 9], torch.float32)
    of_bucket, options = bounds._replace(longest=512, lengths=None), AttentionOptions(True, scale=0.3)
    torch.testing.assert_close(
        with_gradients(
            varlen_attention(inputs, of_bucket, of_bucket, None, options, has_flash=False), inputs
        ),
        with_gradients(reference_attention(inputs, bounds, bounds, None, options), inputs),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_grid_of_long_tailed_lengths_is_mostly_full(seed):
    draw = random.Random(seed)
    lengths = [min(1024, 1 + int(draw.lognormvariate(4, 1.2))) for _ in range(64)]
    grid = GridPacking.of([lengths], [grid_width(max(lengths))]).grid(0)
    assert grid.owners.flatten()[grid.slots].bincount().tolist() == lengths
    assert len(grid.owners) <= 1.2 * sum(lengths) / grid.owners.shape[1] + 1


def test_steps_avoid_cudnns_attention_and_leave_the_users_setting():
    with FastPaths().applied(torch.nn.Identity()):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
