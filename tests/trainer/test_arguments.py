"""Every argument of the Trainer is read, or draws a notice, or is refused."""

import dataclasses

import pytest
import transformers
from support.notices import notices_of

import abreast
from abreast.frontends import settings
from abreast.frontends.settings import READ, has_verdict, settings_of

FIELDS = {
    field.name: field
    for kind in (transformers.Seq2SeqTrainingArguments, abreast.Seq2SeqTrainingArguments)
    for field in dataclasses.fields(kind)
    if field.init and not field.name.startswith("_")
}
OTHER_VALUES = {
    "accelerator_config": transformers.trainer_pt_utils.AcceleratorConfig(split_batches=True),
    "ddp_broadcast_buffers": True,
    "ddp_find_unused_parameters": False,
}


def arguments(tmp_path, kind=abreast.Seq2SeqTrainingArguments, **changes):
    return kind(str(tmp_path), use_cpu=True, report_to=[], **changes)


def test_every_field_has_a_verdict():
    assert [name for name in FIELDS if not has_verdict(name)] == []


@pytest.mark.parametrize("kind", [abreast.TrainingArguments, transformers.Seq2SeqTrainingArguments])
def test_the_defaults_draw_no_notice(tmp_path, kind):
    assert notices_of(settings_of, arguments(tmp_path, kind)) == []


@pytest.mark.parametrize("name", sorted(FIELDS.keys() - READ - {"dataloader_pin_memory"}))
def test_an_argument_that_is_not_read_is_named(tmp_path, name):
    args, default = arguments(tmp_path), FIELDS[name].default
    setattr(args, name, OTHER_VALUES.get(name, not default if isinstance(default, bool) else 7))
    try:
        said = " ".join(notices_of(settings_of, args))
    except abreast.UsageError as refusal:
        said = str(refusal)
    assert name in said


def test_an_argument_of_a_later_transformers_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "READ", READ - {"adam_beta1"})
    with pytest.raises(abreast.UsageError, match="does not know adam_beta1"):
        settings_of(arguments(tmp_path, adam_beta1=0.5))
