"""dpo, reward and embedding give a plain loop's weights on any layout, and dpo gives TRL's loss."""

import copy
import functools
import json

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
from support import reference, sabotage, tiny
from support.running import train_all
from torch.nn.functional import cross_entropy, logsigmoid, normalize

pytestmark = pytest.mark.slow

TOLERANCE, ROWS, BETA = 2e-5, 21, 0.5
TEXTS = [tiny.sentences(ROWS, seed, 7) for seed in range(3)]
PAIRS = [{"prompt": a, "chosen": f" {b}", "rejected": f" {c}"} for a, b, c in zip(*TEXTS, strict=True)]
TRIPLES = [
    {"anchor": a, "positive": b if number % 4 else "w1 w2", "negative": c if number % 3 else None}
    for number, (a, b, c) in enumerate(zip(*TEXTS, strict=True))
]
CASES = {
    "sigmoid": ("llama", "causal-lm", {"beta": BETA}),
    "ipo": ("gpt2", "causal-lm", {"beta": BETA, "loss_type": "ipo"}),
    "hinge": ("gemma2", "causal-lm", {"beta": BETA, "loss_type": "hinge"}),  # which stays padded
    "lora": ("llama", "causal-lm", {"beta": BETA, "lora_r": 4}),
    "reward": ("llama", "classification", {"task": "reward"}),
    "embedding": ("bert", "masked-lm", {}),
}
CORE = ("sigmoid", "reward", "embedding")
RUNS = [
    *((1, name, "ddp") for name in CASES),
    *((2, name, "ddp") for name in CORE),
    *((3, name, strategy) for name in CORE for strategy in ("ddp", "fsdp")),
]


def ids_of(text, tokenizer):
    return torch.tensor([tokenizer(text).input_ids])


def answer_log_probability(model, row, answer):
    tokenizer = tiny.tokenizer(False)
    ids, start = ids_of(f"{row['prompt']}{row[answer]} </s>", tokenizer), len(row["prompt"].split())
    losses = cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="none")
    return -losses.sum(), len(losses)


def dpo_loss(loss_type, frozen, model, rows, *_):
    def gain(row, answer):
        (now, tokens), (before, _) = (answer_log_probability(each, row, answer) for each in (model, frozen))
        return (now - before.detach()) / (tokens if loss_type == "ipo" else 1)

    leads = torch.stack([gain(row, "chosen") - gain(row, "rejected") for row in rows])
    losses = {"ipo": (leads - 1 / (2 * BETA)) ** 2, "hinge": (1 - BETA * leads).relu()}
    return losses.get(loss_type, -logsigmoid(BETA * leads)).mean()


def reward_loss(model, rows, *_):
    def score(row, answer):
        return model(ids_of(f"{row['prompt']}{row[answer]}", tiny.tokenizer())).logits[0, 0]

    return -torch.stack([logsigmoid(score(row, "chosen") - score(row, "rejected")) for row in rows]).mean()


def embedding_loss(model, rows, *_):
    def vectors(*columns):
        texts = [row[column] for column in columns for row in rows if row[column]]
        return normalize(torch.cat([model(ids_of(each, tiny.tokenizer()))[0].mean(1) for each in texts]))

    texts = [row[column] for column in ("positive", "negative") for row in rows if row[column]]
    copies = [
        [text == row["positive"] and m != n for m, text in enumerate(texts)] for n, row in enumerate(rows)
    ]
    scores = vectors("anchor") @ vectors("positive", "negative").T / 0.05
    return cross_entropy(scores.masked_fill(torch.tensor(copies), -torch.inf), torch.arange(len(rows)))


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    root, made = tmp_path_factory.mktemp("pairs"), {}
    for name, (model_type, head, own) in CASES.items():
        model = tiny.save_model(
            root / name, model_type, head, **{"num_labels": 1} if name == "reward" else {}
        )
        file = tiny.write_jsonl(root / f"{name}.jsonl", TRIPLES if name == "embedding" else PAIRS)
        made[name] = reference.OPTIONS | own | {"model": model, "train_file": file, "validation_file": file}
        made[name] |= {"micro_batch_tokens": 40}
    return made


def load(options, name, folder=None):
    auto_class = transformers.AutoModel if name == "embedding" else tiny.AUTO_CLASSES[CASES[name][1]]
    torch.manual_seed(reference.SEED)
    model = auto_class.from_pretrained(
        options[name]["model"] if name == "lora" else folder or options[name]["model"]
    )
    if name != "lora":
        return model
    adapter = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
    return peft.PeftModel.from_pretrained(model, folder) if folder else peft.get_peft_model(model, adapter)


