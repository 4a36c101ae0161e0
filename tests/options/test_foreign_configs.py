import json

import pytest
from support.notices import with_notices

from abreast.errors import UsageError
from abreast.options import read_config, resolve

ZERO_3 = {
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "betas": "auto", "eps": "auto"}},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "none"}, "overlap_comm": True},
    "train_batch_size": "auto",
    "gradient_clipping": 0.5,
}


def test_a_deepspeed_file_becomes_options_that_flags_override(tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps(ZERO_3))
    settings, notices = with_notices(resolve, {"deepspeed": str(tmp_path / "zero.json"), "max_grad_norm": 2})

    assert (settings.strategy, settings.precision, settings.cpu_offload) == ("fsdp", "bf16", False)
    assert (settings.learning_rate, settings.max_grad_norm, settings.batch_size) == (3e-5, 2, 32)
    assert "strategy fsdp" in notices[0]


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        ({}, ("ddp", False)),
        ({"stage": 1}, ("zero1", False)),
        ({"stage": 2}, ("zero1", False)),
        ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, ("fsdp", True)),
    ],
)
def test_zero_stages(zero, expected):
    settings = resolve({"deepspeed": {"zero_optimization": zero}})
    assert (settings.strategy, settings.cpu_offload) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("distributed_type: MULTI_GPU\nmixed_precision: 'no'", ("auto", False, "fp32")),
        (
            "distributed_type: FSDP\nmixed_precision: bf16\nfsdp_config: {fsdp_offload_params: true}",
            ("fsdp", True, "bf16"),
        ),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 1}",
            ("fsdp", False, "auto"),
        ),
    ],
)
def test_an_accelerate_file_works_as_the_config_or_as_an_option(tmp_path, text, expected):
    (file := tmp_path / "default_config.yaml").write_text(
        f"{text}\nnum_processes: 8\nnum_machines: 2\ndebug: false"
    )
    for layer in (read_config(file), {"accelerate_config": file}):
        settings = resolve(layer)
        assert (settings.strategy, settings.cpu_offload, settings.precision) == expected
        assert (settings.devices, settings.nodes, settings.batch_size_per_device) == (4, 2, None)


def test_the_trainers_fsdp_words():
    settings = resolve({"fsdp": "full_shard offload auto_wrap"})
    assert (settings.strategy, settings.cpu_offload) == ("fsdp", True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deepspeed": {"zero_optimization": {"stage": 4}}}, "stage should be"),
        ({"deepspeed": {"zero_optimization": {"offload_param": {"device": "nvme"}}}}, "NVMe"),
        ({"deepspeed": {"optimizer": {"type": "Lamb"}}}, "'Lamb' cannot be honoured"),
        ({"deepspeed": {"fp16": True}}, "fp16 should be a section"),
        ({"deepspeed": "missing.json"}, "Cannot read"),
        ({"distributed_type": "MEGATRON_LM"}, "MEGATRON_LM"),
        ({"fsdp": "full_shart"}, "Did you mean 'full_shard'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        resolve(options)
