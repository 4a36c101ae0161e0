"""Writes options.md from the settings and the translation table. Run it after changing either."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from abreast.options import schema
from abreast.options.compat.rules import VALUE_SPELLINGS, Needless, NotHonoured, Refused, Rule
from abreast.options.compat.table import TABLE

PAGE = Path(__file__).with_name("options.md")

INTRODUCTION = """\
<!-- Written by docs/generate.py. -->
# Options

```
abreast train run.yaml --learning_rate 1e-4 --devices 2
```

An option has the same name as a flag, as a key in a YAML or JSON file and as a keyword in Python.
Flags override the file, even where the two use different names for one setting. Within one source,
two names that disagree are an error.

| Kind of value | How to write it |
|---|---|
| Any | `--max_steps 20`, `--max-steps 20` or `--max_steps=20`. `None` restores the default. |
| Boolean | `--packing`, `--packing true`, `--packing 0`, `--no_shuffle` |
| Data | `--train_file a.csv b.csv`, or a list |
| Names | `--lora_target_modules q v`, `q,v`, or a list |
| Arguments | `--optim_args "a=1,b=False"`, JSON, or a mapping |
"""

OBJECTS = """\
## Arguments objects

From a `TrainingArguments`, `Seq2SeqTrainingArguments` or `SFTConfig`, abreast takes the fields that differ
from the class's defaults. The batch per device and the accumulation count even when left alone, and so does
the learning rate that a subclass sets. An `SFTConfig` turns on bf16 by itself, which cannot be told from
a choice; abreast keeps `precision auto` there. A `DPOConfig` or a `RewardConfig` is read alike, and sets
the `task`.
"""

NOT_HONOURED = {
    Needless: ("Needless", "Accepted with a notice. The model is the same without them.", "Not needed, as"),
    Refused: ("Refused", "Going on without them would train another model than the one asked for.", "Why"),
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(row) for row in (header, ["---"] * len(header), *rows)]
    return "".join(f"| {line} |\n" for line in lines)


def code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words if word != "")


def setting_row(name: str) -> list[str]:
    choices = schema.choices(name)
    how_many = "Any" if schema.takes_several(name) else "One"
    meaning = schema.description(name) + (f" {how_many} of {code(choices)}." if choices else "")
    return [code([name]), code([schema.default_text(name)]), meaning]


def with_harmless_values(name: str, rule: Rule) -> str:
    values = rule.harmless_values() if isinstance(rule, NotHonoured) else ()
    texts = [str(value).lower() for value in values if isinstance(value, str | int) and str(value).strip()]
    return f"`{name}` ({', '.join(texts)})" if texts else f"`{name}`"


def rows_by_meaning(rules: dict[str, Rule]) -> Iterator[list[str]]:
    names: dict[str, list[str]] = {}
    for name, rule in rules.items():
        names.setdefault(rule.meaning(), []).append(with_harmless_values(name, rule))
    return ([", ".join(group), meaning] for meaning, group in names.items())


def value_rows() -> Iterator[list[str]]:
    for name, spellings in VALUE_SPELLINGS.items():
        for meant in dict.fromkeys(spellings.values()):
            written = [spelling for spelling, value in spellings.items() if value == meant]
            yield [code([name]), code(written), code([meant]) if meant else "not set"]


def sections() -> Iterator[str]:
    yield INTRODUCTION
    for heading, names in schema.groups().items():
        yield f"## {heading}\n"
        yield table(["Option", "Default", "Meaning"], map(setting_row, names))
    yield (
        "## Other names\n\nThose of the Trainer, of transformers' example scripts, of TRL, and of the "
        "[recipes](recipes.md) of the\nalignment handbook, axolotl and LLaMA-Factory.\n"
    )
    honoured = {name: rule for name, rule in TABLE.items() if not isinstance(rule, NotHonoured)}
    yield table(["Option", "Stands for"], rows_by_meaning(honoured))
    yield table(["Option", "Value", "Stands for"], value_rows())
    yield OBJECTS
    yield "## Options that set nothing\n\nA value in brackets passes without a word.\n"
    for kind, (heading, consequence, column) in NOT_HONOURED.items():
        yield f"### {heading}\n\n{consequence}\n"
        rules = {name: rule for name, rule in TABLE.items() if isinstance(rule, kind)}
        yield table(["Option", column], rows_by_meaning(rules))


def render() -> str:
    return "\n".join(sections())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
