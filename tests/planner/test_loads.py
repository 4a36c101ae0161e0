"""A plan for a GPU follows the data's lengths and the card's kernels, also on a machine that has no GPU."""

import numpy as np
import pytest
from support import tiny

import abreast
from abreast.fast_paths.repeated_key_heads import RepeatedKeyHeads
from abreast.fast_paths.unpadded import Unpadded
from abreast.planner.loads import GRID_SLOTS, PADDED_TOKENS, SEQUENCES, TOKENS, LengthSample, fullest, load_of

pytestmark = pytest.mark.slow

HEADS, WIDTH, LONGEST = 2, 64, 1024


def test_a_load_counts_each_side():
    lengths = np.array([[100, 10], [20, 30], [20, 2]])
    load = load_of(lengths, lengths.max(0), has_grid=True)
    assert load[[TOKENS, SEQUENCES, PADDED_TOKENS]].tolist() == [[140, 42], [3, 3], [300, 90]]
    assert load[GRID_SLOTS].tolist() == [2 * 112, 2 * 32]


def test_an_encoder_and_its_decoder_are_not_both_given_the_whole_budget():
    inputs, answers, longest = (
        load_of(np.array(each), np.max(each, 0), has_grid=False)
        for each in ([[45, 5]] * 2, [[5, 20]] * 4, [[80, 20]])
    )
    bounds = fullest(np.stack([inputs, answers]), longest)
    assert bounds[:, TOKENS].tolist() == [[80, 20], [90, 10], [20, 80]]
    assert (bounds[:, SEQUENCES] == 4).all()


def test_the_sequences_of_a_packed_row_count_and_graphs_add_dummies():
    sample = LengthSample(None, {"input_ids": range(64), "lengths": [40, 20, 4]}, has_decoder=False)
    eager, replayed = (sample.loads(128, 2, 1, has_grid=False, replayed=each) for each in (False, True))
    assert eager[:, SEQUENCES, 0].tolist() == [6]
    assert replayed[:, SEQUENCES, 0].tolist() == [6 + 4]


@pytest.fixture(scope="module")
def activations(tmp_path_factory):
    shape = {"hidden_size": HEADS * WIDTH, "head_dim": WIDTH, "max_position_embeddings": LONGEST}
    model = tiny.save_model(tmp_path_factory.mktemp("llama"), "llama", "causal-lm", **shape)

    def planned(hardware, lengths):
        rows = [{"input_ids": [9] * length} for length in lengths]
        options = {"batch_size": len(rows), "micro_batch_tokens": sum(lengths), "cuda_graphs": False}
        plan = abreast.plan(model=model, train_file=rows, hardware=hardware, max_length=LONGEST, **options)
        return plan["memory_bytes"]["activations"]

    return planned


@pytest.mark.parametrize(("hardware", "room"), [("1xT4", LONGEST), ("1xH100", 128)])
def test_short_examples_beside_a_long_one_cost_attention_s_workspace(activations, hardware, room):
    even, long_tailed = (activations(hardware, each) for each in ([LONGEST] * 2, [LONGEST] + [8] * 128))
    # The peak of even lengths lies outside attention, and hides a part of it.
    assert 0.6 < (long_tailed - even) / (4 * 127 * room * HEADS * WIDTH) < 1.1


def test_grouped_heads_that_are_not_repeated_keep_their_scores_on_a_t4(activations, monkeypatch):
    monkeypatch.setattr(Unpadded, "unsupported_reason", lambda *_: "the test rules it out")
    repeated = activations("1xT4", [LONGEST])
    monkeypatch.setattr(RepeatedKeyHeads, "unsupported_reason", lambda *_: "the test rules it out")
    scores = 4 * HEADS * LONGEST**2
    assert activations("1xT4", [LONGEST]) > repeated + 2 * scores
    assert activations("1xH100", [LONGEST]) < repeated + scores / 4
