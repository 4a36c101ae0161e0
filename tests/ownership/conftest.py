import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import tiny
from support.in_process import run_workers_here

import abreast


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    run_workers_here(monkeypatch)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Two base models, of which only `chatty` has a chat template, and rows for them."""
    root = tmp_path_factory.mktemp("inputs")
    chatty = tiny.save_model(root / "chatty", "llama", "causal-lm", num_hidden_layers=1)
    plain = tiny.save_model(root / "plain", "llama", "causal-lm", num_hidden_layers=1, rms_norm_eps=0.01)
    (root / "plain/chat_template.jinja").unlink()
    rows = [{"prompt": "w1 w2", "completion": text} for text in tiny.sentences(4, most=4)]
    return SimpleNamespace(chatty=chatty, plain=plain, rows=tiny.write_jsonl(root / "rows.jsonl", rows))


@pytest.fixture(scope="session")
def train(inputs):
    options = {"model": inputs.chatty, "train_file": inputs.rows, "max_steps": 1, "batch_size": 2}
    options |= {"lr_scheduler_type": "constant", "learning_rate": 0.01, "save_steps": 1}
    return functools.partial(abreast.train, **options, devices=1, use_cpu=True)


@pytest.fixture
def trainer_of(tmp_path):
    def build(model, tokenizer=None, **changes):
        options = {"output_dir": str(tmp_path / "out"), "max_steps": 2, "save_steps": 1, "report_to": []}
        arguments = abreast.TrainingArguments(**options | changes, use_cpu=True, disable_tqdm=True)
        rows = [{"input_ids": [7, 8, 9], "labels": [7, 8, 9]}] * 8
        return abreast.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)

    return build


@pytest.fixture(scope="session")
def load():
    def load(folder, adapted=False):
        import peft

        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return (
            peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"])) if adapted else model
        )

    return load
