"""Users' reported jobs, as far as the request. test_training.py and test_scripts.py run theirs."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from support import scenarios, tiny

from abreast import UsageError
from abreast.options import resolve

from .stand_ins.user import TOKEN, write

pytestmark = pytest.mark.slow

# The published dimensions of each model.
PEGASUS = {"model_type": "pegasus", "vocab_size": 96103, "encoder_layers": 16, "decoder_layers": 16}
PHI = {"model_type": "phi", "vocab_size": 51200, "hidden_size": 2048, "intermediate_size": 8192}
DATA_PARALLEL = {"smdistributed": {"dataparallel": {"enabled": True}}}


@pytest.fixture
def examples():
    """A repository in which the examples moved after the tag v4.4.2."""

    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", "-C", "repository", *who, *words], check=True, capture_output=True)

    write({"repository/examples/seq2seq/run_summarization.py": "old = True"})
    git("init")
    for tag in ("v4.4.2", "v4.6.1"):
        git("add", ".")
        git("commit", "-m", tag)
        git("tag", tag)
        write({"repository/examples/pytorch/summarization/run_summarization.py": "old = False"})
    return str(Path("repository").absolute())


def test_settings_a_on_sixteen_v100s_get_a_layout_that_fits_and_a_warning_of_41_epochs(aws, user, estimator):
    rows = "document,summary\n" + "w1 w2,w3\n" * 1558
    write({"pegasus/config.json": json.dumps(PEGASUS), "pegasus/model.safetensors": ""})
    write({f"{name}.csv": rows for name in ("train", "validation", "test")})
    made = estimator(
        hyperparameters=yaml.safe_load(scenarios.A) | {"model_name_or_path": "pegasus"},
        instance_type="ml.p3.16xlarge",
        instance_count=2,
        distribution=DATA_PARALLEL,
        transformers_version="4.6.1",
        pytorch_version="1.7.1",
        py_version="py36",
    )
    with pytest.raises(
        UsageError, match=r"ml.p3.16xlarge is retired. Its successor ml.g5.48xlarge has 8 GPUs"
    ):
        made.fit()
    assert user.has_written_nothing()

    user.read()
    made.force = True
    made.fit()
    said = user.read()
    assert "one job over every GPU of 2 x ml.p3.16xlarge, 16 in all" in said
    assert "distribution is not needed" in said
    assert "not transformers 4.6.1 or torch 1.7.1 or py36" in said
    assert "32 a step over all devices, for 2,000 steps" in said
    assert "of 15.8 GiB on each GPU, in fp16" in said
    assert "41" in next(line for line in said.splitlines() if "epochs" in line)
    assert user.uploaded("validation") == {"validation.csv": rows.encode()}
    assert user.orders["options"]["train_file"] == "/opt/ml/input/data/train/train.csv"


def test_a_source_dir_that_a_git_tag_lacks_is_refused_with_where_the_script_is(user, estimator, examples):
    made = estimator(
        entry_point="run_summarization.py",
        source_dir="./examples/pytorch/summarization",
        git_config={"repo": examples, "branch": "v4.4.2"},
    )
    with pytest.raises(UsageError, match=r"does not exist in the repository at v4\.4\.2") as raised:
        made.fit()
    assert "give source_dir 'examples/seq2seq'" in str(raised.value)
    assert user.has_written_nothing()

    made.git_config["branch"] = "v9"
    with pytest.raises(UsageError, match="cannot find 'v9'"):
        made.fit()

    made.git_config["branch"] = "v4.6.1"
    made.fit()
    assert user.source == {"run_summarization.py": b"old = False"}
    assert "The better way is to leave out entry_point" in user.read()


@pytest.mark.parametrize("distribution", [None, DATA_PARALLEL, {"torch_distributed": {"enabled": True}}])
def test_any_distribution_or_none_is_one_job_over_every_gpu(user, estimator, distribution):
    write({"train.py": ""})
    place = {"instance_type": "ml.g5.12xlarge", "instance_count": 2}
    estimator(entry_point="train.py", distribution=distribution, **place).fit()
    assert "one job over every GPU of 2 x ml.g5.12xlarge, 8 in all" in user.read()
    assert user.orders["script"] == "train.py"
    assert "HyperParameters" not in user.job.request


def test_phi_is_refused_on_one_gpu_however_many_instances_naming_four_that_shard_it(user, estimator):
    write({"phi/config.json": json.dumps(PHI), "loop.py": "import accelerate"})
    loop = estimator(
        "PyTorch",
        entry_point="loop.py",
        hyperparameters={"model_id": "/opt/ml/input/data/phi"},
        instance_type="ml.g5.16xlarge",
        instance_count=4,
        distribution={"pytorchddp": {"enabled": True}},
        framework_version="1.10.2",
    )
    with pytest.raises(UsageError, match=r"ml.g5.16xlarge has 1 GPU \(A10G, 22.4 GiB\)") as raised:
        loop.fit({"phi": "phi"})
    assert re.search(r"ml.g5.12xlarge \(4 GPUs\), with strategy (zero1|fsdp)", str(raised.value))
    for words in ("only if the script shards", "force=True"):
        assert words in str(raised.value)
    assert user.has_written_nothing()


def test_settings_b_reach_the_job_with_their_meaning_and_their_token_shows_nowhere(aws, user, estimator):
    write({"data/corpus.txt": "\n".join(tiny.sentences(24))})
    tiny.tokenizer().save_pretrained("my-tokenizer")
    aws.put("s3://runs/other")
    given = yaml.safe_load(scenarios.B) | {
        "train_file": "/opt/ml/input/data/train/corpus.txt",
        "config_overrides": "d_model=16,n_layer=2,n_head=2,d_head=8,d_inner=32,vocab_size=64",
    }
    metrics = [{"Name": name, "Regex": f"'{name}': ([0-9.]+),?"} for name in ("loss", "eval_loss")]
    made = estimator(
        hyperparameters=given,
        instance_type="ml.p4d.24xlarge",
        metric_definitions=metrics,
        checkpoint_s3_uri="s3://runs/xlnet/checkpoints",
        checkpoint_local_path="/opt/ml/checkpoints",
        volume_size=200,
        base_job_name="xlnet_pretraining",
        output_path="s3://runs/xlnet",
    )
    made.fit({"train": "data"})
    assert "8 a step over all devices, for 15 steps" in user.read()
    assert made.model_data.startswith("s3://runs/xlnet/xlnet-pretraining-")
    assert user.job.request["AlgorithmSpecification"]["MetricDefinitions"] == metrics
    assert user.places_of(given["hub_token"]) == ["CreateSecret"]

    here, there = (dict(resolve(options)) for options in (given, user.orders["options"]))
    assert {name: there[name] for name in here if here[name] != there[name]} == {
        "tokenizer_name": "/opt/ml/input/data/tokenizer_name",
        "checkpoint_uri": "s3://runs/xlnet/checkpoints",
        "output_dir": Path(made.latest_training_job.name),
        "token": None,
    }


def test_a_hub_token_among_a_scripts_hyperparameters_is_only_in_secrets_manager(aws, user, estimator):
    write({"run_plm.py": ""})
    given = yaml.safe_load(scenarios.B) | {"hub_token": TOKEN}
    estimator(entry_point="run_plm.py", hyperparameters=given).fit(wait=False)
    assert user.places_of(TOKEN) == ["CreateSecret"]
    assert user.job.request["HyperParameters"].keys() == given.keys() - {"hub_token"}
    assert aws.secrets()[0] in user.job.request["Environment"]["ABREAST_SECRET"]


def test_distilbert_on_a_hub_data_set_keeps_its_names_and_uploads_no_data(user, estimator):
    settings = {
        "model_name_or_path": tiny.save_model(Path("distilbert"), "distilbert", "classification"),
        "dataset_name": "stanfordnlp/imdb",
        "max_seq_length": 64,
        "pad_to_max_length": True,
        "per_device_train_batch_size": 12,
        "fp16": True,
    }
    estimator(hyperparameters=settings, instance_type="ml.g4dn.12xlarge", instance_count=2).fit()
    assert "96 a step over all devices" in user.read()
    assert [channel["ChannelName"] for channel in user.job.request["InputDataConfig"]] == ["model", "abreast"]
    assert user.orders["options"]["dataset_name"] == "stanfordnlp/imdb"


def test_settings_c_are_warned_of_fp16_and_bring_their_tracker(user, estimator):
    write({f"{name}.csv": "document,summary\nw1 w2,w3\n" for name in ("train", "validation")})
    model = {"model": tiny.save_model(Path("t5"), "t5", "seq2seq"), "report_to": "dvclive"}
    estimator(hyperparameters=yaml.safe_load(scenarios.C) | model, instance_type="ml.g4dn.12xlarge").fit()
    assert "T5 overflows in fp16" in user.read()
    assert user.orders["options"]["learning_rate"] == 1e-4
    assert any(name.startswith("dvclive") for name in user.orders["requirements"])
