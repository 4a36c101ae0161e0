"""Settings that users reported, as they wrote them, through every way in."""

import json

import pytest
import yaml
from support.notices import with_notices
from support.scenarios import A, B, C

from abreast.options import require_training_inputs, resolve


@pytest.fixture(params=["flags", "yaml", "json", "keywords"])
def accept(request, from_command_line, tmp_path):
    def run(text):
        options = yaml.safe_load(text)
        if request.param == "keywords":
            settings, notices = with_notices(resolve, options)
            require_training_inputs(settings)
        elif request.param == "flags":
            words = [word for name, value in options.items() for word in (f"--{name}", value)]
            settings, notices = from_command_line(*words)
        else:
            config = tmp_path / f"run.{request.param}"
            config.write_text(text if request.param == "yaml" else json.dumps(options))
            settings, notices = from_command_line(config)
        return settings, "\n".join(notices)

    return run


def test_summarization_on_sagemaker(accept):
    settings, notices = accept(A)
    assert (settings.model, settings.target_column) == ("google/pegasus-large", "summary")
    assert (settings.batch_size_per_device, settings.precision, settings.learning_rate) == (2, "fp16", 2e-5)
    assert (settings.max_length, settings.eval_strategy, settings.eval_steps) == (500, "steps", 1000)
    assert "per_device_eval_batch_size: not needed" in notices
    assert len(notices.splitlines()) == 1


def test_xlnet_from_random_weights(accept):
    settings, notices = accept(B)
    assert (settings.model, settings.config_name, settings.task) == (None, "xlnet", "permutation-lm")
    assert (settings.do_eval, settings.eval_strategy, settings.optim) == (False, "no", "adamw")
    assert settings.token.get_secret_value() == "a-secret"
    for option in ("evaluation_strategy", "ddp_find_unused_parameters", "logging_steps"):
        assert option in notices
    assert (settings.report_to, settings.hub_model_id) == (["mlflow"], "me/xlnet")
    assert settings.push_to_hub
    assert settings.hub_private_repo
    assert "a-secret" not in f"{notices} {settings!r} {settings.model_dump()} {settings.model_dump_json()}"


def test_t5_with_adafactor(accept):
    settings, notices = accept(C)
    assert settings.optim_args == {"scale_parameter": False, "relative_step": False}
    assert (settings.learning_rate, settings.warmup_steps) == (1e-4, 0.1)
    assert settings.activation_checkpointing
    assert settings.eval_strategy == "epoch"
    assert "eval_strategy" not in settings.model_fields_set
    assert "load_best_model_at_end: evaluating after each epoch" in notices
