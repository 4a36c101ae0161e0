"""The names of the files that abreast writes, as glob patterns within a folder."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

LEDGER = ".abreast-files.json"
CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
ENTRY_FILES = ("config.json", ADAPTER_CONFIG)
"""The files that `from_pretrained` opens first. They leave a folder first, and arrive last."""
WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
ANY_WHOLE_WEIGHTS = (*WHOLE_WEIGHTS, "pytorch_model*.bin")
ADAPTER_WEIGHTS = ("adapter_model.safetensors",)
WEIGHTS = (*WHOLE_WEIGHTS, *ADAPTER_WEIGHTS)
CHAT_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *CHAT_TEMPLATES,
)
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken.json")
"""A tokenizer reads one of these only if its config asks for it."""
MODEL_FILES = (
    *(*ENTRY_FILES, *WEIGHTS, *TOKENIZER_FILES, "generation_config.json", "base_config/config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("1_Pooling/config.json", "trained_with.json"),
)
"""The files that shape what a folder loads as, by being there."""
MERGED_FILES = tuple(f"merged/{pattern}" for pattern in MODEL_FILES)
FAILURE = "failure.json"
RANK_LOG = re.compile(r"logs/rank-[0-9]+\.log")
CHECKPOINT_PART = re.compile(
    r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors|history-[0-9]+-\w{16}\.json"
)


def rank_logs(ranks: int) -> list[str]:
    return [f"logs/rank-{rank}.log" for rank in range(ranks)]


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the names that match a pattern, at the pattern's own depth."""
    depths = {pattern: pattern.count("/") for pattern in patterns}
    return [
        name
        for name in names
        if any(name.count("/") == depth and fnmatchcase(name, pattern) for pattern, depth in depths.items())
    ]
