import pickle
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from support.notices import notices_of, with_notices

from abreast.errors import UsageError
from abreast.options import require_training_inputs, resolve
from abreast.options.compat.table import RULES

PER_DEVICE, ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"fp16": "False"}], {"precision": "fp32"}),
        ([{"fp16": False, "bf16": "1"}], {"precision": "bf16"}),
        ([{"bf16": True}, {"fp16": False}], {"precision": "bf16"}),
        ([{"bf16": True}, {"fp16": True}], {"precision": "fp16"}),
        ([{"precision": "fp16"}, {"fp16": "false"}], {"precision": "fp32"}),
        ([{"fp16": True}, {"fp16": "None"}], {}),
        ([{"max_steps": "-1", "text_column": "None", "test_file": ""}], {}),
        ([{"max_steps": 5}, {"max_steps": -1}], {}),
        ([{"max_seq_length": 8}, {"--block-size": "16"}], {"max_length": 16, "line_by_line": False}),
        ([{"max_seq_length": 8, "max_length": "8", "block_size": None}], {"max_length": 8}),
        ([{ACCUMULATION: 4}], {"batch_size_per_device": 32}),
        ([{PER_DEVICE: 3, ACCUMULATION: 4}, {ACCUMULATION: 2}], {"batch_size_per_device": 6}),
        ([{PER_DEVICE: 3, ACCUMULATION: 4}, {ACCUMULATION: None}], {"batch_size_per_device": 3}),
        ([{PER_DEVICE: 3, ACCUMULATION: 4}, {"batch_size": 5}], {"batch_size": 5}),
        ([{ACCUMULATION: 4}, {"batch_size": 5}, {PER_DEVICE: 3}], {"batch_size_per_device": 3}),
        ([{"batch_size": 5, PER_DEVICE: None}], {"batch_size": 5}),
        ([{"warmup_ratio": 0.0, "warmup_steps": 9}], {"warmup_steps": 9}),
        ([{"warmup_ratio": 0.1, "warmup_steps": 0}], {"warmup_steps": 0.1}),
        ([{"warmup_steps": 9}, {"warmup_ratio": 0}], {"warmup_steps": 0}),
        ([{"eval_strategy": False}], {"eval_strategy": "no"}),
        ([{"adafactor": "True"}], {"optim": "adafactor"}),
        ([{"train_sampling_strategy": "sequential"}], {"shuffle": False}),
        ([{"seed": 7, "data_seed": 7}], {"seed": 7}),
        ([{"use_peft": True, "lora_r": 4}], {"lora_r": 4, "lora_alpha": 32, "lora_dropout": 0.05}),
        ([{"lora_r": 4, "use_peft": False}], {}),
        ([{"use_peft": False}, {"lora_r": 4}], {"lora_r": 4}),
        ([{"model": Path("a/b"), "text_column": 0}], {"model": "a/b", "text_column": "0"}),
        ([{"train_file": ("a.csv", Path("b.csv"))}], {"train_file": ["a.csv", "b.csv"]}),
        ([{"output_dir": "~/out"}], {"output_dir": Path.home() / "out"}),
        ([{"use_auth_token": True, "dataloader_drop_last": "False", "neftune_noise_alpha": "0.0"}], {}),
        ([{"deepspeed": "zero3.json"}, {"deepspeed": "None"}], {}),
        ([{"report_to": "wandb,mlflow wandb"}], {"report_to": ["wandb", "mlflow"]}),
        ([{"report_to": "wandb"}, {"report_to": ["none"]}], {"report_to": []}),
        ([{"report_to": "all"}, {"report_to": []}], {"report_to": []}),
    ],
)
def test_layers_add_up(layers, expected):
    settings = resolve(*layers)
    assert {name: getattr(settings, name) for name in settings.model_fields_set} == expected


