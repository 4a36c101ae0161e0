"""One pass on fake tensors predicts real passes of any size. This also guards our use of private torch."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import tiny
from support.running import job_for

from abreast.cluster.devices import DeviceKind
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.choose import expected_fast_paths, verified_fast_paths
from abreast.models.loading import build_meta_model, build_model
from abreast.parallel.layout import Layout
from abreast.planner.dry_run import AllocationRecorder, trace
from abreast.planner.workload import setup_for

pytestmark = pytest.mark.slow

CPU, GPU = DeviceKind("CPU", False, False), DeviceKind("GPU", True, True)


def prepared(folder, model_type, task, **config):
    job = job_for(
        model=tiny.save_model(folder, model_type, task, **config), train_file=tiny.id_rows(task), task=task
    )
    return job, job.task.longest(48, 12)


def predicted(job, example, kind=CPU, precision="fp32", checkpointing=False, strategy="ddp"):
    model = build_meta_model(job.model_spec, precision)
    setup = setup_for(model, job.task, kind, precision, Layout(strategy, 640, checkpointing))
    return trace(setup, expected_fast_paths(setup), example)


@pytest.mark.parametrize(
    ("model_type", "task"),
    [
        ("t5", "seq2seq"),
        ("bart", "seq2seq"),
        ("llama", "causal-lm"),
        ("mixtral", "causal-lm"),
        ("bert", "masked-lm"),
        ("xlnet", "permutation-lm"),
        ("distilbert", "classification"),
    ],
)
def test_the_peak_is_that_of_a_real_pass(tmp_path, model_type, task):
    job, example = prepared(tmp_path, model_type, task)
    timeline = predicted(job, example)
    model = build_model(job.model_spec, "fp32", torch.device("cpu"))
    alone = SimpleNamespace(rank=0, device=torch.device("cpu"), all_gather_object=lambda value: [value])
    paths = verified_fast_paths(setup_for(model, job.task, CPU, "fp32", Layout("ddp", 640)), alone)
    task = job.task.using(paths.without("shared_prefixes", "the copies below stand for different examples"))
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for rows in (4, 32):
        batch = task.collate([example] * (rows - 1) + [job.task.longest(40, 12)])
        accumulator = GradientAccumulator(lambda weight: None, keeps_casts=True)
        with paths.applied(model.train(), accumulator), AllocationRecorder() as recorder:
            with accumulator.computing_loss():
                loss, _ = task.training_loss(model, batch)
            loss.backward()
        assert timeline.peak(rows) == pytest.approx(
            np.cumsum([size for size, _ in recorder.events]).max(), rel=0.1
        )


def test_a_gpu_keeps_no_table_of_attention_scores_and_checkpointing_keeps_less_still(tmp_path):
    job, example = prepared(tmp_path, "gpt2", "causal-lm", attn_pdrop=0.1, n_layer=6)
    on_cpu, on_gpu = (predicted(job, example, kind).peak(8) for kind in (CPU, GPU))
    scores = 6 * 8 * 2 * 48 * 48 * 4

    assert on_cpu - on_gpu > 2 * scores
    assert predicted(job, example, GPU, "bf16", checkpointing=True).peak(8) < on_gpu / 3


def test_logits_stop_growing_at_a_chunk(tmp_path):
    job, example = prepared(tmp_path, "llama", "causal-lm", vocab_size=2**17)
    timeline = predicted(job, example)
    unchunked = replace(timeline, examples_per_chunk=64)
    assert timeline.peak(64) < 4 * 4 * CPU.logits_per_chunk < unchunked.peak(64) / 10


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_no_block_is_in_hand_between_the_decoder_and_the_encoder(tmp_path, model_type):
    job, example = prepared(tmp_path, model_type, "seq2seq")
    timeline = predicted(job, example, strategy="fsdp")
    between = timeline.blocks[len(timeline.blocks) // 2 - 1].stop + 1
    held = np.zeros_like(timeline.fixed)
    held[between] = 1000
    spiked = replace(timeline, fixed=held)

    assert spiked.peak(0, more_in_a_block=100, more_among_blocks=10) == 1010
    assert spiked.peak(0, more_in_a_block=2000, more_among_blocks=10) == 2010
