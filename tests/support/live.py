"""Model objects with their objectives, as a Trainer gives them to the planner."""

import copy

import numpy as np
import torch
import transformers

from abreast.cluster.ranks import join_ranks
from abreast.options import Settings
from abreast.parallel.splitting import ExampleSize
from abreast.planner.live import plan_for_model
from abreast.tasks.causal_lm import CausalLM
from abreast.tasks.examples import Example
from abreast.tasks.objective import Objective
from abreast.tasks.text.vocabulary import Vocabulary
from support import tiny


def settings_of(**options):
    return Settings(**{"precision": "fp32", "context_parallel": 1, "save_strategy": "no"} | options)


class Own(Objective):
    """A user's collator and loss."""

    def __init__(self, loss=lambda model, batch: model(**batch).loss, size=lambda example: ExampleSize(1)):
        self._loss, self._size = loss, size

    def size(self, example):
        return self._size(example)

    def collate(self, examples):
        if self.size(examples[0]).alone:
            (batch,) = examples
            return batch
        return transformers.default_data_collator(examples)

    def training_loss(self, model, batch):
        return self._loss(model, batch), 1


def llama(dtype=torch.float32, **changes):
    return transformers.AutoModelForCausalLM.from_config(tiny.config("llama", **changes), dtype=dtype)


def built_in(model, task_class=CausalLM, **options):
    settings, config = settings_of(model="a model", **options), copy.deepcopy(model.config)
    task = task_class(settings, config, Vocabulary(settings, config, None))
    task.load_metadata(None)
    return task


def texts(*lengths):
    draw = np.random.default_rng(0)
    rows = (draw.integers(len(tiny.SPECIAL), tiny.VOCABULARY, length) for length in lengths)
    return [Example({"input_ids": ids, "labels": ids}) for ids in rows]


def in_tokens(example):
    return ExampleSize(len(example["input_ids"]))


def vit():
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=64, patch_size=8, **shape)
    )


def images(count):
    return [{"pixel_values": torch.randn(3, 64, 64), "labels": number % 2} for number in range(count)]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def plan_of(
    model, objective, examples, optimizer=adamw, batch_size=None, most_tokens=None, steps=2, **options
):
    return plan_for_model(
        *(model, objective, examples, settings_of(**options), join_ranks()),
        optimizer=optimizer,
        batch_size=batch_size or len(examples),
        steps=steps,
        most_tokens=most_tokens,
    )