@pytest.mark.parametrize(
    "written",
    [
        "a=1, b=False,betas=(0.9,0.95),c=1e-3,d=gelu",
        '{"a": 1, "b": false, "betas": "(0.9,0.95)", "c": 1e-3, "d": "gelu"}',
        "{'a': 1, 'b': False, 'betas': (0.9, 0.95), 'c': 0.001, 'd': 'gelu'}",
        {"a": 1, "b": "False", "betas": (0.9, 0.95), "c": "1e-3", "d": "gelu"},
    ],
)
def test_arguments_in_every_form(written):
    arguments = resolve({"optim_args": written}).optim_args
    assert arguments == {"a": 1, "b": False, "betas": (0.9, 0.95), "c": 1e-3, "d": "gelu"}


@pytest.mark.parametrize("written", ["q,v", "q, v", "q v", ["q", "v"], ["q,v"], '["q", "v"]', {"v", "q"}])
def test_names_in_every_form(written):
    assert resolve({"lora_r": 1, "lora_target_modules": written}).lora_target_modules == ["q", "v"]


@pytest.mark.parametrize("written", ["1.5GiB", "1.5 gi", "1536MiB", 3 * 2**29, 1.5 * 2**30])
def test_sizes_in_every_form(written):
    assert resolve({"memory_limit": written}).memory_limit == 3 * 2**29


@pytest.mark.parametrize("written", ["3", "1,5GB", "3e9", "3 gigs", "-1GB", "lots"])
def test_a_size_that_could_be_misread_is_refused(written):
    with pytest.raises(UsageError, match="with its unit"):
        resolve({"memory_limit": written})


def test_rows_in_memory_pass_untouched():
    class Frame:
        def __eq__(self, other):
            raise AssertionError("A DataFrame cannot be compared.")

    frame, rows = Frame(), [{"text": "a"}]
    settings = resolve({"model": "m", "train_file": frame, "validation_file": rows})
    require_training_inputs(settings)
    assert settings.train_file is frame
    assert settings.validation_file is rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lerning_rate": 1}, "Unknown option 'lerning_rate'. Did you mean 'learning_rate'"),
        ({"learning_rate": "fast"}, "learning_rate should be a number, not 'fast'"),
        ({"learning_rate": "nan"}, "learning_rate should be a finite number"),
        ({"warmup_steps": float("inf")}, "warmup_steps should be a finite number"),
        ({"learning_rate": True}, "learning_rate should be a number"),
        ({"max_seq_length": 1}, "max_seq_length should be greater than or equal to 2, not 1"),
        ({PER_DEVICE: 2.5}, f"{PER_DEVICE} should be a whole number"),
        ({"logging_steps": 2.5}, "logging_steps should be a whole number of steps"),
        ({"fp16": "maybe"}, "fp16 should be true or false"),
        ({"evaluation_strategy": "epochs"}, "evaluation_strategy should be .* Did you mean 'epoch'"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "lr_scheduler_type should be 'linear'"),
        ({"optim": "adamw8bit"}, "Did you mean 'adamw_8bit'"),
        ({"optim": "lion_8bit"}, r"not 'lion_8bit'\.$"),
        ({"optim_args": "a=1,b"}, "optim_args should be a mapping"),
        ({"optim_args": "a=1,a=2"}, "distinct names"),
        ({"optim_args": "a=nan"}, "finite"),
        ({"encoding": "utf-9"}, "encoding should be an encoding"),
        ({"encoding": "base64"}, "encoding should be an encoding"),
        ({"warmup_ratio": 1}, "warmup_ratio should be below 1"),
        ({"warmup_ratio": 0.1, "warmup_steps": 9}, "warmup_ratio and warmup_steps disagree"),
        ({"fp16": True, "bf16": True}, "fp16 and bf16 disagree"),
        ({"fp16": False, "precision": "fp16"}, "precision and fp16 disagree"),
        ({"max_length": 8, "block_size": 9}, r"max_length and block_size disagree on max_length \(8 and 9\)"),
        ({"max_steps": 8, "max-steps": 9}, "the same option"),
        ({PER_DEVICE: 2, "batch_size": 8}, f"batch_size and {PER_DEVICE} both set the batch"),
        ({PER_DEVICE: 2, "batch_size_per_device": 8}, "disagree"),
        ({"load_in_4bit": True}, "load_in_4bit needs lora_r"),
        ({"lora_alpha": 16}, "lora_alpha needs lora_r"),
        ({"dataset_config": "sst2"}, "dataset_config needs dataset_name"),
        ({"do_eval": 0, "load_best_model_at_end": True}, "needs evaluations .* do_eval turns off"),
        ({"evaluation_strategy": "no", "early_stopping_patience": 2}, "evaluation_strategy turns off"),
        ({"report_to": "comet_ml"}, "report_to should be 'tensorboard', .* not 'comet_ml'"),
        ({"report_to": "wanbd"}, "Did you mean 'wandb'"),
        ({"push_to_hub_organization": "a"}, "give hub_model_id as organization/name"),
        ({"do_train": False}, "do_train False cannot be honoured"),
        ({"save_only_model": True}, "save_only_model .* all that resuming needs"),
    ],
)
def test_a_refusal_names_the_option_and_the_cause(options, message):
    with pytest.raises(UsageError, match=message):
        resolve(options)


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"run_name": "a"}, "run_name: no effect, as report_to names no tracker"),
        ({"report_to": "wandb", "logging_dir": "a"}, "logging_dir: no effect"),
        ({"report_to": "dvclive", "project": "a"}, "project: no effect"),
        ({"hub_model_id": "a", "hub_strategy": "end"}, "hub_model_id, hub_strategy: no effect"),
        ({"max_steps": 5, "num_train_epochs": 2}, "num_train_epochs: no effect, as max_steps is given"),
        ({"optim": "sgd", "adam_beta1": 0.5}, "adam_beta1: no effect"),
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1}, "warmup_ratio: no effect"),
        ({"task": "causal-lm", "mlm_probability": 0.3}, "mlm_probability: no effect"),
        ({"eval_strategy": "epoch", "eval_steps": 5}, "eval_steps: no effect"),
        ({"eval_strategy": "epoch", "do_eval": "0"}, "eval_strategy: no effect, as do_eval"),
    ],
)
def test_nothing_is_ignored_in_silence(options, notice):
    (line,) = notices_of(resolve, options)
    assert line.startswith(notice)


