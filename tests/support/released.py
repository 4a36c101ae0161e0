"""The programs whose unfinished runs earlier releases left in `tests/fixtures`.

Neither they nor those runs may change. They use only documented names, and paths within a fixture's folder.
"""

import json
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers.trainer_callback import ExportableState

import abreast


def rows():
    return [json.loads(line) for line in Path("../format-1/train.jsonl").read_text().splitlines()]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.unused = nn.Linear(3, 3)
        self.register_buffer("kept", torch.rand(8) > 0.3)
        self.register_buffer("order", torch.randperm(8).short())

    def forward(self, ids):
        states = self.embedding(ids)
        for layer in self.layers:
            states = layer(states).tanh()[..., self.order.long()]
        return states.masked_fill(~self.kept, 0).sum(-1)


def _tagging_loss(model, ids):
    errors = (model(ids) - ids % 3).square()[ids > 0]
    return errors.sum(), len(errors)


def engine_loop(folder, stop=None, **options):
    """Goes on from `folder`, for ten steps in all. Returns the stored state, the losses and the weights."""
    torch.manual_seed(0)
    engine = abreast.Engine(
        Tagger(),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-2, eps=1e-6),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7),
        loss=_tagging_loss,
        collate=lambda examples: nn.utils.rnn.pad_sequence(examples, batch_first=True),
        length=len,
        batch_size=8,
        max_grad_norm=1,
        **options,
    )
    draw = torch.Generator().manual_seed(35)
    sequences = [torch.randint(1, 30, (2 + number * 7 % 13,), generator=draw) for number in range(35)]
    state, losses = engine.load_checkpoint(folder), []
    for step in (step for epoch in range(engine.epoch, 2) for step in engine.steps(sequences, epoch)):
        result = engine.train_step(step)
        losses.append(result.loss)
        if result.step == stop:
            break
    engine.save_checkpoint(folder, best=0.5)
    return state, losses, engine.state_dict()


class Killed(Exception):
    pass


class Counter(transformers.TrainerCallback, ExportableState):
    def __init__(self, kill_after=None):
        self.kill_after, self.steps = kill_after, 0

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        if state.global_step == self.kill_after:
            raise Killed

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


def trainer_script(folder, ranks=1, resume=None, kill_after=None):
    """Trains eight steps. The greatest loss counts as the best, so the first evaluation stays the best."""
    args = abreast.TrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=6 // ranks,
        learning_rate=1e-2,
        adam_epsilon=1e-6,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        restore_callback_states_from_checkpoint=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = abreast.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained("model"),
        args,
        data_collator=_padded,
        train_dataset=rows(),
        eval_dataset=rows()[:6],
        callbacks=[Counter(kill_after)],
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def _padded(examples):
    def column(name, padding):
        return nn.utils.rnn.pad_sequence([torch.tensor(each[name]) for each in examples], True, padding)

    return {"input_ids": column("input_ids", 0), "labels": column("labels", -100)}
