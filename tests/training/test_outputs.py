"""Whole runs on two ranks: evaluation, predictions, adapters, and the settings that users reported."""

import peft
import pytest
import torch
import transformers
import yaml
from rouge_score.rouge_scorer import RougeScorer
from support import scenarios, tiny
from support.running import read_lines, train_all

pytestmark = pytest.mark.slow

TEXTS, OTHER_TEXTS = tiny.sentences(24), tiny.sentences(7, seed=1)


def pairs(texts, names=("document", "summary")):
    return [dict(zip(names, (text, " ".join(text.split()[:2])), strict=True)) for text in texts]


def labelled(texts, label=lambda text: "long" if len(text) > 24 else "short"):
    return [{"text": text, "label": label(text)} for text in texts]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("outputs")


@pytest.fixture(scope="module")
def runs(root):
    def model(model_type, task, **changes):
        return tiny.save_model(root / f"{model_type}-model", model_type, task, **changes)

    bert, t5, llama = (
        model("bert", "masked-lm"),
        model("t5", "seq2seq"),
        model("llama", "causal-lm", hidden_size=64, head_dim=32),
    )
    pegasus = model("pegasus", "seq2seq", encoder_layerdrop=0.3, decoder_layerdrop=0.3, dropout=0.1)
    short = {"max_steps": 6, "batch_size": 8, "learning_rate": 1e-2, "precision": "fp32"}
    summaries = {"train_file": pairs(TEXTS), "validation_file": pairs(OTHER_TEXTS)}
    answers = {
        name: pairs(texts, ("prompt", "completion"))
        for name, texts in (("train_file", TEXTS), ("validation_file", OTHER_TEXTS))
    }
    classes = {"model": bert, "train_file": labelled(TEXTS), "validation_file": labelled(OTHER_TEXTS)}
    generating = {"predict_with_generate": True, "generation_max_length": 4, "micro_batch_tokens": 40}
    (root / "data-set").mkdir()
    for split, texts in (("train", TEXTS), ("validation", OTHER_TEXTS)):
        tiny.write_jsonl(root / "data-set" / f"{split}.jsonl", labelled(texts))
    cases = {
        "data set": {
            "model_name_or_path": model("distilbert", "masked-lm"),
            "dataset_name": str(root / "data-set"),
            "max_seq_length": 64,
            "pad_to_max_length": True,
            "per_device_train_batch_size": 12,
            "fp16": True,
            "do_eval": True,
        },
        "classes": short | classes | {"test_file": [{"text": text} for text in [*OTHER_TEXTS, ""]]},
        "numbers": short
        | {
            "model": bert,
            "train_file": labelled(TEXTS, lambda text: len(text) / 20),
            "test_file": labelled(OTHER_TEXTS, lambda text: len(text) / 20),
        },
        "rouge": short | summaries | generating | {"model": t5, "test_file": pairs(OTHER_TEXTS)},
        "bleu": short
        | answers
        | generating
        | {
            "model": llama,
            "generation_metric": "bleu",
            "test_file": [{"prompt": text} for text in OTHER_TEXTS],
        },
        "patience": short
        | answers
        | {
            "model": llama,
            "max_steps": 60,
            "learning_rate": 0.05,
            "eval_steps": 2,
            "early_stopping_patience": 2,
            "load_best_model_at_end": True,
        },
        "merged": short | answers | {"model": llama, "lora_r": 2, "merge_lora": True},
        "qlora": short | answers | {"model": llama, "lora_r": 2, "load_in_4bit": True, "eval_on_start": True},
        "lora-classes": short | classes | {"lora_r": 2, "test_file": labelled(OTHER_TEXTS)},
        "diverged": short | classes | {"learning_rate": 1e30},
        "A": yaml.safe_load(scenarios.A)
        | summaries
        | {
            "model_name_or_path": pegasus,
            "test_file": pairs(OTHER_TEXTS),
            "max_steps": 8,
            "eval_steps": 4,
            "gradient_checkpointing": True,
            "output_dir": root / "A",
        },
    }
    for name in ("rouge", "bleu", "patience", "merged", "classes"):
        cases[f"{name}-fsdp"] = cases[name] | {"strategy": "fsdp"}
    cases["bf16-fsdp"] = cases["rouge-fsdp"] | {"precision": "bf16"}
    return train_all(2, root, cases)


def predictions(run):
    lines = read_lines(run.folder / "predictions.jsonl")
    assert [line["index"] for line in lines] == list(range(len(lines)))
    return [line["prediction"] for line in lines]


