"""One fingerprint says which runs are the same. Nothing here starts a worker."""

import copy
import functools
import json
import os
import shutil
import threading
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import transformers
from support import tiny

from abreast.fingerprint import model_files
from abreast.fingerprint.comparison import IN_PART, compare
from abreast.fingerprint.examples import describe_examples
from abreast.fingerprint.model_files import identify_model
from abreast.fingerprint.model_object import model_entries
from abreast.fingerprint.values import describe_code

SCRIPT = """
import argparse, dataclasses, logging, torch
options = argparse.Namespace(alpha=0.5, resume=False)
table = {"beta": 2, "resume": False}
weights = torch.tensor([1.0, 2.0])
log = logging.getLogger("mine")

@dataclasses.dataclass
class Scale:
    factor: float = 3.0

    def __call__(self, value):
        return value * self.factor

scale = Scale()
entropy = torch.nn.CrossEntropyLoss(weight=weights, label_smoothing=0.1)

@torch.no_grad()
def helper(value):
    return value + 7 if "a" in {"a", "b", "c"} else 0

def make(gamma):
    def loss(model, batch, power=4):
        log.info("called")  # a remark
        parts = [helper(each) * gamma for each in batch]
        return scale(entropy(*parts)) ** power * options.alpha * table["beta"], 1
    return loss

loss = make(5)
"""


def loss_of(script):
    scope = {"__name__": "__main__"}
    exec(script, scope)
    return describe_code(scope["loss"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("alpha=0.5", "alpha=0.6"),
        ('"beta": 2', '"beta": 3'),
        ("[1.0, 2.0]", "[1.0, 2.5]"),
        ("label_smoothing=0.1", "label_smoothing=0.2"),
        ("Scale()", "Scale(4.0)"),
        ("value * self", "value / self"),
        ("value + 7", "value + 8"),
        ("make(5)", "make(6)"),
        ("power=4", "power=2"),
    ],
)
def test_a_loss_changes_with_all_that_it_reads(old, new):
    assert old in SCRIPT
    assert loss_of(SCRIPT.replace(old, new)) != loss_of(SCRIPT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("resume=False", "resume=True"),
        ('"resume": False', '"resume": True'),
        ("a remark", "\n\n"),
        ("make", "build"),
    ],
)
def test_a_loss_does_not_change_with_what_it_does_not_read(old, new):
    assert loss_of(SCRIPT.replace(old, new)) == loss_of(SCRIPT)
    assert not loss_of(SCRIPT).endswith(IN_PART)


def test_code_that_reads_something_opaque_is_known_only_in_part():
    lock = threading.Lock()
    entry = {"loss": describe_code(lambda: lock)}
    assert compare(entry, entry).doubts == ["loss"]
    assert describe_code(functools.partial(max, 1)) != describe_code(functools.partial(max, 2))


def test_a_value_that_holds_itself_is_known_in_full():
    loop = []
    loop += [loop, loop, {"again": loop}]
    assert not describe_code(lambda: loop).endswith(IN_PART)


def test_code_that_another_python_compiled_is_in_doubt_and_no_difference():
    was, now = {"Python": "3.11", "loss": describe_code(lambda: 1)}, {"loss": describe_code(lambda: 2)}
    assert compare(was, now | {"Python": "3.11"}).differences.keys() == {"loss"}
    assert compare(was, now | {"Python": "3.12"}).doubts == ["loss"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(tiny.save_model(tmp_path_factory.mktemp("same") / "bert", "bert", "masked-lm"))


def test_every_byte_of_a_models_files_counts_and_no_other_file(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "_LEAST_BYTES_TO_REMEMBER", 0)
    monkeypatch.setattr(model_files, "_SETTLED_SECONDS", -1)
    moved = shutil.copytree(folder, tmp_path / "moved")
    (moved / "README.md").write_text("A card.")
    assert identify_model(str(moved)) == identify_model(str(folder))

    file = moved / "model.safetensors"
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert identify_model(str(moved)) != identify_model(str(folder))


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def adapted(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query", "value"], **options))


def grown(folder):
    model = classifier(folder)
    model.resize_token_embeddings(tiny.VOCABULARY + 40, mean_resizing=False)
    return model


def differences(first, second):
    comparison = compare(json.loads(json.dumps(model_entries(first))), model_entries(second))
    return [*comparison.differences, *comparison.doubts]


def masked(folder):
    return transformers.AutoModelForMaskedLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "build",
    [classifier, grown, lambda folder: copy.deepcopy(classifier(folder)), lambda f: adapted(masked(f))],
)
def test_newly_drawn_weights_leave_an_object_the_same(folder, build):
    assert differences(build(folder), build(folder)) == []


@pytest.mark.parametrize("build", [classifier, lambda folder: copy.deepcopy(classifier(folder))])
def test_one_pretrained_number_makes_another_object(folder, build):
    edited = build(folder)
    edited.bert.encoder.layer[-1].output.dense.weight.data[3, 1] += 1e-6
    assert differences(build(folder), edited) == ["pretrained weights"]


def test_an_adapter_counts_with_its_config_and_once_trained_with_its_weights(folder):
    first, second = adapted(masked(folder)), adapted(masked(folder))
    assert differences(first, adapted(masked(folder), lora_alpha=9)) == ["adapter.lora_alpha"]
    assert differences(first, adapted(masked(folder), use_rslora=True)) == ["adapter.use_rslora"]
    next(weight for name, weight in second.named_parameters() if "lora_B" in name).data += 1
    assert differences(first, second) == ["pretrained weights"]


def test_a_frozen_layer_that_is_drawn_anew_makes_another_object(folder):
    assert differences(adapted(classifier(folder)), adapted(classifier(folder))) == ["frozen weights"]


def test_a_model_of_random_weights_is_in_doubt(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    first, second = (model_entries(transformers.AutoModel.from_config(config)) for _ in range(2))
    comparison = compare(first, second)
    assert (comparison.differences, comparison.doubts) == ({}, ["randomly drawn weights"])


class Computed:
    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def described(data):
    return describe_examples(data, data.__getitem__, is_stored=isinstance(data, list))


@pytest.mark.parametrize(
    "kind", [list, datasets.Dataset.from_list, lambda rows: Computed(50, rows.__getitem__)]
)
@pytest.mark.parametrize("change", [{"input_ids": [1, 3]}, {"weight": 0.25}, {"text": "b"}])
def test_every_field_of_every_example_counts(kind, change):
    rows = [{"input_ids": [1, 2], "weight": 0.5, "text": "a"}] * 50
    assert described(kind(rows)) == described(kind(copy.deepcopy(rows)))
    assert described(kind(rows)) != described(kind([*rows[:41], rows[41] | change, *rows[42:]]))
    assert not described(kind(rows)).endswith(IN_PART)


def test_a_table_is_the_same_however_it_is_stored():
    table = datasets.Dataset.from_dict({"input_ids": [[number] * number for number in range(9)]})
    assert described(table.select([7, 2, 5])) == described(datasets.Dataset.from_dict(table[[7, 2, 5]]))


def test_data_that_cannot_be_read_twice_alike_is_in_doubt_and_no_difference():
    noisy = Computed(9, lambda _: {"noise": np.random.default_rng().random()})
    assert described(noisy) == described(noisy)
    assert described(noisy).endswith(IN_PART)
