"""Traces and passed trials are remembered, and shared among ranks, only where that cannot change a result."""

import dataclasses
import gzip
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support import tiny
from torch import nn
from transformers.models.llama import modeling_llama

from abreast.cluster.devices import DeviceKind
from abreast.data import memo
from abreast.fast_paths import choose, setup_key
from abreast.fast_paths.base import FastPaths
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.fast_paths.compiled import Compiled
from abreast.fast_paths.cuda_graphs import CudaGraphs
from abreast.fast_paths.known_passes import KnownPasses
from abreast.fast_paths.padded_batches import PaddedBatches
from abreast.fast_paths.repeated_blocks import block_kinds, skipping_repeats
from abreast.fast_paths.trial import Mismatch
from abreast.fast_paths.unpadded import Unpadded
from abreast.models.loading import build_model
from abreast.parallel.blocks import find_blocks
from abreast.parallel.layout import Layout
from abreast.planner import dry_run
from abreast.planner.workload import setup_for

CPU = torch.device("cpu")
ALONE = SimpleNamespace(rank=0, device=CPU, all_gather_object=lambda value: [value])
WHOLE_MODEL = {"padded_batches", "standard_loss", "skip_attention_mask", "chunked_loss", "unpadded"}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.delenv("ABREAST_RECHECK")
    monkeypatch.setenv("ABREAST_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def setup(job):
    def build(model_type="llama", **options):
        prepared = job(model_type, "causal-lm", tiny.id_rows("causal-lm", 6), **options)
        model = build_model(prepared.model_spec, "fp32", CPU)
        return setup_for(model, prepared.task, DeviceKind.local(False), "fp32", Layout("ddp", 64))

    return build


@pytest.fixture
def tried(monkeypatch):
    """The names of the trials that have run."""
    names, attempt = [], choose._try
    monkeypatch.setattr(choose, "_try", lambda *given: names.append(given[1].name) or attempt(*given))
    return names


@pytest.mark.parametrize("options", [{}, {"lora_r": 2}], ids=str)
def test_a_second_start_tries_only_the_small_kernels(setup, tried, options):
    first = choose.verified_fast_paths(setup(**options), ALONE)
    before, tried[:] = set(tried), []
    again = setup(learning_rate=0.1, output_dir="elsewhere", **options)
    assert choose.verified_fast_paths(again, ALONE) == first
    assert before >= WHOLE_MODEL
    assert set(tried) == {path.name for path in choose.ALL_PATHS if not path.needs_task} & before


def test_a_fitted_transform_is_fitted_again(setup, tried):
    first, second = (choose.verified_fast_paths(setup("cohere"), ALONE).get(ChunkedLoss) for _ in range(2))
    assert first == second
    assert first.transform.scale != 1
    assert (tried.count("chunked_loss"), tried.count("unpadded")) == (2, 1)


def test_a_failure_is_not_remembered(setup, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr("abreast.fast_paths.unpadded.verify_kernel", out_of_memory)
        assert Unpadded not in choose.verified_fast_paths(setup(), ALONE)
    assert Unpadded in choose.verified_fast_paths(setup(), ALONE)


def test_a_pass_holds_what_it_measured_and_only_after_the_same_paths(setup):
    same, left = setup(), PaddedBatches(side="left")
    known = KnownPasses(same, ALONE)
    known.outcome(PaddedBatches(), FastPaths(), lambda *_: left)
    for timed in (Compiled(), CudaGraphs()):
        known.outcome(timed, FastPaths(), lambda path, _: path)
    known.save()

    def recalled(path, earlier):
        return KnownPasses(same, ALONE).outcome(path, earlier, lambda *_: "tried")

    assert recalled(PaddedBatches(), FastPaths()) == left
    assert recalled(PaddedBatches(), FastPaths().using(Unpadded())) == "tried"
    assert recalled(Compiled(), FastPaths()) == recalled(CudaGraphs(), FastPaths()) == "tried"


def first_norm(setup):
    return setup.model.model.layers[0].input_layernorm


def with_settings(setup, **changes):
    setup.task.settings = setup.task.settings.model_copy(update=changes)


CHANGES = {
    "precision": lambda s, _: dataclasses.replace(s, precision="bf16"),
    "layout": lambda s, _: dataclasses.replace(s, layout=Layout("ddp", 65)),
    "card": lambda s, _: dataclasses.replace(s, kind=DeviceKind("T4", True, False)),
    "option": lambda s, _: with_settings(s, full_determinism=True),
    "config": lambda s, _: setattr(s.model.config, "sliding_window", 4),
    "attention": lambda s, _: s.model.set_attn_implementation("eager"),
    "layer": lambda s, _: setattr(first_norm(s), "variance_epsilon", 0.1),
    "structure": lambda s, _: s.model.model.layers.pop(1),
    "trainable set": lambda s, _: first_norm(s).requires_grad_(False),
    "vector": lambda s, _: first_norm(s).weight.data[-1].add_(1),
    "matrix": lambda s, _: s.model.lm_head.weight.data.mul_(2),
    "buffer": lambda s, _: s.model.model.rotary_emb.inv_freq[-1].add_(1),
    "longest example": lambda s, _: setattr(s.task, "longest_stored", 1000),
    "release": lambda _, patch: patch.setattr(setup_key, "_releases", lambda: ["another"]),
    "variable": lambda _, patch: patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2"),
    "switch": lambda _, patch: patch.setattr(torch.backends.mkldnn, "enabled", False),
}


def test_the_key_changes_with_whatever_can_change_an_outcome(setup):
    keys = {"none": setup_key.setup_key(setup())}
    for name, change in CHANGES.items():
        with pytest.MonkeyPatch.context() as patch:
            changed = change(fresh := setup(), patch)
            keys[name] = setup_key.setup_key(changed if type(changed) is type(fresh) else fresh)
    assert all(keys.values())
    assert len(set(keys.values())) == len(keys), keys


KEY_OF_FOLDER = """
import transformers
from abreast.cluster.devices import DeviceKind
from abreast.fast_paths.setup_key import setup_key
from abreast.parallel.layout import Layout
from abreast.planner.workload import setup_for
from abreast.tasks.causal_lm import CausalLMObjective

model = transformers.AutoModelForCausalLM.from_pretrained({!r})
task = CausalLMObjective(model.config)
print(setup_key(setup_for(model, task, DeviceKind.local(False), "fp32", Layout("ddp", 64))))
"""


@pytest.mark.real_starts
def test_another_process_finds_the_same_key(model_folder):
    program = KEY_OF_FOLDER.format(str(model_folder("llama", "causal-lm")))
    one, other = (  # neither is this process, whose switches earlier tests may have set
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": salt}, text=True, timeout=120
        )
        for salt in "78"
    )
    assert one == other != "None\n"


class OwnLayer(nn.Identity):
    pass


def own(*_, **__):
    pass


OWN_CODE = {
    "loss": lambda s, patch: patch.setitem(vars(s), "runs_user_code", True),
    "layer": lambda s, patch: patch.setattr(s.model.model.layers[0].mlp, "act_fn", OwnLayer()),
    "hook": lambda s, patch: patch.setitem(first_norm(s)._forward_hooks, 0, own),
    "global hook": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, 0, own),
    "forward": lambda s, patch: patch.setitem(vars(first_norm(s)), "forward", own),
    "patched class": lambda _, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", own),
    "patched module": lambda _, patch: patch.setattr(modeling_llama, "apply_rotary_pos_emb", own),
    "patched torch": lambda _, patch: patch.setattr(nn.functional, "scaled_dot_product_attention", own),
    "attention": lambda _, patch: patch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", own),
    "task": lambda s, patch: patch.setitem(vars(s.task), "loss", own),
    "recheck": lambda _, patch: patch.setenv("ABREAST_RECHECK", "1"),
}


