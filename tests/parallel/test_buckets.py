"""How ZeRO-1 divides the weights of models of real sizes among the ranks, and cuts them into buckets."""

from types import SimpleNamespace

import pytest
import torch

from abreast.parallel.buckets import Bucket, assign_owners, cut_into_buckets

DECODERS = {
    "135M": (49152, 576, 192, 1536, 30, True),
    "0.5B": (151936, 896, 128, 4864, 24, True),
    "8B": (128256, 4096, 1024, 14336, 32, False),
}


def decoder(vocabulary, width, keys, inner, layers, is_tied):
    block = [(width, width), (keys, width), (keys, width), (width, width), *[(inner, width)] * 3]
    shapes = [(vocabulary, width), *[*block, (width,), (width,)] * layers, (width,)]
    return [torch.empty(shape, device="meta") for shape in shapes + shapes[:1] * (not is_tied)]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 64])
@pytest.mark.parametrize("name", DECODERS)
def test_a_few_buckets_move_about_what_an_all_reduce_does(name, ranks):
    weights, loads = decoder(*DECODERS[name]), [0] * ranks
    owners, total = assign_owners(weights, loads), sum(weight.nbytes for weight in weights)
    layout = cut_into_buckets(weights, owners, ranks)
    buckets = [Bucket(parts, SimpleNamespace(rank=0, device="meta")) for parts in layout]
    # The busiest link of a ring carries all parts but one.
    moved = sum(each.buffer.nbytes - min(part.nbytes for part in each._parts) for each in buckets)

    placed = [(id(each), rank) for parts in layout for rank, part in enumerate(parts) for each in part]
    assert sorted(placed) == sorted((id(weight), owners[weight]) for weight in weights)
    assert max(loads) <= 1.05 * max(total / ranks, weights[0].nbytes)
    assert 2 <= len(buckets) <= 16
    assert weights[0] in buckets[-1].gradients
    assert sum(each.buffer.nbytes for each in buckets) <= 1.016 * total
    assert moved <= (1.02 if ranks == 2 else 1.1) * total * (ranks - 1) / ranks


def test_gradients_are_aligned_views_that_are_laid_out_as_their_weights():
    weights = [torch.ones(3), torch.ones(2, 5).t(), torch.ones(()), torch.ones(0)]
    weights += [
        torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last),
        torch.ones(3, dtype=torch.cfloat),
    ]
    layout = cut_into_buckets(weights, assign_owners(weights, [0, 0]), 2)
    buckets = [Bucket(parts, SimpleNamespace(rank=0, device="cpu")) for parts in layout]
    gradients = {weight: view for each in buckets for weight, view in each.gradients.items()}
    for weight in weights:
        gradient = gradients[weight].add_(weight)
        assert (gradient.dtype, gradient.stride()) == (weight.dtype, weight.stride())
        assert gradient.data_ptr() % 16 == 0
    assert [each.buffer.sum().item() for each in buckets] == [3, 3 + 10 + 1 + 24]
    assert all(each.buffer.max() == 1 for each in buckets)
