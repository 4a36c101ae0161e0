"""The real hub client against a stand-in on loopback."""

import json
import shutil
import socket
import threading
import time
from collections import defaultdict
from types import SimpleNamespace

import peft
import pytest
import transformers
import yaml
from huggingface_hub import constants, hf_hub_download
from support import reported, tiny
from support.hub import Hub, Repo, running_hub
from support.notices import notices_of
from support.reported import SUMMARY

import abreast
from abreast.checkpoints.manifest import Manifest
from abreast.errors import UsageError
from abreast.ownership.model_folder import model_of_run
from abreast.reporting import HubUploads, UploadError, check_destinations
from abreast.reporting.hub import repository as hub_repository
from abreast.reporting.hub import uploads

FACTS = {
    "task": "classification",
    "auto_class": "AutoModelForSequenceClassification",
    "examples": {"train": 1558},
}
MODEL = {"config.json": "{}", "model.safetensors": "weights", "tokenizer.json": "{}", "spiece.model": "x"}
PATIENCE = 60


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """The client reads its variables on import, so in this process its constants stand for them."""
    with running_hub() as hub:
        monkeypatch.setenv("HF_TOKEN", "")
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_TOKEN_PATH": hub.environment["HF_TOKEN_PATH"],
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The seconds that abreast would have slept before each retry."""
    by_thread = defaultdict(list)  # the check of an earlier test may still be retrying
    clock = SimpleNamespace(sleep=lambda seconds: by_thread[threading.get_ident()].append(seconds))
    monkeypatch.setattr(hub_repository, "time", clock)
    return by_thread[threading.get_ident()]


@pytest.fixture
def out(tmp_path):
    return fill(tmp_path / "tuned", MODEL)


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def pushing(out, **options):
    return reported.settings(**{"output_dir": out, "push_to_hub": True, "hub_token": Hub.TOKEN} | options)


def push(out, summary=SUMMARY, **options):
    with HubUploads(pushing(out, **options), out) as uploading:
        return uploading.finish(summary, FACTS)


def save_model(uploading, step):
    folder = fill(uploading.stage / f"model-{step}", MODEL | {"model.safetensors": f"step {step}"})
    uploading.model_saved(step, folder)
    return folder


def save_checkpoint(uploading, out, step, state=None):
    shard = f"shard-{step}.safetensors"
    manifest = Manifest(step, True, {shard: {}}, state or {}).text()
    folder = fill(out / f"checkpoints/step-{step}", {shard: "state", "manifest.json": manifest})
    uploading.checkpoint_saved(step, folder)
    return folder


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_check_makes_the_repository_and_says_who_can_see_it(hub, out):
    (notice,) = notices_of(check_destinations, pushing(out))
    assert notice == f"The model goes to {hub.url}/me/tuned, which is private."
    assert hub.repos["me/tuned"].private
    assert notices_of(check_destinations, pushing(out, hub_model_id="open", hub_private_repo=False))[
        0
    ].endswith("is public.")
    assert notices_of(check_destinations, pushing(out, hub_model_id="open"))[0].endswith(
        "me/open, which is public."
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hub_token": None}, "needs a hub token. Run `hf auth login`"),
        ({"hub_token": "an-old-secret"}, "does not accept the token"),
        ({"hub_token": Hub.READ_TOKEN}, "may not write to tuned"),
        ({"hub_token": Hub.READ_TOKEN, "hub_model_id": "me/public"}, "may not write to me/public"),
        ({"hub_model_id": "others/model"}, "may not write to others/model"),
        ({"hub_model_id": "a/b/c"}, "'a/b/c' cannot name a repository"),
        ({"hub_model_id": "me/public", "hub_private_repo": True}, "exists and is public"),
        ({"hub_strategy": "checkpoint", "checkpoint_uri": "s3://bucket"}, "Give hub_strategy every_save"),
    ],
)
def test_a_refusal_comes_before_training(hub, out, options, message):
    hub.repos["me/public"] = Repo()
    with pytest.raises(UsageError, match=message) as refusal:
        check_destinations(pushing(out, **options))
    assert "secret" not in str(refusal.value)
    assert list(hub.repos) == ["me/public"]


def test_a_hub_out_of_reach_is_refused(hub, out, monkeypatch):
    hub.gate.clear()
    with monkeypatch.context() as impatient:
        impatient.setattr(uploads, "SECONDS_TO_ANSWER", 0.1)
        with pytest.raises(UsageError, match="no answer"):
            check_destinations(pushing(out))
    hub.is_holding.wait(PATIENCE)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(UsageError, match=r"cannot use tuned at http://127.* \(ConnectError"):
        check_destinations(pushing(out))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="HF_HUB_OFFLINE"):
        check_destinations(pushing(out))


def test_only_the_model_and_its_card_go_up(hub, out, tmp_path, capfd):
    others = ["logs/rank-0.log", "checkpoints/step-4/shard-1.safetensors", ".lock-0", "run.json", ".env"]
    fill(
        out, dict.fromkeys([*others, "train.csv", "train.py", "predictions.jsonl", "report.html"], Hub.TOKEN)
    )
    url = push(out, model="google-t5/t5-small", dataset_name="nyu-mll/glue", source_prefix=f"|{Hub.TOKEN}")
    repo = hub.repos["me/tuned"]
    assert (url, repo.commits) == (f"{hub.url}/me/tuned", ["End of training"])
    assert repo.files == {name: (out / name).read_bytes() for name in [*MODEL, "README.md"]}
    assert capfd.readouterr() == ("", "abreast: Uploading the model to the hub.\n")
    with open(hf_hub_download("me/tuned", "README.md", endpoint=hub.url, cache_dir=tmp_path)) as file:
        _, metadata, text = file.read().split("---\n", 2)
    assert yaml.safe_load(metadata) == {
        "library_name": "transformers",
        "pipeline_tag": "text-classification",
        "base_model": "google-t5/t5-small",
        "datasets": ["nyu-mll/glue"],
        "tags": ["abreast"],
    }
    for part in ('Classification.from_pretrained("me/tuned")', "1,558 examples", "| eval_loss | `0.5` |"):
        assert part in text
    assert r"| source_prefix | `\|***` |" in text


def test_an_adapter_goes_up_with_its_merged_model_and_no_local_path(hub, out, tmp_path):
    adapter = {
        "adapter_config.json": json.dumps({"base_model_name_or_path": str(tmp_path), "r": 4}),
        "adapter_model.safetensors": "a",
        "merged/model.safetensors": "m",
    }
    fill(out, adapter | {"tokenizer.json": '{"vocab": ["/usr/bin"]}'})
    fill(
        out,
        {
            "config.json": json.dumps(
                {"text_config": {"_name_or_path": str(tmp_path)}, "id2label": ["/Arts/Music"]}
            )
        },
    )
    push(out, model=tmp_path, lora_r=4, merge_lora=True, hub_revision="trial")
    repo = hub.repos["me/tuned"]
    assert repo.files == {}
    assert repo.branches["trial"].keys() == {*adapter, *MODEL, "README.md"} - {"model.safetensors"}
    card = (out / "README.md").read_text()
    assert 'PeftModel.from_pretrained(base, "me/tuned", revision="trial")' in card
    assert "base_model" not in card
    files = repo.branches["trial"]
    assert not [name for name, content in files.items() if str(tmp_path).encode() in content]
    assert json.loads(files["adapter_config.json"]) == {"base_model_name_or_path": None, "r": 4}
    assert (b"/Arts/Music" in files["config.json"], b"/usr/bin" in files["tokenizer.json"]) == (True, True)
    assert str(tmp_path) in (out / "adapter_config.json").read_text()

    fill(out, {"adapter_config.json": '{"base_model_name_or_path": "google-t5/t5-small"}'})
    push(out, model="google-t5/t5-small", lora_r=4)
    assert b"google-t5/t5-small" in repo.files["adapter_config.json"]
    assert b'AutoPeftModelForSequenceClassification.from_pretrained("me/tuned")' in repo.files["README.md"]


def test_a_checkpoint_goes_up_whole_and_without_local_paths(hub, out):
    task = fill(out, {"own.py": ""}) / "own.py"
    recipe = {"task": f"{task}:Own", "settings": {"model": str(out), "source_prefix": "/no_think </a/b>"}}
    state = {"recipe": recipe, "origin": f"{out}/gone", "warnings": [f"A row of {out}/a.csv, line 3."]}
    with HubUploads(pushing(out, hub_strategy="checkpoint"), out) as uploading:
        save_checkpoint(uploading, out, 1, state)
        uploading.finish(SUMMARY, FACTS)
    assert Manifest.parse(hub.repos["me/tuned"].files["last-checkpoint/manifest.json"], "").state == {
        "recipe": {"task": "***:Own", "settings": recipe["settings"] | {"model": "***"}},
        "origin": "***",
        "warnings": ["A row of ***, line 3."],
    }


def test_a_trainers_repository_is_private_and_keeps_paths_and_edits(hub, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save_model(tmp_path / "b", "llama", "causal-lm")
    )
    arguments = abreast.TrainingArguments(str(tmp_path / "mine"), hub_token=Hub.TOKEN, use_cpu=True)
    trainer = abreast.Trainer(
        peft.get_peft_model(base, peft.LoraConfig(r=2)),
        arguments,
        processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path / "b"),
    )
    trainer.push_to_hub()
    repo = hub.repos["me/mine"]
    assert repo.private
    assert {"README.md", "adapter_config.json", "tokenizer_config.json"} <= repo.files.keys()
    assert not [name for name, content in repo.files.items() if str(tmp_path).encode() in content]
    repo.files["README.md"] = b"Edited on the hub."
    trainer.push_to_hub(tags=["new"])
    assert repo.files["README.md"] == b"Edited on the hub."


def test_all_that_a_save_wrote_goes_up_and_takes_the_place_of_the_earlier_model(hub, tmp_path):
    older = {"model-00001-of-00001.safetensors": "w", "modules.json": "[]", "1_Pooling/config.json": "{}"}
    for files in ({"config.json": "{}"} | older, MODEL):
        with model_of_run(out := tmp_path / "tuned") as stage:
            fill(stage, files)
        push(out)
        assert hub.repos["me/tuned"].files.keys() == {*files, "README.md"}


def test_the_weights_of_a_releases_upload_are_replaced_and_its_card_is_not(hub, out):
    older = ["model.safetensors.index.json", "model-00001-of-00001.safetensors", "adapter_config.json"]
    files = dict.fromkeys([*older, "LICENSE", "README.md"], b"old")
    hub.repos["me/tuned"] = repo = Repo(branches={"main": files}, history=[("End of training", "Run 0", {})])
    push(out)
    assert (repo.files.keys(), repo.files["README.md"]) == ({*MODEL, "README.md", "LICENSE"}, b"old")


def test_no_file_of_the_users_is_replaced_or_deleted(hub, out, caplog):
    mine = dict.fromkeys(["README.md", "spiece.model", "chat_template.jinja"], b"mine")
    hub.repos["me/tuned"] = repo = Repo(branches={"main": mine | {"model.safetensors": b"mine"}})
    with pytest.raises(UsageError, match=r"would replace model\.safetensors"):
        check_destinations(pushing(out))
    push(out, hub_revision="trial")
    assert (repo.files["model.safetensors"], repo.branches["trial"]["model.safetensors"]) == (
        b"mine",
        b"weights",
    )

    hub.repos["me/tuned"] = repo = Repo(branches={"main": dict(mine)})
    caplog.clear()
    with HubUploads(pushing(out), out) as uploading:
        uploading.finish(SUMMARY, FACTS)
    assert {name: repo.files[name] for name in mine} == mine
    assert {line.split()[0] for line in caplog.messages[1:]} == mine.keys()

    repo.files["config.json"] = b"edited"
    push(fill(out, {"model.safetensors": "newer"}))
    assert (repo.files["config.json"], repo.files["model.safetensors"]) == (b"edited", b"newer")
    with pytest.raises(UploadError, match=r"would replace config\.json"):
        push(fill(out, {"config.json": '{"hidden_size": 8}'}))


@pytest.mark.parametrize(
    ("view", "faults", "expected"),
    [
        ("commit", [(status, {}) for status in (429, 503, 408, 409, 412)], [1, 2, 4, 8, 16]),
        ("commit", [(429, {"Retry-After": "120"})], [120]),
        ("commit", [(429, {"RateLimit": '"api";r=0;t=55'})], [56]),
        ("commit", [(502, {"RateLimit": '"api";r=400;t=55'})], [1]),
        *((view, [(429, {})], [1]) for view in ("create", "check_write", "info", "validate_card")),
    ],
)
def test_a_transient_error_is_retried_when_the_hub_says(hub, out, pauses, view, faults, expected, caplog):
    hub.faults[view] = list(faults)
    with HubUploads(pushing(out), out) as uploading:
        uploading.finish(SUMMARY, FACTS)
    assert (pauses, hub.repos["me/tuned"].commits) == (expected, ["End of training"])
    assert (f"pause of {expected[0]} s" in caplog.messages[-1]) == (expected[0] > 16)


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([(429, {})] * 6, [1, 2, 4, 8, 16]),
        ([(429, {"Retry-After": "400"})] * 2, [400]),
        ([(400, {})], []),
    ],
)
def test_retries_end_with_the_hubs_error(hub, out, pauses, faults, expected, caplog):
    hub.faults["commit"] = list(faults)
    with pytest.raises(UploadError, match="Try again later"):
        push(out)
    assert (pauses, hub.repos["me/tuned"].commits) == (expected, [])


def test_a_commit_whose_response_is_lost_is_made_once(hub, out, pauses):
    hub.lost_responses = 1
    push(out)
    assert (pauses, hub.repos["me/tuned"].commits) == ([1], ["End of training"])


def test_a_failed_upload_is_mended_by_a_rerun_and_a_further_one_changes_nothing(hub, out):
    hub.refuses_commits = True
    with pytest.raises(UploadError, match=r"(?s)storage limit.*safe in .*again without overwrite_output_dir"):
        push(out, overwrite_output_dir=True)
    assert {file.name for file in out.iterdir()} == {*MODEL, "README.md", ".abreast-files.json"}
    hub.refuses_commits = False
    push(out)
    repo = hub.repos["me/tuned"]
    repo.files["README.md"] = b"Edited on the hub."
    push(out)
    assert (repo.commits, repo.files["README.md"]) == (["End of training"], b"Edited on the hub.")
    push(out, SUMMARY | {"steps": 8})
    assert repo.files.pop("README.md") == b"Edited on the hub."
    push(out, SUMMARY | {"steps": 7})
    push(out, SUMMARY | {"steps": 8})
    assert b"| steps | `8` |" in repo.files["README.md"]


def test_a_slow_hub_holds_nothing_up_and_gets_the_newest_save(hub, out):
    with HubUploads(pushing(out), out) as uploading:
        assert uploading.wants_models
        hub.gate.clear()
        first = save_model(uploading, 1)
        assert hub.is_holding.wait(PATIENCE)
        overtaken, newest = save_model(uploading, 2), save_model(uploading, 3)
        save_checkpoint(uploading, out, 3)
        assert (first.exists(), overtaken.exists()) == (True, False)
        hub.gate.set()
        wait_until(lambda: not newest.exists())
        uploading.finish(SUMMARY, FACTS)
    weights = [files["model.safetensors"] for _, _, files in hub.repos["me/tuned"].history]
    assert weights == [b"step 1", b"step 3", b"weights"]
    assert not uploading.stage.exists()


@pytest.mark.parametrize(
    ("strategy", "places"),
    [
        ("end", {}),
        ("checkpoint", {"last-checkpoint": 3}),
        ("all_checkpoints", {f"checkpoints/step-{step}": step for step in (1, 2, 3)}),
    ],
)
def test_checkpoints_go_up_as_the_strategy_says_even_if_pruned(hub, out, strategy, places):
    with HubUploads(pushing(out, hub_strategy=strategy), out) as uploading:
        assert uploading.wants_models == (strategy != "end")
        hub.gate.clear()
        for step in (1, 2, 3):
            shutil.rmtree(save_checkpoint(uploading, out, step))
        hub.gate.set()
        uploading.finish(SUMMARY, FACTS)
    assert {name for name in hub.repos["me/tuned"].files if "/" in name} == {
        f"{place}/{name}"
        for place, step in places.items()
        for name in ("manifest.json", f"shard-{step}.safetensors")
    }


def test_failures_in_the_background_cost_one_line(hub, out, caplog):
    with HubUploads(pushing(out), out) as uploading:
        hub.refuses_commits = True
        for step in (1, 2):
            folder = save_model(uploading, step)
            wait_until(lambda folder=folder: not folder.exists())
        (line,) = caplog.messages
        hub.refuses_commits = False
        uploading.finish(SUMMARY, FACTS)
    assert line.startswith("The model of step 1 did not reach the hub")
    assert hub.repos["me/tuned"].commits == ["End of training"]


def test_without_push_to_hub_nothing_happens(hub, out, caplog):
    with HubUploads(pushing(out, push_to_hub=False, hub_strategy="checkpoint"), out) as uploading:
        save_checkpoint(uploading, out, 1)
        assert (uploading.wants_models, uploading.finish(SUMMARY, FACTS)) == (False, None)
    assert not hub.repos
    assert not caplog.messages
    assert not (out / "README.md").exists()