def test_the_users_own_code_has_no_key(setup):
    same = setup()
    for name, change in OWN_CODE.items():
        assert setup_key.setup_key(same)
        with pytest.MonkeyPatch.context() as patch:
            change(same, patch)
            assert setup_key.setup_key(same) is None, name


def on_ranks(work, count):
    """Run `work(ranks)` in a thread for each rank. They take turns, since trials change global state."""
    slots, barrier, turn = [None] * count, threading.Barrier(count, timeout=20), threading.Lock()

    def run(rank):
        def gather(value):
            slots[rank] = value
            turn.release()
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            turn.acquire()
            return gathered

        with turn:
            return work(SimpleNamespace(rank=rank, device=CPU, all_gather_object=gather))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_ranks_that_are_alike_share_out_the_trials(setup, tried):
    setups = [setup(), setup(), setup()]
    first_norm(setups[2]).register_forward_hook(own)
    first, *others = on_ranks(lambda ranks: choose.verified_fast_paths(setups[ranks.rank], ranks), 3)
    assert others == [first, first]
    assert {tried.count(name) for name in WHOLE_MODEL} == {2}  # once by the pair, and once by the third
    assert tried.count("in_place_embeddings") == 3


def test_a_shared_trial_that_fails_is_off_on_every_rank(setup, monkeypatch):
    def mismatch(*_):
        raise Mismatch("nonsense")

    monkeypatch.setattr("abreast.fast_paths.unpadded.verify_kernel", mismatch)
    setups = [setup(), setup()]
    for paths in on_ranks(lambda ranks: choose.verified_fast_paths(setups[ranks.rank], ranks), 2):
        assert (paths.as_json()["unpadded"], len(paths.notices)) == ("its trial gave nonsense", 1)


