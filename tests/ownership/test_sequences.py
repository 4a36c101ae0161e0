"""Random sequences of commands in shared folders, with kills and with a user's files among them.

OWNERSHIP_SEEDS=100 runs more of them.
"""

import functools
import json
import os
import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from support.in_process import killed_at

import abreast

SEEDS, COMMANDS = int(os.environ.get("OWNERSHIP_SEEDS", 4)), 16
HARMLESS = (
    *("notes.txt", "README.md", "merged/model.gguf", "logs/rank-notes.log", "reference/mine.npy"),
    *("checkpoints/step-1/notes.txt", "checkpoints/step-2/mine.safetensors", "checkpoints/.mine.partial"),
    *("checkpoint-2/model.safetensors", "config.json.partial", ".partial/draft", ".lock", "failure.json"),
)
IN_THE_WAY = (
    *("model.safetensors", "chat_template.jinja", "generation_config.json", "merged/config.json"),
    *("predictions.jsonl", "report.html", "metrics.jsonl", "checkpoints/step-9/weights.pt"),
)
LOADED = ("*.safetensors", "*.jinja", "*config.json", "tokenizer.json")


def model_in(folder, without=()):
    """What a folder loads as: its tensors, and which other files there are."""
    files = [file for pattern in LOADED for file in folder.glob(pattern) if file not in without]
    return {file.name: load_file(file) if file.suffix == ".safetensors" else {} for file in files}


@pytest.fixture(scope="module")
def right(tmp_path_factory, train):
    """The folder that these settings give when nothing else happens to it."""

    @functools.cache
    def folder_of(**settings):
        folder = tmp_path_factory.mktemp("alone")
        train(output_dir=folder, **settings)
        return folder

    return folder_of


class User:
    def __init__(self, seed, root, inputs, train, right):
        self.draw, self.root, self.inputs, self.run, self.right = (
            random.Random(seed),
            root,
            inputs,
            train,
            right,
        )
        self.folders = [root / "a", root / "b"]
        self.files, self.asked, self.finished, self.outcomes = {}, {}, {}, Counter()

    def strew(self):
        """Add a file, or edit the one of that name."""
        file = self.draw.choice(self.folders) / self.draw.choice(HARMLESS * 3 + IN_THE_WAY)
        file.parent.mkdir(parents=True, exist_ok=True)
        self.files[file] = (file.read_bytes() if file.exists() else b"Mine.") + b"\n"
        file.write_bytes(self.files[file])
        self.note_change(file)

    def note_change(self, file):
        if file.name in ("model.safetensors", "config.json", "generation_config.json", "chat_template.jinja"):
            self.finished.pop(file.parent.parent if file.parent.name == "merged" else file.parent, None)

    def new_settings(self):
        adapter = self.draw.choice([{}, {"lora_r": 2}, {"lora_r": 2, "merge_lora": True}])
        return {"model": self.draw.choice([self.inputs.chatty, self.inputs.plain]), "max_steps": 2, **adapter}

    def train(self, folder, settings, **options):
        self.asked[folder] = settings
        earlier = self.finished.pop(folder, None)
        options |= self.draw.choice([{}, {"save_total_limit": 1}])
        try:
            self.run(output_dir=folder, **settings, **options)
        except abreast.UsageError:
            self.finished |= {folder: earlier} if earlier else {}
            raise
        self.finished[folder] = settings

    def begin(self, folder):
        self.train(folder, self.new_settings())

    def overwrite(self, folder):
        self.train(folder, self.new_settings(), overwrite_output_dir=True)

    def resume(self, folder):
        self.train(folder, self.asked.get(folder) or self.new_settings())

    def extend(self, folder):
        self.train(folder, (self.asked.get(folder) or self.new_settings()) | {"max_steps": 3})

    def export(self, folder):
        if settings := self.finished.get(folder):
            place = self.draw.choice([self.root / "export"] * 3 + self.folders)
            merges = bool(settings.get("merge_lora"))
            # It is told to replace a model's files, so the user keeps none of those where it writes.
            if not any(file.parent == place and file.name in IN_THE_WAY for file in self.files):
                abreast.export(folder, place, merge_lora=merges, overwrite_output_dir=True)
                self.require_same(place, self.right(**settings) / ("merged" if merges else ""))

    def predict(self, folder):
        if settings := self.finished.get(folder):
            place = self.draw.choice(self.folders)
            options = {
                "test_file": [{"prompt": "w1 w2"}],
                "generation_max_length": 2,
                "devices": 1,
                "use_cpu": True,
            }
            rows = abreast.predict(model=folder, output_dir=place, overwrite_output_dir=True, **options)
            assert rows == abreast.predict(model=self.right(**settings), **options)
            assert [json.loads((place / "predictions.jsonl").read_text())] == rows

    def act(self):
        commands = [
            self.begin,
            self.resume,
            self.extend,
            self.overwrite,
            self.overwrite,
            self.export,
            self.predict,
        ]
        command, folder = self.draw.choice(commands), self.draw.choice(self.folders)
        if folder not in self.finished and command in (self.export, self.predict):
            command = self.resume if (folder / "run.json").exists() else self.overwrite
        for settings in self.finished.values():
            self.right(**settings)
        try:
            with killed_at(
                self.draw.randrange(120) if self.draw.random() < 0.4 else 10**6, self.root
            ) as kills:
                command(folder)
            outcome = "killed" if kills else "done"
        except abreast.UsageError as refusal:
            outcome = self.follow(str(refusal))
        self.outcomes[outcome] += 1
        print(f"=== {command.__name__} in {folder.name}, {self.asked.get(folder)}: {outcome}")

    def follow(self, refusal):
        """Move the file that a refusal names, which must be one of the user's."""
        print(refusal)
        if (
            "has been edited" in refusal
            or "not written by abreast" in refusal
            or "not a checkpoint" in refusal
        ):
            (file,) = [file for file in self.files if refusal.startswith((f"{file} ", f"{file.parent} "))]
            self.check()
            del self.files[file]
            shutil.rmtree(file.parent) if file.name == "weights.pt" else file.unlink()
            self.note_change(file)
        return "refused"

    def require_same(self, folder, right):
        torch.testing.assert_close(model_in(folder, without=self.files), model_in(right), rtol=0, atol=1e-6)

    def check(self):
        assert {file: file.read_bytes() for file in self.files} == self.files
        for folder, settings in self.finished.items():
            if not any(file in self.files for pattern in LOADED for file in folder.glob(pattern)):
                self.require_same(folder, self.right(**settings))
            if folder / "merged/config.json" not in self.files:
                self.require_same(folder / "merged", self.right(**settings) / "merged")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_file_of_the_user_changes_and_every_finished_model_is_right(seed, tmp_path, inputs, train, right):
    user = User(seed, tmp_path, inputs, train, right)
    for _ in range(COMMANDS):
        user.act()
        user.check()
        if user.draw.random() < 0.7:
            user.strew()
    assert user.outcomes["done"], user.outcomes