def test_derived_settings_are_not_counted_as_given():
    settings, notices = with_notices(resolve, {"eval_steps": 5, "hub_always_push": False})
    settings = pickle.loads(pickle.dumps(settings))
    assert (settings.eval_strategy, settings.model_fields_set, notices) == ("steps", {"eval_steps"}, [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_file": "a"}, "No model"),
        ({"model": "m"}, "No training data"),
        ({"model": "m", "train_file": "a", "eval_steps": 5}, "no validation data"),
        ({"model": "m", "train_file": "a", "do_predict": True}, "needs test_file"),
    ],
)
def test_only_training_needs_its_inputs(options, message):
    settings = resolve(options)
    with pytest.raises(UsageError, match=message):
        require_training_inputs(settings)


SECRET = "hf_" + "x1" * 17


@pytest.mark.parametrize(
    "options",
    [
        {"token": "x1x1-other", "hub_token": SECRET},
        {"hub_token": ["x1x1"]},
        {"hub_tokn": "x1x1"},
        {"--token x1x1": True},
        {"max_steps": SECRET},
        {"generation_config": {"token": SECRET}},
        {SECRET: 1},
    ],
)
def test_no_refusal_shows_a_token(options):
    with pytest.raises(UsageError) as refusal:
        resolve(options)
    assert "x1x1" not in "".join(traceback.format_exception(refusal.value))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(SCALARS, SCALARS, max_size=2)


@examples(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.sampled_from(list(RULES)), VALUES, max_size=2), max_size=2))
def test_any_value_is_read_or_refused_in_a_sentence(layers):
    try:
        lines = notices_of(resolve, *layers)
    except UsageError as refusal:
        lines = [str(refusal)]
    assert all(line.endswith((".", "?")) and "pydantic" not in line for line in lines)


@pytest.mark.parametrize(
    "name", ["model", "config_name", "tokenizer_name", "chat_template", "cache_dir", "resume_from_checkpoint"]
)
def test_a_path_may_start_at_the_home_folder(name, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert getattr(resolve({name: "~/base"}), name) == "/home/someone/base"