def test_ranks_with_different_caches_agree(setup, tried, monkeypatch, cache):
    alone, setups = choose.verified_fast_paths(setup(), ALONE), [setup(), setup()]
    tried.clear()

    def work(ranks):
        monkeypatch.setenv("ABREAST_CACHE", str(cache if ranks.rank else cache / "empty"))
        return choose.verified_fast_paths(setups[ranks.rank], ranks)

    assert on_ranks(work, 2) == [alone, alone]
    assert WHOLE_MODEL.isdisjoint(tried)


def test_a_trace_is_remembered_but_not_the_memory_that_is_free(job, monkeypatch):
    timelines, trace = [], dry_run._trace
    monkeypatch.setattr(dry_run, "_trace", lambda *given: timelines.append(trace(*given)) or timelines[-1])

    def plan(**options):
        return job("bert", "classification", tiny.id_rows("classification", 6), **options).plan

    first, second = plan(), plan(memory_limit="3GiB")
    assert (len(timelines), second.hardware.capacity_bytes) == (1, 3 * 2**30)
    assert (first.layout, first.memory.activations) == (second.layout, second.memory.activations)
    stored = json.loads(json.dumps(timelines[0].as_json()))
    np.testing.assert_equal(vars(dry_run.Timeline.from_json(stored)), vars(timelines[0]))
    plan(activation_checkpointing=True)
    assert len(timelines) == 2


def test_a_damaged_file_is_as_good_as_none(cache):
    memo.remember("topic", "key", {"a": 1})
    file = cache / "topic" / "key.json.gz"
    whole = file.read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole)))
    foreign = (gzip.compress(text) for text in (b"\xff", b"1", b"[]", b'["another key", 2]'))
    for content in (*flipped, *foreign, *(whole[:at] for at in range(len(whole)))):
        file.write_bytes(content)
        assert memo.recall("topic", "key") in (None, {"a": 1})
    memo.remember("topic", "key", 3)
    assert memo.recall("topic", "key") == 3


def test_a_cache_that_cannot_be_written_costs_only_time(setup, cache):
    (cache / "traces").touch()
    (cache / "trials").touch()
    assert Unpadded in choose.verified_fast_paths(setup(), ALONE)


def test_writers_at_once_leave_one_whole_value(cache):
    def write_and_read(number):
        memo.remember("topic", "key", [number] * 1000)
        return len(set(memo.recall("topic", "key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(40))) == {1}
    assert len(list((cache / "topic").iterdir())) == 1


SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("model_type", "changes", "expected"),
    [
        ("llama", {"num_hidden_layers": 9}, [0, 1, 2, 3, 4, 8]),
        (
            "gemma3_text",
            {"num_hidden_layers": 9, "layer_types": [SLIDING] * 7 + [FULL] * 2},
            [*range(5), 7, 8],
        ),
    ],
)
def test_a_training_trial_runs_five_blocks_of_each_kind_and_the_last(model_type, changes, expected):
    model = transformers.AutoModelForCausalLM.from_config(tiny.config(model_type, **changes))
    with skipping_repeats(block_kinds(model)):
        model(torch.tensor([[7, 8, 9]]), use_cache=False).logits.sum().backward()
    blocks = find_blocks(model)
    assert [at for at, block in enumerate(blocks) if next(block.parameters()).grad is not None] == expected
    assert not any("forward" in vars(block) for block in blocks)