@pytest.fixture(scope="module")
def expected(options):
    @functools.cache
    def trained(name):
        model = load(options, name)
        dpo = functools.partial(dpo_loss, name, copy.deepcopy(model))
        loss = {"reward": reward_loss, "embedding": embedding_loss}.get(name, dpo)
        return model, reference.train(model, TRIPLES if name == "embedding" else PAIRS, loss), loss

    return trained


@pytest.fixture(scope="module")
def outcomes(options, tmp_path_factory):
    root, cases = tmp_path_factory.mktemp("runs"), {ranks: {} for ranks in (1, 2, 3)}
    for ranks, name, strategy in RUNS:
        cases[ranks][f"{name}-{strategy}"] = options[name] | {"strategy": strategy}
    cases[1]["saved"] = options["sigmoid"] | {"save_strategy": "steps", "save_steps": 4}
    cases[1]["in order"] = options["ipo"] | {"shuffle": False}
    dropping = {
        "config_overrides": "hidden_dropout_prob=0.3",
        "max_steps": 1,
        "sabotage": sabotage.comparing_passes,
    }
    cases[1]["dropout"] = options["embedding"] | dropping
    cases[2]["resumed"] = options["sigmoid"] | {
        "resume_from_checkpoint": str(root / "1/saved/checkpoints/step-4")
    }
    return {ranks: train_all(ranks, root / str(ranks), each) for ranks, each in cases.items()}


@pytest.mark.parametrize(("ranks", "name", "strategy"), RUNS)
def test_the_result_is_the_plain_loops(options, outcomes, expected, ranks, name, strategy):
    outcome, (model, history, loss) = outcomes[ranks][f"{name}-{strategy}"], expected(name)
    paths = outcome.summary["fast_paths"]

    logged = [(line["loss"], line["grad_norm"]) for line in outcome.metrics if "loss" in line]
    np.testing.assert_allclose(logged, history, rtol=2e-4, atol=1e-6)
    assert reference.distance(load(options, name, outcome.folder), model) < TOLERANCE
    assert reference.distance(load(options, name), model) > 10 * TOLERANCE
    assert (paths["unpadded"] is True, paths["chunked_loss"] is True) == (
        name != "hinge",
        name not in CORE[1:],
    )
    assert "is off" not in outcome.notices
    if name != "embedding":
        assert outcome.summary["eval_loss"] == pytest.approx(loss(model, PAIRS).item(), abs=TOLERANCE)
        assert outcome.summary["eval_reward_accuracy"] > 0.5
        assert outcome.summary["eval_reward_margin"] > 0


def test_a_resumed_run_takes_its_reference_from_the_untrained_model(options, outcomes, expected):
    resumed = outcomes[2]["resumed"]
    assert resumed.summary["resumed_from_step"] == 4
    assert reference.distance(load(options, "sigmoid", resumed.folder), expected("sigmoid")[0]) < TOLERANCE
    assert len(list((resumed.folder / "reference").glob("*.npy"))) == 2


def test_the_loss_and_the_rewards_are_trls(options, outcomes, tmp_path):
    trl = pytest.importorskip("trl")
    arguments = {name: reference.OPTIONS[name] for name in ("learning_rate", "weight_decay", "adam_epsilon")}
    arguments |= {"max_steps": reference.STEPS, "logging_steps": 1, "train_sampling_strategy": "sequential"}
    arguments |= {"beta": BETA, "loss_type": "ipo", "bf16": False, "use_cpu": True, "save_strategy": "no"}
    trainer = trl.DPOTrainer(
        options["ipo"]["model"],
        args=trl.DPOConfig(str(tmp_path), **arguments),
        train_dataset=datasets.Dataset.from_list(PAIRS),
    )
    trainer.train()

    theirs = [[line[name] for name in ("loss", "rewards/margins")] for line in trainer.state.log_history[:-1]]
    ours = [
        [line["loss"], line["reward_margin"]] for line in outcomes[1]["in order"].metrics if "loss" in line
    ]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_both_passes_of_an_embedding_step_draw_the_same_dropout(outcomes):
    assert outcomes[1]["dropout"].summary["steps"] == 1


def test_an_embedding_model_is_saved_for_sentence_transformers(outcomes):
    outcome = outcomes[2]["embedding-ddp"]
    modules = json.loads((outcome.folder / "modules.json").read_text())
    pooling = json.loads((outcome.folder / modules[1]["path"] / "config.json").read_text())
    assert [name for name, value in pooling.items() if value is True] == ["pooling_mode_mean_tokens"]
    assert 0 < outcome.summary["eval_accuracy"] <= outcome.summary["eval_mrr"] <= 1
