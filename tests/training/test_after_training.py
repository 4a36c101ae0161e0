"""`evaluate` repeats a run's figures, and `predict` agrees with the exported model under transformers."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import tiny
from support.running import _train_all, attempt_for, has_gpus, job_for, on_ranks, read_lines

import abreast
from abreast.cli import main
from abreast.options.resolution import without_training
from abreast.planner.hardware import find_hardware
from abreast.planner.untraced import inference_layout
from abreast.run.inference import prepare_inference, resolve_given, resolve_request
from abreast.run.objects import NO_OBJECTS, UserObjects
from abreast.tasks.base import Evaluation
from abreast.tasks.causal_lm import CausalLM
from abreast.training.inference import infer_on_this_rank
from abreast.training.run_folder import RunFolder

pytestmark = pytest.mark.slow

CLASSES = ["bad", "fair", "good"]
TEXTS = tiny.sentences(7, seed=1)
PREFIX = "w1 w2 "


class Gain(CausalLM):
    """Measures how far the loss has fallen below that of the untrained model."""

    def precompute_reference_outputs(self, engine, examples, needed, file):
        return replace(examples, annotations={"before": np.full(len(examples), engine.evaluate(examples))})

    def evaluate(self, engine, examples, *, predict=False):
        loss = engine.evaluate(examples)
        return Evaluation({"loss": loss, "gain": float(examples[0]["before"]) - loss})


def hits(prediction):
    logits, labels = prediction
    return {"hits": (logits.argmax(-1) == labels).sum(), "eval_spread": logits.std()}


def lengths(prediction):
    return {"rows": len(prediction.predictions), "targets": (prediction.label_ids != -100).sum()}


def labelled(count, seed):
    texts = tiny.sentences(count, seed)
    return [{"review": text, "verdict": CLASSES[number % 3]} for number, text in enumerate(texts)]


def answered(count, seed):
    pairs = zip(tiny.sentences(count, seed), tiny.sentences(count, seed + 9, most=4), strict=True)
    return [{"prompt": prompt, "completion": " " + answer} for prompt, answer in pairs]


def checksums(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds the data, the base models and a finished run of each kind. The training data is then gone."""
    root = tmp_path_factory.mktemp("after")
    bert = tiny.save_model(root / "bert", "bert", "masked-lm", initializer_range=0.5)
    llama = tiny.save_model(root / "llama", "llama", "causal-lm", initializer_range=0.5)
    t5 = tiny.save_model(root / "t5", "t5", "seq2seq")
    tiny.write_jsonl(root / "texts.jsonl", [{"review": text} for text in TEXTS])
    tiny.write_jsonl(root / "prompts.jsonl", [{"prompt": text} for text in TEXTS])
    labels = {
        "model": bert,
        "train_file": tiny.write_jsonl(root / "train-labels.jsonl", labelled(24, 0)),
        "validation_file": tiny.write_jsonl(root / "labels.jsonl", labelled(9, 2)),
        **{"text_column": "review", "target_column": "verdict", "source_prefix": PREFIX, "max_length": 10},
    }
    answers = {
        "train_file": tiny.write_jsonl(root / "train-answers.jsonl", answered(24, 0)),
        "validation_file": tiny.write_jsonl(root / "answers.jsonl", answered(5, 2)),
    }
    generating = {**answers, "predict_with_generate": True, "generation_max_length": 4}
    held_out = tiny.write_jsonl(root / "plain.jsonl", [{"text": text} for text in tiny.sentences(30)])
    cases = {
        "classifier": {**labels, "test_file": str(root / "texts.jsonl")},
        "classifier-lora": {**labels, "lora_r": 2},
        "best": {
            **labels,
            "objects": UserObjects(compute_metrics=hits),
            **{"metric_for_best_model": "spread", "load_best_model_at_end": True, "eval_steps": 1},
        },
        "causal-lora": {**generating, "model": llama, "lora_r": 2},
        "seq2seq": {**generating, "model": t5, "objects": UserObjects(compute_metrics=lengths)},
        "masked": {"model": bert, "train_file": held_out, "validation_split_percentage": 30, "seed": 7},
        "gain": {**answers, "model": llama, "task": f"{__name__}:Gain", "objects": UserObjects(task=Gain)},
        "misnamed": {**labels, "objects": UserObjects(compute_metrics=hits), "metric_for_best_model": "hit"},
        "unpredictable": {
            **{"model": bert, "train_file": held_out, "validation_file": held_out},
            "objects": UserObjects(compute_metrics=hits),
        },
    }
    attempts = {}
    for name, case in cases.items():
        common = {"max_steps": 3, "batch_size": 8, "learning_rate": 0.02, "precision": "fp32"}
        attempt = attempts[name] = attempt_for(job_for(1, output_dir=root / name, **common, **case))
        RunFolder(root / name).begin(
            attempt.record, attempt.job.settings.model_dump(mode="json"), afresh=True
        )
    outcomes = on_ranks(1, root / "logs", _train_all, attempts)[0]
    (root / "errors.json").write_text(json.dumps({name: each.error for name, each in outcomes.items()}))
    for file in root.glob("train-*.jsonl"):
        file.unlink()
    return root