def logits(model, folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return [model(**tokenizer(text, return_tensors="pt")).logits[0] for text in texts]


def generated(folder, task):
    model, tokenizer = (
        tiny.AUTO_CLASSES[task].from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    for text in OTHER_TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        given = inputs.input_ids.shape[1] if task == "causal-lm" else 0
        yield tokenizer.decode(
            model.generate(**inputs, max_new_tokens=4)[0, given:], skip_special_tokens=True
        ).strip()


def test_class_names_predictions_and_scores(runs):
    run = runs["classes"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.folder)
    guesses = [
        model.config.id2label[int(row.argmax())] for row in logits(model, run.folder, [*OTHER_TEXTS, ""])
    ]
    judged = list(zip(guesses, [row["label"] for row in labelled(OTHER_TEXTS)], strict=False))
    hits, mentions = judged.count(("short", "short")), sum(pair.count("short") for pair in judged)

    assert model.config.id2label == {0: "long", 1: "short"}
    assert predictions(run) == guesses
    assert run.summary["eval_accuracy"] == pytest.approx(sum(guess == truth for guess, truth in judged) / 7)
    assert run.summary["eval_f1"] == pytest.approx(2 * hits / mentions)


def test_distilbert_trains_on_a_data_set_under_the_example_scripts_names(runs):
    run = runs["data set"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.folder)
    assert (run.summary["steps"], model.config.id2label) == (3, {0: "long", 1: "short"})
    assert run.summary["eval_loss"] < 1


def test_regression(runs):
    run = runs["numbers"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run.folder)
    guesses = torch.cat(logits(model, run.folder, OTHER_TEXTS))
    error = (guesses - torch.tensor([len(text) / 20 for text in OTHER_TEXTS])).square().mean().item()

    assert predictions(run) == pytest.approx(guesses.tolist(), abs=1e-5)
    assert run.summary["test_mse"] == pytest.approx(error, abs=1e-5) == run.summary["test_loss"]


def test_generation_over_ranks_equals_generation_one_by_one(runs):
    answers = list(generated(runs["rouge"].folder, "seq2seq"))
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    scores = [
        scorer.score(row["summary"], answer)["rougeL"].fmeasure
        for row, answer in zip(pairs(OTHER_TEXTS), answers, strict=True)
    ]

    assert predictions(runs["rouge"]) == answers
    assert runs["rouge"].summary["eval_rougeL"] == pytest.approx(100 * sum(scores) / 7)
    assert predictions(runs["bleu"]) == list(generated(runs["bleu"].folder, "causal-lm"))
    assert 0 <= runs["bleu"].summary["eval_bleu"] <= 100
    assert "test_loss" not in runs["bleu"].summary


def test_early_stopping_keeps_the_best_model(runs):
    run = runs["patience"]
    losses = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
    best = min(losses, key=losses.get)
    model, tokenizer = tiny.AUTO_CLASSES["causal-lm"].from_pretrained(run.folder), tiny.tokenizer(False)
    total = 0
    for row in pairs(OTHER_TEXTS):
        ids = tokenizer(f"{row['document']} {row['summary']} </s>", return_tensors="pt").input_ids
        total += model(
            ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 3, -100)
        ).loss.item()

    assert run.summary["steps"] == best + 4 < 60
    assert run.summary["eval_loss"] == losses[best] == pytest.approx(total / 7, abs=1e-4)
    assert run.summary["eval_perplexity"] == pytest.approx(torch.tensor(losses[best]).exp().item())


def test_the_merged_model_equals_base_and_adapter(runs):
    folder = runs["merged"].folder
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")

    assert not (folder / "model.safetensors").exists()
    torch.testing.assert_close(
        logits(merged, folder / "merged", TEXTS[:2]), logits(adapted, folder, TEXTS[:2])
    )
    with adapted.disable_adapter():
        assert not torch.allclose(*(logits(model, folder, TEXTS[:1])[0] for model in (merged, adapted)))


def test_qlora_lowers_the_loss_and_peft_loads_it(runs):
    first, last = (line["eval_loss"] for line in runs["qlora"].metrics if "eval_loss" in line)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(runs["qlora"].folder)

    assert last < first
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_an_adapter_carries_a_classifiers_new_layers(runs):
    run = runs["lora-classes"]
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(run.folder)
    truths = torch.tensor([row["label"] == "short" for row in labelled(OTHER_TEXTS)]).long()
    loss = torch.nn.functional.cross_entropy(torch.stack(logits(adapted, run.folder, OTHER_TEXTS)), truths)
    assert run.summary["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_a_diverged_run_saves_no_model(runs):
    assert "non-finite" in runs["diverged"].error
    assert not list(runs["diverged"].folder.glob("*.safetensors"))


def test_settings_a_give_their_evaluations_batch_size_and_predictions(runs):
    assert [line["step"] for line in runs["A"].metrics if "eval_loss" in line] == [4, 8]
    assert (runs["A"].summary["batch_size"], len(predictions(runs["A"]))) == (4, 7)


@pytest.mark.parametrize("name", ["rouge", "bleu", "patience", "merged", "classes"])
def test_shards_give_the_outputs_of_replicas(runs, name):
    sharded, whole = runs[f"{name}-fsdp"], runs[name]
    scores = {
        key: value for key, value in whole.summary.items() if key.startswith(("eval_", "test_", "steps"))
    }

    assert {key: sharded.summary[key] for key in scores} == pytest.approx(scores, rel=1e-3)
    if (whole.folder / "predictions.jsonl").exists():
        assert predictions(sharded) == predictions(whole)


def test_bf16_shards_follow_fp32(runs):
    assert runs["bf16-fsdp"].summary["eval_loss"] == pytest.approx(
        runs["rouge"].summary["eval_loss"], rel=0.02
    )
