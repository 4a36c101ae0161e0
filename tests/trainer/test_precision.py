"""float16 weights, TF32, hub kernels and 8-bit state, as far as they show without a GPU."""

import itertools
from unittest import mock

import pytest
import torch
import transformers
from support import tiny
from support import trainer_scripts as scripts
from support.kernels import tf32_restored

import abreast
from abreast.cluster.devices import configure_kernels

EARLIER_SWITCHES = {
    "none": (lambda: None, False),
    "transformers on": (lambda: transformers.utils.import_utils.enable_tf32(True), True),
    "transformers off": (lambda: transformers.utils.import_utils.enable_tf32(False), False),
    "old": (lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True), True),
    "high": (lambda: torch.set_float32_matmul_precision("high"), True),
    "new": (lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"), True),
}


def trainer_of(model, folder, **arguments):
    arguments = scripts.ARGUMENTS | {"max_steps": 4, "adam_epsilon": 1e-8} | arguments
    args, collator = abreast.TrainingArguments(str(folder), **arguments), transformers.DataCollatorForSeq2Seq
    rows = scripts.text_rows("causal-lm")
    return abreast.Trainer(model, args, collator(tiny.tokenizer()), rows, rows[:4])


def engine_of(model):
    return abreast.Engine(
        model,
        optimizer=torch.optim.AdamW,
        loss=lambda model, batch: (model(batch).logits.sum(), 1),
        collate=torch.tensor,
    )


@pytest.mark.parametrize(("earlier", "tf32"), list(itertools.product(EARLIER_SWITCHES, [True, False, None])))
def test_every_switch_of_tf32_can_be_read_and_agrees(earlier, tf32):
    switch, was_on = EARLIER_SWITCHES[earlier]
    with tf32_restored():
        torch.backends.cuda.matmul.fp32_precision = "none"
        switch()
        configure_kernels(deterministic=False, tf32=tf32)
        is_on = was_on if tf32 is None else tf32
        assert torch.get_float32_matmul_precision() == ("high" if is_on else "highest")
        assert torch.backends.cuda.matmul.allow_tf32 == is_on
        assert (torch.backends.cuda.matmul.fp32_precision == "tf32") == is_on
        assert torch.backends.cudnn.allow_tf32 == (torch.backends.cudnn.conv.fp32_precision == "tf32")
        assert tf32 in (None, torch.backends.cudnn.allow_tf32)


def test_float16_weights_are_refused_with_fp16_and_by_the_engine(tmp_path):
    model = scripts.model_of("llama", "causal-lm").half()
    for start in (trainer_of(model, tmp_path, fp16=True).train, lambda: engine_of(model)):
        with pytest.raises(abreast.UsageError, match=r"float16, such as model.embed_tokens.*model.float\(\)"):
            start()


def test_float16_weights_without_fp16_train_as_fp32_ones_do(tmp_path):
    half, full = (scripts.model_of("llama", "causal-lm").half() for _ in range(2))
    trainer_of(half, tmp_path / "half").train()
    trainer_of(full.float(), tmp_path / "full").train()
    torch.testing.assert_close(half.state_dict(), full.half().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("front_end", ["Trainer", "Engine"])
def test_no_kernels_are_fetched_from_the_hub(front_end, tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, ids):
            return self.inner(ids)

    folder = tiny.save_model(tmp_path / "model", "llama", "causal-lm")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    built = trainer_of(model, tmp_path) if front_end == "Trainer" else engine_of(Wrapper(model))
    with mock.patch.object(transformers.modeling_utils, "kernelize") as kernelize:
        model.train()
        built.evaluate(*[[[3, 4, 5]]] * (front_end == "Engine"))
    kernelize.assert_not_called()


@pytest.mark.parametrize("optim", ["adamw_8bit", "lion_8bit", "rmsprop_bnb_8bit"])
def test_an_8_bit_optimizer_keeps_the_state_of_embeddings_in_fp32(optim, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = scripts.model_of("llama", "causal-lm", intermediate_size=256, vocab_size=256)
    optimizer = trainer_of(model, tmp_path, optim=optim).create_optimizer()
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile its kernels for the CPU
        optimizer.step()
    assert optimizer.state[model.get_input_embeddings().weight]["state1"].dtype == torch.float32
    assert optimizer.state[model.model.layers[0].mlp.up_proj.weight]["state1"].dtype == torch.uint8
