import os

import pytest
import yaml
from accelerate.commands import launch

from abreast.errors import UsageError
from abreast.scripts.accelerate import AccelerateConfig, device_variables

CONFIGS = {
    "FSDP": {"fsdp_config": {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}},
    "DEEPSPEED": {"deepspeed_config": {"zero_stage": 3, "offload_param_device": "nvme"}},
    "MULTI_GPU": {"dynamo_config": {"dynamo_backend": "INDUCTOR"}},
}


@pytest.fixture
def write(tmp_path):
    def config(**values):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
        return str(tmp_path / "config.yaml")

    return config


@pytest.mark.parametrize("kind", CONFIGS)
def test_variables_are_those_of_accelerate_launch(write, monkeypatch, kind):
    path = write(
        distributed_type=kind, num_processes=4, mixed_precision="fp16", main_process_port=0, **CONFIGS[kind]
    )
    theirs = {}
    monkeypatch.setattr(
        launch, "multi_gpu_launcher", lambda a: theirs.update(launch.prepare_multi_gpu_env(a))
    )
    monkeypatch.setattr(
        launch, "deepspeed_launcher", lambda a: theirs.update(launch.prepare_deepspeed_cmd_env(a)[1])
    )
    launch.launch_command(launch.launch_command_parser().parse_args(["--config_file", path, "script.py"]))

    config = AccelerateConfig(path)
    ours = config.variables()
    assert ours["ACCELERATE_MIXED_PRECISION"] == "fp16"
    assert ours == {
        name: theirs[name] for name in theirs.keys() - {*os.environ, "OMP_NUM_THREADS", "PYTHONPATH"}
    }
    assert config.launch_options() == {"devices": 4}


def test_machines_and_gpus_are_read(write, monkeypatch):
    places = {"num_machines": 2, "machine_rank": 1, "main_process_ip": "192.0.2.1", "main_process_port": 1234}
    config = AccelerateConfig(write(distributed_type="MULTI_GPU", num_processes=4, gpu_ids="2,3", **places))
    expected = {"devices": 2, "nodes": 2, "node_rank": 1, "master_addr": "192.0.2.1", "master_port": 1234}
    assert config.launch_options() == expected
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    config.choose_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2,3"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learning_rate": 1}, "after the script's name"),
        ({"distributed_type": "NO", "mixed_precision": "fp7"}, "fp7"),
        ({"distributed_type": "NO", "num_proceses": 2}, "num_proceses"),
    ],
)
def test_a_bad_config_is_refused(write, values, message):
    with pytest.raises(UsageError, match=message):
        AccelerateConfig(write(**values)).variables()


def test_sharding_that_cpu_ranks_will_not_get_is_announced(caplog):
    assert device_variables({"ACCELERATE_USE_FSDP": "true"}, False, 2) == {"ACCELERATE_USE_CPU": "true"}
    assert "FSDP only on GPUs" in caplog.text