def prepared(split="validation", objects=NO_OBJECTS, devices=2, **options):
    layers = [{"devices": devices, "use_cpu": not has_gpus(devices), **options}]
    request = resolve_request(layers, *resolve_given(layers, split))
    return prepare_inference(request, find_hardware(request.settings), objects)[0]


def infer_all(jobs, scratch):
    results = {}
    for name, job in jobs.items():
        print("case", name, flush=True)
        try:
            results[name] = infer_on_this_rank(job, scratch, lambda event: None)
        except abreast.UsageError as error:
            results[name] = str(error)
    return results


EVALUATIONS = {
    "classifier": ("classifier", "ddp"),
    "classifier/checkpoints/step-3": ("classifier", "fsdp"),
    "classifier-lora": ("classifier-lora", "fsdp"),
    "causal-lora": ("causal-lora", "ddp"),
    "causal-lora/checkpoints/step-3": ("causal-lora", "fsdp"),
    "masked": ("masked", "ddp"),
    "gain": ("gain", "fsdp"),
    "exported": ("classifier-lora", "ddp"),
    "earlier": ("classifier", "ddp"),
}
PREDICTIONS = {
    "classifier": "texts.jsonl",
    "classifier-lora/checkpoints/step-3": "texts.jsonl",
    "causal-lora": "prompts.jsonl",
    "llama": "prompts.jsonl",
}


@pytest.fixture(scope="module")
def results(root):
    before = checksums(root)
    abreast.export(root / "classifier-lora/checkpoints/step-3", root / "exported")
    shutil.copytree(root / "classifier", root / "earlier")
    record = json.loads((root / "earlier/run.json").read_text())
    del record["run"]["recipe"], record["working_folder"]
    (root / "earlier/run.json").write_text(json.dumps(record))
    jobs = {}
    for name, (_, strategy) in EVALUATIONS.items():
        data = {"validation_file": root / "labels.jsonl"} if name == "exported" else {}
        data |= {"task": f"{__name__}:Gain"} if name == "gain" else {}
        jobs["evaluate", name] = prepared(model=root / name, strategy=strategy, **data)
    for name, file in PREDICTIONS.items():
        limit = {"generation_max_length": 4} if name == "llama" else {}
        jobs["predict", name] = prepared("test", model=root / name, test_file=root / file, **limit)
    jobs["best"] = prepared(objects=UserObjects(compute_metrics=hits), model=root / "best")
    jobs["no prefix"] = prepared(model=root / "classifier", source_prefix="")
    jobs["no head"] = prepared(
        "test", model=root / "bert", task="classification", test_file=root / "texts.jsonl"
    )
    results = on_ranks(2, root / "more-logs", infer_all, jobs, root)[0]
    assert before.items() <= checksums(root).items()
    return results


def figures_of(run):
    summary = json.loads((run / "summary.json").read_text())
    return pytest.approx(
        {name: summary[name] for name in summary if name.startswith("eval_")}, rel=1e-5, abs=1e-5
    )


@pytest.mark.parametrize("name", EVALUATIONS)
def test_evaluate_repeats_the_figures_of_the_run(root, results, name):
    assert results["evaluate", name].figures == figures_of(root / EVALUATIONS[name][0])


