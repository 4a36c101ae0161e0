"""A run's warnings reach its summary, its log and its report."""

import html
import json

import pytest
import transformers
from support import tiny
from support import trainer_scripts as scripts
from support.running import on_ranks

import abreast
from abreast.diagnosis.lines import lines_to_read
from abreast.reporting.warning_log import WarningLog


def assert_everywhere(folder, *words):
    warnings = json.loads((folder / "summary.json").read_text())["warnings"]
    log, page = (folder / "logs/rank-0.log").read_text(), html.unescape((folder / "report.html").read_text())
    assert all(any(word in warning for warning in warnings) for word in words), warnings
    assert all(log.count(warning) == 1 and warning in page for warning in warnings)


def test_a_resumed_run_keeps_its_warnings_and_a_new_one_does_not(tmp_path):
    def attempt(*texts, is_resumed):
        log = WarningLog()
        log.add(texts[0])
        log.keep_in(tmp_path, ["open-sesame-1234"], is_resumed=is_resumed)
        log.add(*texts[1:])
        return log.texts

    assert attempt("key open-sesame-1234", "two\nlines", is_resumed=False) == ["key ***", "two lines"]
    assert attempt("two lines", "later", is_resumed=True) == ["key ***", "two lines", "later"]
    assert attempt("anew", is_resumed=False) == attempt("anew", is_resumed=True) == ["anew"]
    assert "sesame" not in (tmp_path / "logs/rank-0.log").read_text()


def test_a_file_of_the_users_in_the_place_of_the_log_is_left_alone(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/rank-0.log").write_text("mine")
    log = WarningLog()
    log.keep_in(tmp_path, [], is_resumed=True)
    log.add("kept")
    assert (log.texts, (tmp_path / "logs/rank-0.log").read_text()) == (["kept"], "mine")


def test_a_diagnosis_passes_over_an_error_that_a_warning_quotes(tmp_path):
    log = WarningLog()
    log.keep_in(tmp_path, [], is_resumed=False)
    log.add("A trial raised RuntimeError: CUDA out of memory.")
    assert list(lines_to_read([(tmp_path / "logs/rank-0.log").read_bytes()], None)) == []


@pytest.mark.slow
def test_the_warnings_of_the_options_the_data_and_the_workers_are_kept(tmp_path):
    rows = [{"text": "w1 w2 w3 w4 w5"}, {"text": "w1"}]
    summary = abreast.train(
        model=tiny.save_model(tmp_path / "model", "llama", "causal-lm"),
        **{"train_file": rows, "test_file": rows, "max_length": 4, "max_steps": 1, "ray_scope": "all"},
        **{"output_dir": tmp_path / "out", "devices": 1, "use_cpu": True},
    )
    assert_everywhere(tmp_path / "out", "ray_scope", "truncated to max_length 4", "only scored")
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())


def train_with_a_hook(folder):
    """Return the weights that each library gives, under a hook that depends on the gradient's scale."""
    weights = []
    for library, changes in ((abreast, {"save_safetensors": False}), (transformers, {})):
        output = folder / library.__name__
        trainer = scripts.trainer_for(library, scripts.classification, output, max_steps=2, **changes)
        for weight in trainer.model.parameters():
            weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
        trainer.train()
        weights.append(trainer.model.state_dict())
    return weights


@pytest.mark.slow
def test_the_trainer_keeps_its_warnings_and_calls_gradient_hooks_as_transformers_does(tmp_path):
    ours, theirs = on_ranks(1, tmp_path / "logs", train_with_a_hook, tmp_path, use_cpu=True)[0]
    assert max((ours[name] - theirs[name]).abs().max() for name in theirs) < 2e-5
    assert_everywhere(tmp_path / "abreast", "save_safetensors")
