"""A mirrored tensor answers from the host's copy while that is right, and is otherwise a plain tensor."""

import copy
import pickle

import pytest
import torch

from abreast.cluster.mirrored import Mirrored


def at_odds():
    """The copies differ, so that an answer shows which was read."""
    return Mirrored.of(torch.zeros(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.long))


def test_a_question_is_answered_by_the_host_and_a_value_by_the_device():
    mask = at_odds().to(device="cpu", dtype=torch.bool).view(2, -1)[:, :2]
    assert mask.all()
    assert mask.sum() == mask.numel()
    assert mask.sum().item() == 0
    assert not (mask == torch.ones(2, 2)).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda mask: mask.zero_(),
        lambda mask: mask.__setitem__(0, 0),
        lambda mask: mask.flatten().mul_(0),
        lambda mask: mask[0].zero_(),
    ],
)
def test_after_a_change_in_place_the_device_answers(change):
    mask = at_odds()
    row = mask[1]
    change(mask)
    assert not mask.all()
    assert not row.all()


def test_other_operations_give_plain_tensors():
    mask = at_odds()
    results = [mask * 2, mask.to(torch.float32), torch.cat([mask, mask]), torch.ones(3)[mask]]
    results += [copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))]
    assert {type(each) for each in results} == {torch.Tensor}


def test_a_compiled_function_takes_it_whole():
    def masked(states, mask):
        return states * mask[:, :, None].to(states.dtype) + mask.sum() + mask.shape[1]

    compiled, states = torch.compile(masked, backend="aot_eager", fullgraph=True), torch.ones(2, 3, 4)
    for mask in (torch.eye(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.long)):
        assert torch.equal(compiled(states, Mirrored.of(mask, mask.clone())), masked(states, mask))