def test_a_task_annotates_with_the_untrained_model(results):
    assert abs(results["evaluate", "gain"].figures["eval_gain"]) > 1e-3


def test_a_given_option_overrides_that_of_the_run(root, results):
    assert results["no prefix"].figures != figures_of(root / "classifier")


def test_a_head_that_was_never_trained_is_refused(results):
    assert "has no trained weights for" in results["no head"]


@pytest.mark.parametrize("name", PREDICTIONS)
@torch.no_grad()
def test_predict_agrees_with_the_exported_model(root, results, tmp_path, name):
    folder = abreast.export(root / name, tmp_path / "model", merge_lora=True)
    assert not (folder / "adapter_config.json").exists()
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(folder), results["predict", name].rows
    is_classifier = name.startswith("classifier")
    model = tiny.AUTO_CLASSES["classification" if is_classifier else "causal-lm"].from_pretrained(folder)
    assert [row["index"] for row in rows] == list(range(len(TEXTS)))
    for row, text in zip(rows, TEXTS, strict=True):
        if is_classifier:
            inputs = tokenizer(PREFIX + text, truncation=True, max_length=10, return_tensors="pt")
            shares = model(**inputs).logits[0].softmax(0).tolist()
            expected = dict(zip(model.config.id2label.values(), shares, strict=True))
            assert row["scores"] == pytest.approx(expected, abs=1e-5)
            assert row["prediction"] == max(CLASSES, key=expected.get)
        else:
            ids = tokenizer(text, return_tensors="pt").input_ids
            answer = model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
            assert row["prediction"] == tokenizer.decode(answer, skip_special_tokens=True).strip()


def test_the_predictions_of_train_have_the_same_scores(root, results):
    rows = zip(
        read_lines(root / "classifier/predictions.jsonl"), results["predict", "classifier"].rows, strict=True
    )
    for of_train, of_predict in rows:
        assert of_train["scores"] == pytest.approx(of_predict["scores"], abs=1e-5)


def test_compute_metrics_chooses_the_best_model(root, results):
    spreads = {
        line["step"]: line["eval_spread"]
        for line in read_lines(root / "best/metrics.jsonl")
        if "eval_hits" in line
    }
    summary = json.loads((root / "best/summary.json").read_text())
    assert summary["best_step"] == max(spreads, key=spreads.get)
    assert summary["eval_hits"] == pytest.approx(9 * summary["eval_accuracy"])
    assert results["best"].figures == figures_of(root / "best")


def test_compute_metrics_gets_generated_ids_and_padded_labels(root):
    summary = json.loads((root / "seq2seq/summary.json").read_text())
    targets = sum(len(tiny.tokenizer()(row["completion"]).input_ids) for row in answered(5, 2))
    assert (summary["eval_rows"], summary["eval_targets"]) == (5, targets)


def test_compute_metrics_that_cannot_serve_is_refused(root):
    errors = json.loads((root / "errors.json").read_text())
    assert "measures no 'hit'. Did you mean 'hits'?" in errors["misnamed"]
    assert "compute_metrics needs predictions" in errors["unpredictable"]
    assert not (root / "unpredictable/checkpoints/step-3").exists()


def test_train_without_training_evaluates_and_predicts(root, tmp_path, capsys):
    words = ["train", "--do_eval", "--model", root / "classifier", "--test_file", root / "texts.jsonl"]
    words = [*map(str, words), "--output_dir", str(tmp_path), "--devices", "1", "--learning_rate", "1"]
    assert main(words) == 0
    printed = capsys.readouterr().out
    assert "eval_accuracy" in printed
    assert "learning_rate: no effect" in printed
    assert [file.name for file in tmp_path.glob("[!.]*")] == ["predictions.jsonl"]
    expected = [row["prediction"] for row in read_lines(root / "classifier/predictions.jsonl")]
    assert [row["prediction"] for row in read_lines(tmp_path / "predictions.jsonl")] == expected
    assert main(words) == 2
    assert "add --overwrite_output_dir" in capsys.readouterr().err


