"""What comes in with a checkpoint goes out with it, in the type that it needs."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import tiny
from support.notices import notices_of
from support.running import job_for

import abreast
from abreast.errors import UsageError
from abreast.models import stored_tensors
from abreast.models.loading import build_model
from abreast.models.saving import names_to_save, save_model, write_module

ROWS = [{"prompt": "w1 w2", "completion": "w4 w5"}]
LABELLED = [{"text": "w1", "label": "oak"}, {"text": "w2", "label": "elm"}]
MERGED = {"lora_r": 2, "merge_lora": True}
MLP = ["gate_proj", "up_proj", "down_proj"]
DRAFTING = {
    "mtp.fc.weight": torch.linspace(0, 1, 32).view(4, 8),
    "model.layers.2.mlp.experts.0.up_proj.weight": torch.ones(4, 4, dtype=torch.bfloat16),
}
OBSOLETE = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4), "model.norm.bias": torch.ones(16)}
IDS = torch.tensor([[2, 8, 9, 11, 1]])


@pytest.fixture(autouse=True)
def without_a_plan(monkeypatch):
    monkeypatch.setattr("abreast.run.prepare.make_plan", lambda *args, **kwargs: None)


def tensors(folder):
    return {
        k: v for file in folder.glob("*.safetensors") for k, v in safetensors.torch.load_file(file).items()
    }


def add(folder, more):
    everything = {name: tensor.clone() for name, tensor in (tensors(folder) | more).items()}
    safetensors.torch.save_file(everything, folder / "model.safetensors", {"format": "pt"})


def saved(base, out, rows=ROWS, *, step=0.0, precision="fp32", **options):
    """Move every trainable weight by about `step`, and save. Return the model and the notices."""
    job = job_for(model=str(base), train_file=rows, **options)
    model = build_model(job.model_spec, precision, torch.device("cpu"))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += step * torch.randn_like(weight)
    names = names_to_save(model, job.model_spec)
    weights = {name: each for name, each in model.state_dict().items() if names is None or name in names}
    return model.eval(), notices_of(save_model, model, weights, job.model_spec, job.task.tokenizer, out)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    "way", ["whole", "bf16", "merged", "export", "merged by export", "script", "sharded"]
)
def test_tensors_that_transformers_passes_over_are_saved_as_they_came(way, tmp_path, monkeypatch):
    base, out = tmp_path / "base", tmp_path / "out"
    tiny.save_experts(base, "glm4_moe")
    plain = tensors(base).keys()
    add(base, DRAFTING | OBSOLETE)
    if way == "sharded":
        monkeypatch.setattr(stored_tensors, "_SHARD_WITH_ADDITIONS", "10KB")
    if way == "export":
        abreast.export(base, out, save_dtype="bf16")
    elif way == "merged by export":
        saved(base, tmp_path / "adapter", lora_r=2)
        abreast.export(tmp_path / "adapter", out, merge_lora=True)
    elif way == "script":
        write_module(model := load(base), model.state_dict(), out)
    else:
        saved(base, out, **{"bf16": {"save_dtype": "bf16"}, "merged": MERGED}.get(way, {}))
    folder = out / "merged" if way == "merged" else out

    assert tensors(folder).keys() == plain | DRAFTING.keys()
    torch.testing.assert_close({name: tensors(folder)[name] for name in DRAFTING}, DRAFTING, rtol=0, atol=0)
    assert not load(folder, output_loading_info=True)[1]["missing_keys"]
    if way == "sharded":
        index = json.loads((out / "model.safetensors.index.json").read_text())
        assert index["weight_map"].keys() == tensors(out).keys()


def test_nothing_that_was_replaced_or_read_under_another_name_is_saved_again(tmp_path):
    transformers.BertForPreTraining(tiny.config("bert")).save_pretrained(tmp_path / "bert")
    tiny.tokenizer().save_pretrained(tmp_path / "bert")
    saved(tmp_path / "bert", tmp_path / "classifier", LABELLED)
    assert not [name for name in tensors(tmp_path / "classifier") if name.startswith("cls.")]
    saved(tmp_path / "bert", tmp_path / "masked", [{"text": "w1 w2"}])
    assert "bert.pooler.dense.weight" in tensors(tmp_path / "masked")

    transformers.GPT2Model(tiny.config("gpt2")).save_pretrained(tmp_path / "bare")
    tiny.tokenizer(False).save_pretrained(tmp_path / "bare")
    saved(tmp_path / "bare", tmp_path / "prefixed")
    assert len(tensors(tmp_path / "prefixed")) == len(tensors(tmp_path / "bare"))

    tiny.save_experts(tmp_path / "fused", "glm4_moe", save_original_format=False)
    saved(tmp_path / "fused", tmp_path / "split")
    names = [name for name in tensors(tmp_path / "split") if ".experts." in name]
    assert len({name.endswith(".weight") for name in names}) == 1  # all fused, or all split
    saved(tmp_path / "fused", tmp_path / "cut", config_overrides={"num_hidden_layers": 1})
    assert not [name for name in tensors(tmp_path / "cut") if ".layers.1." in name]


@pytest.mark.parametrize("model_type", ["glm4_moe", "ernie4_5_moe"])
@pytest.mark.parametrize("options", [{}, MERGED | {"precision": "bf16"}])
def test_router_biases_stay_in_fp32_and_do_not_train(model_type, options, tmp_path):
    biases = tiny.save_experts(tmp_path / "base", model_type)
    model, _ = saved(tmp_path / "base", tmp_path / "out", step=0.01, save_dtype="bf16", **options)
    loaded = load(tmp_path / "out" / ("merged" if options else ""))
    assert loaded.dtype == torch.bfloat16
    for each in (model, loaded):
        torch.testing.assert_close(tiny.router_biases(each), biases, rtol=0, atol=0)


def test_what_a_class_or_a_checkpoint_keeps_in_fp32_stays_so(tmp_path):
    tiny.save_model(tmp_path / "t5", "t5", "seq2seq")
    saved(tmp_path / "t5", tmp_path / "fp16", save_dtype="fp16")
    kept = {name.split(".")[-2] for name, each in tensors(tmp_path / "fp16").items() if each.itemsize == 4}
    assert kept == {"wo"}

    tiny.save_model(base := tmp_path / "base", "llama", "causal-lm")
    load(base).bfloat16().save_pretrained(base)
    add(base, {"model.norm.weight": (norm := 1 + torch.rand(16) / 1000)})
    saved(base, tmp_path / "trained", save_dtype="bf16")
    for folder in (tmp_path / "trained", abreast.export(base, tmp_path / "exported")):
        assert tensors(folder)["model.norm.weight"].equal(norm)
        assert tensors(folder)["model.embed_tokens.weight"].dtype == torch.bfloat16


def test_a_merge_keeps_a_small_adapter_and_rounding_that_loses_it_says_so(tmp_path):
    tiny.save_model(base := tmp_path / "base", "llama", "causal-lm")
    load(base).bfloat16().save_pretrained(base)
    _, notices = saved(base, out := tmp_path / "out", step=1e-5, precision="bf16", **MERGED)
    adapted = peft.PeftModel.from_pretrained(load(base, dtype=torch.float32), out)
    before, after, merged = (
        model(IDS).logits for model in (load(base, dtype=torch.float32), adapted, load(out / "merged"))
    )
    assert (merged - after).norm() < 0.1 * (after - before).norm()
    assert not notices

    for name, options in {"merged": MERGED, "whole": {}}.items():
        (notice,) = saved(base, tmp_path / name, step=1e-6, save_dtype="bf16", **options)[1]
        assert "loses much of the training's effect" in notice
        assert 90 <= int(notice.partition("%")[0].split()[-1]) <= 100
        assert not saved(base, tmp_path / f"{name}-far", step=0.05, save_dtype="bf16", **options)[1]


def test_the_files_beside_a_model_go_with_it_unless_a_head_replaces_them(tmp_path):
    tiny.save_model(base := tmp_path / "base", "bert", "masked-lm")
    modules = [{"path": path, "type": "any"} for path in ("", "1_Pooling", "2_Dense", "../outside")]
    pooling = {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": "{}",
        "2_Dense/model.safetensors": "d",
    }
    others = {"preprocessor_config.json": "{}"}
    for name, text in (
        pooling | others | {"../outside/config.json": "{}", "chat_template.json": "{}"}
    ).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(text)

    def carried(folder):
        return {
            name
            for name in (*pooling, *others, "chat_template.json", "../outside")
            if (folder / name).exists()
        }

    out = tmp_path / "out"
    saved(base, out / "masked", [{"text": "w1 w2"}], **MERGED)
    saved(base, out / "classifier", LABELLED)
    for folder in (out / "masked", out / "masked/merged", abreast.export(base, out / "exported")):
        assert carried(folder) == {*pooling, *others}
    assert carried(out / "classifier") == {*others}


@pytest.mark.parametrize(
    ("model_type", "targets"), [("qwen3_moe", MLP), ("glm4_moe", MLP), ("mixtral", ["q_proj", *MLP])]
)
def test_the_usual_targets_reach_fused_experts_and_merge(model_type, targets, tmp_path):
    tiny.save_experts(base := tmp_path / "base", model_type)
    model, _ = saved(base, out := tmp_path / "out", step=0.1, lora_target_modules=targets, **MERGED)
    for loaded in (peft.AutoPeftModelForCausalLM.from_pretrained(out), load(out / "merged")):
        torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=1e-4, rtol=1e-4)
    before, after = tensors(base), tensors(out / "merged")
    assert not [name for name in before if ".experts." in name and before[name].equal(after[name])]
    if model_type == "qwen3_moe":
        theirs = peft.get_peft_model(load(base), peft.LoraConfig(r=2, target_modules=MLP))
        assert model.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_target_modules": ["up_proj"]}, "up_proj cannot be adapted alone"),
        ({"lora_target_modules": MLP, "lora_dropout": 0.1}, "lora_dropout cannot apply"),
    ],
)
def test_what_fused_experts_cannot_do_is_refused(options, message, tmp_path):
    tiny.save_experts(tmp_path, "qwen3_moe")
    with pytest.raises(UsageError, match=message):
        saved(tmp_path, tmp_path / "out", lora_r=2, **options)
