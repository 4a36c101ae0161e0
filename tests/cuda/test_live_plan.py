"""The plan for a model object against the allocator's peak in its steps."""

import functools
import gc

import peft
import pytest
import torch
from support import live
from support.live import Own, plan_of

from abreast.cluster.ranks import join_ranks
from abreast.engine.builder import PlannedEngine

pytestmark = pytest.mark.simulated  # on a real card, cuBLAS's workspaces would outweigh these models

WIDE = {"hidden_size": 128, "intermediate_size": 256, "max_position_embeddings": 1024, "head_dim": 64}
LONG_TAIL = (300, *[12] * 23)


def built_in(model, *lengths):
    return model, live.built_in(model), live.texts(*lengths)


def lora():
    return peft.get_peft_model(live.llama(torch.float16, **WIDE), peft.LoraConfig(r=4, task_type="CAUSAL_LM"))


def masked_texts():
    return [dict(each, attention_mask=[1] * 249 + [0]) for each in live.texts(250, 250)]


def plain():
    layers = [torch.nn.Linear(512, 256), torch.nn.GELU(), torch.nn.Linear(256, 256), torch.nn.LayerNorm(256)]
    objective = Own(lambda model, batch: model(batch["x"]).square().mean())
    layers[0].register_buffer("table", torch.zeros(2**16))
    return torch.nn.Sequential(*layers), objective, [{"x": torch.randn(64, 512)} for _ in range(16)]


CASES = {
    "llama": lambda: built_in(live.llama(**WIDE), *LONG_TAIL),
    "llama in bf16": lambda: built_in(live.llama(torch.bfloat16, **WIDE), 250, 250),
    "peft": lambda: built_in(lora(), 250, 250),
    "own collator": lambda: (live.llama(**WIDE), Own(size=live.in_tokens), masked_texts()),
    "vit": lambda: (live.vit(), Own(), live.images(8)),
    "plain": plain,
}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        *((case, {"precision": "fp32"} if "bf16" in case else {}) for case in CASES),
        ("vit", {"precision": "fp32", "activation_checkpointing": True}),
    ],
    ids=str,
)
def test_the_plan_is_the_peak_of_the_steps(case, options):
    ranks = join_ranks()
    gc.collect()
    before = torch.cuda.memory_allocated()
    model, objective, examples = CASES[case]()
    tokens = sum(objective.size(example).tokens for example in examples)
    model.to(ranks.device)
    generator, held = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    plan = plan_of(model, objective, examples, most_tokens=tokens, **{"precision": "auto"} | options)
    assert (plan.fits, plan.warnings) == (True, [])
    assert torch.cuda.max_memory_allocated() < held + 2**12
    assert torch.equal(torch.cuda.get_rng_state(), generator)

    optimizer = functools.partial(torch.optim.AdamW, fused=True)
    engine = PlannedEngine(
        model, objective, plan.precision, plan.layout, batch_size=len(examples), optimizer=optimizer
    )
    torch.cuda.reset_peak_memory_stats()
    for epoch in range(2):
        for step in engine.steps(examples, epoch):
            engine.train_step(step)
    ratio = plan.memory.tensors / (torch.cuda.max_memory_allocated() - before)
    assert 0.97 < ratio < 1.1


def test_a_loss_may_use_what_it_keeps_on_the_gpu():
    device = join_ranks().device
    teacher, weights, seen = (
        live.vit().to(device),
        torch.ones(2, device=device),
        torch.zeros((), device=device),
    )

    def loss(model, batch):
        logits, taught = model(**batch).logits, teacher(batch["pixel_values"].cuda()).logits
        seen.add_(logits.detach().sum())
        weighted = torch.nn.functional.cross_entropy(logits, batch["labels"].to(device), weights)
        return weighted + (logits - taught).square().mean()

    assert not plan_of(live.vit(), Own(loss), live.images(4), precision="auto").warnings
    assert seen.item() == 0
    assert all(weight.grad is None and weight.requires_grad for weight in teacher.parameters())


def test_memory_is_set_aside_for_graphs_only_where_they_can_run():
    assert plan_of(*CASES["llama"](), steps=1000).layout.graph_pool
    assert not plan_of(*CASES["own collator"](), steps=1000).layout.graph_pool
