"""What users' Trainer scripts hold, in miniature. Each function returns a Trainer's keyword arguments."""

import random

import datasets
import numpy as np
import torch
import transformers

from support import tiny

GLOBAL_BATCH, ROWS = 6, 27
ARGUMENTS = {
    "learning_rate": 1e-3,
    "weight_decay": 0.1,
    "adam_epsilon": 1e-6,
    "num_train_epochs": 2,
    "warmup_steps": 2,
    "logging_steps": 1,
    "per_device_eval_batch_size": 4,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}


def model_of(model_type, task, **changes):
    torch.manual_seed(0)
    return tiny.AUTO_CLASSES[task].from_config(tiny.config(model_type, **changes))


def text_rows(task):
    rows = tiny.id_rows(task, ROWS)
    return [row | {"attention_mask": [1] * len(row["input_ids"]), "note": "unused"} for row in rows]


def accuracy(prediction):
    return {"accuracy": np.mean(prediction.predictions.argmax(-1) == prediction.label_ids)}


def _script(model, rows, **others):
    return {"model": model, "train_dataset": rows, "eval_dataset": rows, **others}


def classification():
    rows = datasets.Dataset.from_list(text_rows("classification")).rename_column("labels", "label")
    model = model_of("bert", "classification", num_labels=3)
    return _script(model, rows, processing_class=tiny.tokenizer(), compute_metrics=accuracy)


def causal():
    rows = [{"input_ids": row["input_ids"]} for row in text_rows("causal-lm")]
    return _script(
        model_of("llama", "causal-lm"),
        rows,
        data_collator=transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False),
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=lambda each: {"right": np.mean(each.predictions[:, :-1] == each.label_ids[:, 1:])},
    )


def forking():
    collator = transformers.DataCollatorForSeq2Seq(tiny.tokenizer())
    return _script(
        model_of("llama", "causal-lm"), tiny.forking_rows("causal-lm", ROWS), data_collator=collator
    )


class Restless(torch.utils.data.Dataset):
    """The last token is predicted from one token alone. What precedes that differs in each read."""

    def __len__(self):
        return ROWS

    def __getitem__(self, number):
        ids = [random.SystemRandom().choice([20, 21])] * 12 + [10 + number] * 2
        return {"input_ids": ids, "labels": [-100] * 13 + ids[-1:]}


def restless():
    model = model_of("mistral", "causal-lm", sliding_window=1)
    return _script(model, Restless(), data_collator=transformers.DataCollatorForSeq2Seq(tiny.tokenizer()))


def seq2seq():
    model = model_of("t5", "seq2seq")
    return _script(
        model,
        text_rows("seq2seq"),
        data_collator=transformers.DataCollatorForSeq2Seq(tiny.tokenizer(), model),
        compute_metrics=lambda each: {"sum": each.predictions.sum(), "labels": each.label_ids.sum()},
        # transformers' Seq2SeqTrainer would count a short last batch as a full one.
        args={"predict_with_generate": True, "generation_max_length": 6, "per_device_eval_batch_size": 3},
    )


def tags():
    torch.manual_seed(0)
    model = transformers.AutoModelForTokenClassification.from_config(tiny.config("bert", num_labels=3))
    rows = [
        row | {"labels": [-100] + [each % 3 for each in row["input_ids"][1:]]} for row in text_rows("tags")
    ]
    return _script(
        model, rows, data_collator=transformers.DataCollatorForTokenClassification(tiny.tokenizer())
    )


def dropout():
    return tags() | {
        "model": model_of("bert", "token-classification", num_labels=3, **tiny.own_dropout("bert"))
    }


def _pictures():
    draw = torch.Generator().manual_seed(0)
    return [{"pixel_values": torch.randn(3, 8, 8, generator=draw), "labels": n % 3} for n in range(ROWS)]


def images():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=3, **shape)
    model = transformers.ViTForImageClassification(config)
    return _script(model, _pictures(), compute_metrics=accuracy, args={"dataloader_num_workers": 1})


def speech():
    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["labels"]) for row in rows], True, -100)
        return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}

    torch.manual_seed(0)
    lengths = {"num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 16}
    shape = {name: value for name, value in tiny.SHAPES["bart"].items() if name != "max_position_embeddings"}
    ids = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**shape, **lengths, **ids)
    )
    rows = [{"input_features": torch.randn(4, 12), "labels": row["labels"]} for row in text_rows("seq2seq")]
    return _script(model, rows, data_collator=collate)


def loss_function():
    def focal(outputs, labels, num_items_in_batch):
        losses = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="none")
        return (losses * (1 - (-losses).exp()) ** 2).sum() / num_items_in_batch

    return classification() | {"compute_loss_func": focal}


