"""Writes the lines of Python with which the model card loads what a run saved."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.options import Settings
from abreast.ownership.names import ADAPTER_CONFIG
from abreast.ownership.unrecorded import read_object
from abreast.reporting.hub.local_paths import is_local
from abreast.reporting.hub.model_files import holds_adapter

_PEFT_CLASSES = re.compile("(Seq2SeqLM|CausalLM|(Sequence|Token)Classification|QuestionAnswering)$")


def loading_code(repo_id: str, folder: Path, settings: Settings, facts: Mapping[str, Any]) -> str:
    """Return code that defines `model`. `folder` holds the files that go to the repository."""
    auto_class = facts["auto_class"]
    source = f'"{repo_id}"' + (f', revision="{settings.hub_revision}"' if settings.hub_revision else "")
    trust = ", trust_remote_code=True" if settings.trust_remote_code else ""
    if not holds_adapter(folder, settings):
        return (
            f"from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained({source}{trust})"
        )
    base = read_object(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    has_base_config, is_base_named = (folder / "base_config").exists(), bool(base) and not is_local(str(base))
    if has_base_config or not is_base_named:
        from_peft, from_transformers, lines, arguments = ["PeftModel"], [auto_class], [], ["folder"]
        if is_base_named:
            from_peft.insert(0, "PeftConfig")
            lines.append(f"adapter = PeftConfig.from_pretrained({source})")
            arguments = ["adapter.base_model_name_or_path", "revision=adapter.revision"]
        else:  # the folder's own name tells nothing about the machine
            name = Path(settings.model or base or "base").absolute().name
            lines += ["# The base model is not on the hub.", f"folder = {json.dumps(f'./{name}')}"]
        if has_base_config:
            from_transformers.insert(0, "AutoConfig")
            lines.append(f'config = AutoConfig.from_pretrained({source}, subfolder="base_config"{trust})')
            arguments += ["config=config", "ignore_mismatched_sizes=True"]
        lines += [f"base = {auto_class}.from_pretrained(", f"    {', '.join(arguments)}{trust}", ")"]
        if rows := facts.get("grown_vocabulary"):
            lines.append(f"base.resize_token_embeddings({rows})")
        lines.append(f"model = PeftModel.from_pretrained(base, {source})")
    else:
        has_class = _PEFT_CLASSES.search(auto_class)
        peft_class = auto_class.replace("Auto", "AutoPeft") if has_class else "AutoPeftModel"
        from_peft, from_transformers = [peft_class], []
        lines = [f"model = {peft_class}.from_pretrained({source}{trust})"]
    if (folder / "generation_config.json").exists():  # peft would keep the base model's
        from_transformers.append("GenerationConfig")
        lines.append(f"model.get_base_model().generation_config = GenerationConfig.from_pretrained({source})")
    imports = [f"from peft import {', '.join(from_peft)}"]
    if from_transformers:
        imports.append(f"from transformers import {', '.join(from_transformers)}")
    return "\n".join([*imports, "", *lines])