def test_evaluate_prints_nothing_but_json(root, results, monkeypatch, capsys):
    monkeypatch.setattr("abreast.run.inference.run_workers", lambda *_, **__: [results["evaluate", "masked"]])
    assert main(["evaluate", "--model", str(root / "masked"), "--devices", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == figures_of(root / "masked")


@pytest.mark.parametrize(
    ("options", "trains"),
    [
        ({"do_eval": True}, False),
        ({"--do-train": "false", "train_file": "a.csv"}, False),
        ({"do_eval": True, "dataset_name": "a"}, True),
        ({"do_eval": True, "do_train": True}, True),
        ({"validation_file": "a.csv"}, True),
    ],
)
def test_which_requests_train(options, trains):
    assert (without_training([options]) is None) == trains


def test_export_casts_the_weights(root, tmp_path):
    assert main(["export", str(root / "seq2seq"), "--output_dir", str(tmp_path), "--save_dtype", "bf16"]) == 0
    exported, saved = (
        transformers.AutoModelForSeq2SeqLM.from_pretrained(each) for each in (tmp_path, root / "seq2seq")
    )
    assert exported.dtype == torch.bfloat16
    assert exported.shared.weight.equal(saved.shared.weight.bfloat16())


def test_an_adapter_without_its_run_is_merged_alike(root, tmp_path):
    abreast.export(root / "classifier-lora", tmp_path / "adapter")
    (tmp_path / "adapter/trained_with.json").unlink()
    folders = [
        abreast.export(source, tmp_path / str(number), merge_lora=True) / "model.safetensors"
        for number, source in enumerate([tmp_path / "adapter", root / "classifier-lora"])
    ]
    assert folders[0].read_bytes() == folders[1].read_bytes()


def test_a_checkpoint_of_the_first_format_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "fixtures/format-1")
    folders = abreast.export("run/checkpoints/step-4", tmp_path), "model"
    trained, base = (
        transformers.AutoModelForCausalLM.from_pretrained(each).lm_head.weight for each in folders
    )
    assert 0 < (trained - base).abs().max() < 0.01


def test_weights_are_sharded_only_if_they_must_be(root):
    job = prepared(model=root / "causal-lora")
    config = tiny.config("llama", num_hidden_layers=40)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    size, settings = sum(weight.nbytes for weight in model.parameters()), job.task.settings

    def strategy(capacity):
        hardware = replace(find_hardware(settings), capacity_bytes=int(capacity))
        return inference_layout(model, settings, hardware)[0].strategy

    assert (strategy(1.5 * size), strategy(size)) == ("ddp", "fsdp")
    with pytest.raises(abreast.UsageError, match="does not fit"):
        strategy(size / 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict --model classifier --output_dir classifier --overwrite_output_dir", "belongs to the run"),
        ("predict --model masked --output_dir new", "give --test_file"),
        ("predict --model classifier", "No output_dir"),
        ("evaluate --model llama", "give --validation_file"),
        ("evaluate --model misnamed", "has not finished"),
        ("evaluate --model best/checkpoints", "holds several checkpoints"),
        ("evaluate --model bert --validation_file labels.jsonl --target_column verdict", "has the classes"),
        ("train --do_train false --model classifier", "nothing to do"),
        ("export classifier --output_dir masked --overwrite_output_dir", "belongs to a run"),
        (
            "export classifier --output_dir masked/checkpoints/step-3 --overwrite_output_dir",
            "belongs to a run",
        ),
        ("export causal-lora --output_dir llama --overwrite_output_dir", "holds the base model"),
        ("export classifier --output_dir t5", "holds other files"),
    ],
)
def test_refusals(root, monkeypatch, capsys, line, message):
    monkeypatch.chdir(root)
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err
    assert not (root / "new").exists()


def test_an_unknown_or_changed_base_is_refused(root, tmp_path):
    shutil.copytree(root / "gain", tmp_path / "gain", ignore=shutil.ignore_patterns("run.json"))
    data = {"validation_file": root / "answers.jsonl", "task": f"{__name__}:Gain"}
    with pytest.raises(abreast.UsageError, match=r"Gain needs the model that .* was trained from"):
        prepared(model=tmp_path / "gain", **data)
    record = json.loads((root / "gain/run.json").read_text())
    record["run"]["recipe"]["settings"]["model"] = str(root / "t5")
    (tmp_path / "gain/run.json").write_text(json.dumps(record))
    with pytest.raises(abreast.UsageError, match="has changed since"):
        prepared(model=tmp_path / "gain", **data)
