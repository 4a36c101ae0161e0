"""What `train` decides about a stored run, and what it takes from one. Nothing here starts a worker."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from support import tiny
from support.notices import notices_of

import abreast
from abreast.checkpoints.finding import Checkpoint
from abreast.checkpoints.manifest import Manifest
from abreast.checkpoints.migrations import sampled_files, upgrade_record
from abreast.checkpoints.store import CheckpointStore
from abreast.launcher import connect_nodes
from abreast.models.source import load_config
from abreast.options import resolve
from abreast.planner.hardware import find_hardware
from abreast.run import prepare
from abreast.run.identity import public_record
from abreast.run.inference import prepare_inference, resolve_given, resolve_request
from abreast.run.objects import NO_OBJECTS, UserObjects, stored_objects
from abreast.run.resume import PreviousRun, first_attempt
from abreast.run.source import EXPORTED_RECORD, find_source
from abreast.tasks.examples import Examples
from abreast.tasks.preference import DPO

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXTS = [{"text": text} for text in tiny.sentences(6)]
PAIRS = [{"prompt": "w1 w2", "chosen": f" w{number}", "rejected": " w9"} for number in range(4)]
COMMITS = "a" * 40, "b" * 40


@pytest.fixture(autouse=True)
def without_planning(monkeypatch):
    plan = type("Plan", (), {"precision": "fp32", "layout": None})
    monkeypatch.setattr(prepare, "make_plan", lambda *_, **__: plan)
    monkeypatch.setattr(prepare, "_workload", lambda *_, **__: None)


@pytest.fixture
def model(tmp_path):
    return Path(tiny.save_model(tmp_path / "model", "llama", "causal-lm"))


def attempt(stored=None, *, finished=False, objects=NO_OBJECTS, **options):
    """Returns what is decided, the job, and the record as it would be stored."""
    settings, store = resolve({"use_cpu": True, "max_steps": 2, **options}), CheckpointStore(Path("out"))
    stored = stored and upgrade_record(stored)
    start = stored and Checkpoint(store, Manifest(1, True, {}, {"run": stored}))
    previous = PreviousRun(settings, stored, {"steps": 2} if finished else None, start, None)
    with connect_nodes(1, 0, None, 0, 0) as alone:
        made, is_done = first_attempt(settings, objects, previous, store, alone)
    decision = "done" if is_done else "resume" if made.start else "begin"
    return decision, made.job, json.loads(json.dumps(public_record(made.record, settings)))


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_other_outputs_are_made_again_from_the_checkpoint(model):
    options = {"model": model, "train_file": TEXTS}
    stored = attempt(**options)[2]
    assert attempt(stored, finished=True, **options)[0] == "done"
    assert attempt(stored, finished=True, chat_template="{{ 1 }}", **options)[0] == "resume"
    edit_json(model / "generation_config.json", repetition_penalty=1.5)
    assert attempt(stored, finished=True, **options)[0] == "resume"


def test_a_field_beside_the_ids_and_the_labels_belongs_to_the_data(tmp_path):
    bert = tiny.save_model(tmp_path / "bert", "bert", "classification")
    rows = [{"input_ids": [8, 9], "token_type_ids": [0, 0], "labels": number} for number in range(3)]
    stored = attempt(model=bert, train_file=rows)[2]
    with pytest.raises(abreast.UsageError, match="other fields of training data"):
        attempt(stored, model=bert, train_file=[*rows[:2], rows[2] | {"token_type_ids": [0, 1]}])


def test_a_small_edit_in_a_streamed_file_shows_and_a_stream_that_cannot_be_hashed_is_never_done(model):
    file = model.parent / "rows.jsonl"
    options = {"model": model, "train_file": tiny.write_jsonl(file, TEXTS * 9000), "streaming": True}
    stored = attempt(**options)[2]
    assert attempt(stored, finished=True, **options)[0] == "done"
    file.write_text(file.read_text()[:-4] + '_"}\n')
    with pytest.raises(abreast.UsageError, match="streamed files"):
        attempt(stored, finished=True, **options)

    options["train_file"] = TEXTS
    stored = attempt(**options)[2]
    assert (
        attempt(stored, **options)[0] == attempt(stored, finished=True, max_steps=3, **options)[0] == "resume"
    )
    with pytest.raises(abreast.UsageError, match="cannot be compared in full: streamed files"):
        attempt(stored, finished=True, **options)


def test_an_object_with_another_adapter_or_loss_is_another_run(model):
    def given(stored, alpha, factor):
        base = transformers.AutoModelForCausalLM.from_pretrained(model)
        adapted = peft.get_peft_model(base, peft.LoraConfig(lora_alpha=alpha))
        with stored_objects(adapted, None, lambda *_: (factor, 1), None, None) as objects:
            return attempt(stored, finished=bool(stored), objects=objects, model=model, train_file=TEXTS)

    stored = given(None, 8, 1)[2]
    assert given(stored, 8, 1)[0] == "done"
    for cause, changed in {"adapter.lora_alpha: was 8, is now 9": (9, 1), "compute_loss": (8, 2)}.items():
        with pytest.raises(abreast.UsageError, match=cause):
            given(stored, *changed)


def test_a_users_task_is_encoded_with_what_it_reads_now(model):
    last = model.parent / "last.txt"

    class Own(abreast.Task):
        auto_class, collate, loss = "AutoModelForCausalLM", None, None

        def encode(self, row):
            return {"input_ids": [8, int(last.read_text()) if row["number"] == 99 else 8]}

    options = {"model": model, "train_file": [{"number": number} for number in range(100)]}
    for token in (10, 11):
        last.write_text(str(token))
        assert (
            attempt(objects=UserObjects(task=Own), **options)[1].stores["train"][99]["input_ids"][1] == token
        )


def test_a_default_that_has_changed_is_kept_and_a_dropped_option_is_a_change(model, monkeypatch):
    options = {"model": model, "train_file": PAIRS, "task": "dpo"}
    _, begun, stored = attempt(**options)
    monkeypatch.setattr(DPO, "learning_rates", (0.5, 0.5))
    for _ in range(2):
        decision, job, stored = attempt(stored, **options)
        assert (decision, job.settings.learning_rate) == ("resume", begun.settings.learning_rate)
    assert attempt(stored, overwrite_output_dir=True, seed=1, **options)[1].settings.learning_rate == 0.5
    with pytest.raises(abreast.UsageError, match="learning_rate"):
        attempt(attempt(learning_rate=0.25, **options)[2], **options)


def released(name, tmp_path):
    """Returns a record that the second release wrote, which must never be made again, and its options."""
    tiny.tokenizer(False).save_pretrained(tmp_path / "tokenizer")
    options = {"model": FIXTURES / "format-1/model", "tokenizer_name": tmp_path / "tokenizer"}
    options |= {"config_overrides": {"max_position_embeddings": 4096}, "max_steps": 4, "batch_size": 2}
    long_rows = [{"text": " ".join(["w1 w2 w3"] * count)} for count in (400, 5, 380, 7)]
    data = {"train_file": long_rows, "validation_file": long_rows}
    options |= {"train_file": PAIRS, "task": "dpo"} if name == "dpo" else data
    return json.loads((FIXTURES / f"format-2/record-{name}.json").read_text()), options


@pytest.mark.parametrize("name", ["long-rows", "dpo"])
def test_a_released_run_keeps_its_lengths_and_its_rate(name, tmp_path):
    stored, options = released(name, tmp_path)
    anew = attempt(**options)[1]
    assert (anew.task.max_length, anew.settings.learning_rate) == (4096, 1e-6 if name == "dpo" else 5e-5)
    assert attempt(stored, finished=True, **options)[0] == "done"
    for _ in range(2):  # from the release's record, and then from ours
        decision, job, stored = attempt(stored, **options)
        assert (decision, job.task.max_length, job.settings.learning_rate) == ("resume", 1024, 5e-5)


def test_a_released_run_whose_rows_are_now_read_otherwise_is_not_discarded(tmp_path):
    stored, options = released("dpo", tmp_path)
    stored["identity"]["training data"] = "5 examples with the checksum 0"
    with pytest.raises(abreast.UsageError, match=r"(?s)training data.*An earlier release"):
        attempt(stored, overwrite_output_dir=True, **options)


def as_released(record, model):
    """Strip a record of what earlier releases did not store."""
    del record["version"]
    record["identity"]["model"] = sampled_files(model)
    del record["identity"]["mask_own_positives"]
    for name in ("keep_rows_without_targets", "mask_own_positives"):
        record["recipe"]["settings"].pop(name, None)
    return record


def test_a_released_embedding_run_keeps_its_loss(tmp_path):
    bert = tiny.save_model(tmp_path / "bert", "bert", "masked-lm")
    pairs = [{"anchor": f"w{row % 2}", "positive": f"w{row + 9}"} for row in range(4)]
    options = {"model": bert, "train_file": pairs, "task": "embedding"}
    _, anew, record = attempt(**options)
    stored = as_released(record, bert)
    for _ in range(2):  # from the release's record, and then from ours
        decision, job, stored = attempt(stored, **options)
        assert (decision, job.settings.mask_own_positives) == ("resume", False)

    vectors = [torch.eye(2)] * 4  # every candidate is as near as any other
    masked, plain = (
        each.task.differentiate(vectors, list(Examples(each.stores["train"], 0)))[0] for each in (anew, job)
    )
    assert (masked.exp().round().tolist(), plain.exp().round().tolist()) == ([3] * 4, [4] * 4)


@pytest.mark.parametrize("emptied", [1, 3])
def test_a_released_run_keeps_its_rows_without_targets(model, emptied):
    rows = [{"prompt": "w1 " * (20 if row < emptied else 2), "completion": "w2"} for row in range(4)]
    options = {"model": model, "train_file": rows, "max_length": 8}
    stored = as_released(attempt(keep_rows_without_targets=True, **options)[2], model)
    for _ in range(2):
        decision, job, stored = attempt(stored, **options)
        assert (decision, len(job.stores["train"])) == ("resume", 4)


def test_later_checkpoints_of_a_run_of_the_first_release_say_how_it_began(model):
    options = {"model": model, "train_file": TEXTS}
    stored = as_released(attempt(**options)[2], model)
    del stored["parameters_version"], stored["streamed"]
    for _ in range(2):
        decision, job, stored = attempt(stored, streaming=True, **options)
        assert (decision, job.is_streamed, stored["parameters_version"]) == ("resume", False, 1)


def test_a_released_reranker_keeps_its_squared_error(tmp_path):
    bert = tiny.save_model(tmp_path / "bert", "bert", "classification", num_labels=1)
    options = {"model": bert, "train_file": [{"text": f"w{row}", "label": row % 2} for row in range(4)]}
    stored = as_released(attempt(regression=True, **options)[2], bert)
    assert attempt(**options)[1].task.config.problem_type != "regression"
    assert attempt(stored, **options)[1].task.config.problem_type == "regression"


def test_a_hub_name_goes_by_its_commit(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--me--tiny"
    for commit in COMMITS:
        shutil.copytree(model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMITS[0])
    options = {"model": "me/tiny", "cache_dir": tmp_path / "hub", "train_file": TEXTS}
    stored = attempt(**options)[2]

    (repository / "refs/main").write_text(COMMITS[1])
    decision, job, _ = attempt(stored, **options)
    assert (decision, job.settings.model_revision) == ("resume", COMMITS[0])
    with pytest.raises(abreast.UsageError, match=f"--model_revision {COMMITS[0]}"):
        attempt(stored, finished=True, **options)
    assert attempt(stored, finished=True, model_revision=COMMITS[0], **options)[0] == "done"


def test_a_stored_task_is_imported_only_on_the_users_word(model, monkeypatch):
    monkeypatch.chdir(model)
    (model / "named.py").write_text("open('imported', 'w').close()")
    record = attempt(model=model, train_file=TEXTS)[2]
    record["recipe"]["task"] = "named:Task"
    record["recipe"]["settings"]["trust_remote_code"] = True
    (model / EXPORTED_RECORD).write_text(json.dumps(record))
    for call in (
        lambda: abreast.evaluate(model=model, validation_file=TEXTS, use_cpu=True),
        lambda: abreast.predict(model=model, test_file=TEXTS, use_cpu=True),
        lambda: abreast.export(model, model.parent / "exported"),
    ):
        with pytest.raises(abreast.UsageError, match="give it as --task, or add --trust_remote_code"):
            call()
    abreast.export(model, model.parent / "exported", task="causal-lm")
    assert not (model / "imported").exists()
    source = find_source(resolve({"model": model, "trust_remote_code": True}))
    assert source.export_metadata["task"] == "named:Task"


def test_a_module_that_an_adapter_names_is_not_imported(model, monkeypatch):
    monkeypatch.syspath_prepend(model)
    (model / "named_by_adapter.py").write_text("raise SystemExit('imported')")
    adapter = model.parent / "adapter"
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(adapter)
    plain = shutil.copytree(adapter, model.parent / "plain")
    edit_json(adapter / "adapter_config.json", megatron_config={"a": 1}, megatron_core="named_by_adapter")
    with pytest.raises(abreast.UsageError, match="'named_by_adapter' to be imported"):
        abreast.export(adapter, model.parent / "exported", merge_lora=True)
    shutil.copytree(adapter, model, dirs_exist_ok=True)  # transformers loads it with the base
    with pytest.raises(abreast.UsageError, match="'named_by_adapter' to be imported"):
        abreast.export(plain, model.parent / "exported", merge_lora=True)


def test_a_kernel_that_a_config_names_is_not_fetched(model):
    def kernels(**options):
        config = load_config(resolve({"model": model, **options}))
        return config._attn_implementation, config._experts_implementation

    assert kernels(config_overrides={"_attn_implementation": "me/kernel"}) == (None, None)
    edit_json(model / "config.json", attn_implementation="me/kernel", experts_implementation="eager")
    assert kernels() == (None, "eager")
    assert kernels(trust_remote_code=True) == ("me/kernel", "eager")


def test_data_that_could_not_be_trained_on_is_predicted_with_a_notice_unless_it_has_no_targets(model):
    def notices(split, rows):
        layers = [{"model": model, f"{split}_file": rows, "max_length": 8, "use_cpu": True, "devices": 1}]
        request = resolve_request(layers, *resolve_given(layers, split))
        return " ".join(notices_of(prepare_inference, request, find_hardware(request.settings), NO_OBJECTS))

    rows = [{"prompt": "w1 " * words, "completion": "w2"} for words in (2, 20, 20, 20)]
    assert "could not serve" not in notices("test", rows[:1]) + notices("test", [{"prompt": "w1"}])
    assert "could not serve as training data: max_length" in notices("test", rows)
    with pytest.raises(abreast.UsageError, match="no targets"):
        notices("validation", rows)