def own_optimizer():
    script = classification()
    optimizer = torch.optim.SGD(script["model"].parameters(), 0.1, momentum=0.9)
    return script | {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5))}


def class_weights():
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels = inputs.pop("labels")
        outputs = self.model(**inputs)
        loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))(outputs.logits, labels)
        return (loss, outputs) if return_outputs else loss

    return classification() | {"methods": {"compute_loss": compute_loss}}


def in_batch_negatives():
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        scores = 50 * outputs.logits @ outputs.logits.T
        loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))
        return (loss, outputs) if return_outputs else loss

    return classification() | {"methods": {"compute_loss": compute_loss}}


def batch_norm():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    return _script(transformers.ResNetForImageClassification(config), _pictures())


class Augmented:
    def __init__(self):
        self.rows = _pictures()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = torch.randn(3, 8, 8) * random.random() + np.random.rand()
        return self.rows[index] | {"pixel_values": self.rows[index]["pixel_values"] + noise}


def augmented():
    return images() | {"train_dataset": Augmented()}


def masked():
    collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm_probability=0.4)
    rows = [{"input_ids": row["input_ids"]} for row in text_rows("masked-lm")]
    return _script(model_of("bert", "masked-lm"), rows, data_collator=collator)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def stream():
    script = causal()
    rows = Stream(script["train_dataset"])
    return script | {"train_dataset": rows, "eval_dataset": rows, "args": {"max_steps": 8}}


def hub_stream():
    script = classification()
    rows = script["train_dataset"].to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=8)
    return script | {"train_dataset": rows, "args": {"max_steps": 8}}


def own_sampler():
    def _get_train_sampler(self, train_dataset=None):
        generator = torch.Generator().manual_seed(3)
        return torch.utils.data.WeightedRandomSampler(range(1, ROWS + 1), ROWS, generator=generator)

    return classification() | {"methods": {"_get_train_sampler": _get_train_sampler}}


def own_loader():
    def get_train_dataloader(self):
        batches = [[2 * each, 2 * each + 1] for each in reversed(range(ROWS // 2))]
        collate = transformers.default_data_collator
        loader = torch.utils.data.DataLoader(self.train_dataset, batch_sampler=batches, collate_fn=collate)
        return self.accelerator.prepare(loader)

    return images() | {"methods": {"get_train_dataloader": get_train_dataloader}}


def sharded_loader():
    """The script gives each rank its own batches, as a list that no sampler describes."""

    def get_train_dataloader(self):
        rows = self.train_dataset
        batches = [transformers.default_data_collator(rows[at : at + 2]) for at in range(0, ROWS - 1, 2)]
        return batches[self.args.process_index :: self.args.world_size]

    return images() | {"methods": {"get_train_dataloader": get_train_dataloader}}


class Thawing(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model=None, **_):
        model.bert.requires_grad_(state.global_step >= 2)
        model.classifier.requires_grad_(state.global_step < 6)


def thawing():
    script = classification()
    optimizer = torch.optim.AdamW(script["model"].parameters(), 1e-3, eps=1e-6)
    script["model"].bert.requires_grad_(False)
    return script | {"optimizers": (optimizer, None), "callbacks": [Thawing()]}


class Masking(transformers.TrainerCallback):
    """Edits the gradients before the update, and keeps an average of the weights after it."""

    def __init__(self, model):
        self.average, self.norms = torch.optim.swa_utils.AveragedModel(model), []

    def on_pre_optimizer_step(self, args, state, control, model=None, **_):
        model.classifier.weight.grad[0] = 0

    def on_optimizer_step(self, args, state, control, model=None, **_):
        self.norms.append(model.classifier.weight.grad.norm().item())

    def on_step_end(self, args, state, control, model=None, **_):
        self.average.update_parameters(model)


def masking():
    script = classification()
    return script | {"callbacks": [Masking(script["model"])]}


def gathering():
    """As TRL's trainers do, the loss collects a figure from all ranks."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        self.seen = self.accelerator.gather(outputs.loss.detach()[None])
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    script = images()
    return script | {"train_dataset": script["train_dataset"][:26], "methods": {"compute_loss": compute_loss}}


def best_model():
    saving = {"save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": True}
    schedule = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    stopping = {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    return classification() | stopping | {"args": saving | schedule | {"num_train_epochs": 5}}


def trainer_for(library, script, folder, **arguments):
    """`library` is abreast or transformers."""
    given = script()
    arguments = ARGUMENTS | given.pop("args", {}) | arguments
    kind = "Seq2Seq" * ("predict_with_generate" in arguments)
    trainer_class = getattr(library, f"{kind}Trainer")
    if methods := given.pop("methods", None):
        trainer_class = type("Own", (trainer_class,), methods)
    return trainer_class(args=getattr(library, f"{kind}TrainingArguments")(str(folder), **arguments), **given)
