"""What each command does in a folder that holds something else."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import transformers
from support import tiny
from support.in_process import run_workers_here

import abreast
from abreast.cli import main
from abreast.ownership.names import LEDGER

MERGED = {"lora_r": 2, "merge_lora": True}


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def names_in(folder):
    return {file.relative_to(folder).as_posix() for file in contents(folder)}


@pytest.fixture
def out(tmp_path, merged_run):
    """A finished run with an adapter, `merged/`, a chat template and predictions."""
    return shutil.copytree(merged_run, tmp_path / "out")


@pytest.fixture(scope="module")
def merged_run(tmp_path_factory, train, inputs):
    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        run_workers_here(patch)
        train(output_dir=folder, **MERGED, test_file=inputs.rows, generation_max_length=1)
    return folder


@pytest.mark.parametrize(("overwrite", "as_object"), [(False, False), (True, False), (True, True)])
def test_a_run_is_refused_in_the_folder_of_its_base(tmp_path, inputs, train, load, overwrite, as_object):
    base = shutil.copytree(inputs.chatty, tmp_path / "base")
    before = contents(base)
    with pytest.raises(abreast.UsageError, match="holds the base model"):
        train(model=load(base) if as_object else base, output_dir=base, overwrite_output_dir=overwrite)
    assert contents(base) == before


def test_overwriting_spares_the_outputs_that_the_new_run_reads(out, train):
    before = contents(out)
    for option, name in [
        ("model", "merged"),
        ("tokenizer_name", ""),
        ("chat_template", "chat_template.jinja"),
    ]:
        with pytest.raises(abreast.UsageError, match=r"holds the .* which would be replaced"):
            train(output_dir=out, overwrite_output_dir=True, **{option: str(out / name)})
    files = [out / "predictions.jsonl"]
    with pytest.raises(abreast.UsageError, match="holds the train_file"):
        train(output_dir=out, overwrite_output_dir=True, train_file=files, text_column="prediction")
    assert contents(out) == before


@pytest.mark.parametrize("is_released", [False, True])
def test_an_overwritten_run_leaves_only_the_users_files(out, tmp_path, train, inputs, is_released):
    (out / "failure.json").write_text(json.dumps({"headline": "", "cause": ""}))
    if is_released:
        (out / LEDGER).unlink()
    mine = {"merged/model.gguf", "logs/rank-0.log.txt", "checkpoints/step-1/notes.txt", "README.md"}
    for name in mine:
        (out / name).write_text("mine")
    train(output_dir=out, model=inputs.plain, overwrite_output_dir=True, save_strategy="no")
    train(output_dir=tmp_path / "alone", model=inputs.plain, save_strategy="no")
    assert names_in(out) == names_in(tmp_path / "alone") | mine | {"checkpoints/step-1/.abreast-vacated"}
    assert {(out / name).read_text() for name in mine} == {"mine"}


def test_a_preference_runs_reference_goes_with_it(tmp_path, train):
    pairs = [{"prompt": "w1", "chosen": "w2", "rejected": "w3"}] * 2
    train(output_dir=tmp_path, train_file=pairs)
    assert list(tmp_path.glob("reference/*.npy"))
    train(output_dir=tmp_path, overwrite_output_dir=True)
    assert not (tmp_path / "reference").exists()


@pytest.mark.parametrize("is_released", [False, True])
def test_an_edited_file_of_the_model_stops_an_extension_before_it_begins(out, train, is_released):
    if is_released:
        (out / LEDGER).unlink()
        os.utime(out / "run.json", (0, time.time() - 3600))
    (out / "merged/generation_config.json").write_text("{}")
    before = contents(out)
    with pytest.raises(abreast.UsageError, match=r"merged/generation_config\.json (has been|was not)"):
        train(output_dir=out, **MERGED, max_steps=2)
    assert contents(out) == before
    (out / "merged/generation_config.json").unlink()
    assert train(output_dir=out, **MERGED, max_steps=2)["resumed_from_step"] == 1


def test_a_finished_run_whose_weights_have_gone_saves_them_again(out, train, inputs):
    options = {"output_dir": out, **MERGED, "test_file": inputs.rows, "generation_max_length": 1}
    weights = (out / "adapter_model.safetensors").read_bytes()
    (out / "adapter_model.safetensors").unlink()
    train(**options)
    assert (out / "adapter_model.safetensors").read_bytes() == weights
    (out / "chat_template.jinja").unlink()
    train(**options)
    assert (out / "chat_template.jinja").exists()
    shutil.rmtree(out / "merged")
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(abreast.UsageError, match="weights have been moved or replaced"):
        train(**options)


@pytest.mark.parametrize("source", ["", "**/*.jsonl"])
def test_a_run_within_its_data_does_not_read_its_outputs(tmp_path, inputs, train, source):
    shutil.copy(inputs.rows, tmp_path)
    options = {"train_file": str(tmp_path / source), "output_dir": tmp_path / "out"}
    train(**options, test_file=inputs.rows, generation_max_length=1)
    assert train(**options, max_steps=2)["resumed_from_step"] == 1


def test_export_and_predict_replace_no_base_checkpoint_or_file_of_the_user(out, tmp_path, inputs):
    with pytest.raises(abreast.UsageError, match="holds the base model"):
        abreast.export(out / "merged", inputs.chatty, overwrite_output_dir=True)
    theirs = shutil.copytree(inputs.plain, tmp_path / "checkpoint-2")
    for name in ("trainer_state.json", "predictions.jsonl"):
        (theirs / name).write_text("{}")
    before = contents(theirs)
    with pytest.raises(abreast.UsageError, match="belongs to a run"):
        abreast.export(out, theirs, merge_lora=True, overwrite_output_dir=True)
    with pytest.raises(abreast.UsageError, match="not written by abreast"):
        abreast.predict(model=out, output_dir=theirs, overwrite_output_dir=True, devices=1)
    assert contents(theirs) == before


def test_a_linked_log_is_refused_by_train_and_by_run(out, tmp_path, train, capsys):
    (tmp_path / "script.py").write_text("print(1)")
    (out / "logs/rank-0.log").unlink()
    (out / "logs/rank-0.log").symlink_to(tmp_path / "script.py")
    with pytest.raises(abreast.UsageError, match=r"rank-0\.log"):
        train(output_dir=out, overwrite_output_dir=True)
    assert main(["run", "--devices", "1", "--output_dir", str(out), str(tmp_path / "script.py")]) == 2
    assert "rank-0.log is a link" in capsys.readouterr().err
    assert (tmp_path / "script.py").read_text() == "print(1)"


def test_an_adapter_is_saved_beside_its_base_which_stays_as_it_was(tmp_path, inputs, load, trainer_of):
    base = shutil.copytree(inputs.plain, tmp_path / "base")
    before = contents(base)
    trainer = trainer_of(load(base, adapted=True), tiny.tokenizer(), output_dir=str(base))
    trainer.train()
    trainer.save_model()
    trainer.engine.save(base)
    with pytest.raises(abreast.UsageError, match="base model of this adapter"):
        trainer.engine.save(base / "model.safetensors")
    assert contents(base).items() >= before.items()
    assert not (base / "chat_template.jinja").exists()
    assert transformers.AutoTokenizer.from_pretrained(base / "adapter_files").chat_template
    ids = torch.tensor([[7, 8, 9]])
    torch.testing.assert_close(load(base)(ids).logits, trainer.model(ids).logits)
    with pytest.raises(abreast.UsageError, match="base model of the adapter"):
        trainer_of(trainer.model.merge_and_unload()).save_model(str(base))
    assert contents(base).items() >= before.items()


def test_a_trainer_keeps_the_files_of_its_script(tmp_path, inputs, load, trainer_of):
    mine = ["summary.json", "metrics.jsonl", "README.md", "checkpoint-1/notes.txt"]
    for name in mine:
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).write_text("[]")
    trainer = trainer_of(load(inputs.plain, adapted=True), save_total_limit=1)
    trainer.train()
    trainer.save_model()
    trainer.create_model_card()
    assert {(tmp_path / "out" / name).read_text() for name in mine} == {"[]"}
    assert names_in(tmp_path / "out/checkpoint-1") == {"notes.txt", LEDGER}
    (tmp_path / "out/checkpoint-2/adapter_config.json").write_text("{}")
    with pytest.raises(abreast.UsageError, match=r"checkpoint-2/adapter_config\.json .* edited"):
        trainer_of(load(inputs.plain, adapted=True), overwrite_output_dir=True).train()


def test_a_trainer_is_refused_where_it_would_replace_another_run(out, tmp_path, inputs, load, trainer_of):
    with pytest.raises(abreast.UsageError, match="holds a run of `abreast train`"):
        trainer_of(load(inputs.plain), save_strategy="no").train()
    theirs = shutil.copytree(inputs.plain, tmp_path / "theirs/checkpoint-2")
    before = contents(theirs.parent)
    with pytest.raises(abreast.UsageError, match="checkpoint-2"):
        trainer_of(load(inputs.plain), output_dir=str(theirs.parent)).train()
    assert contents(theirs.parent) == before
