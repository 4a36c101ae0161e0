"""Sets what transformers' Trainer sets in a model's config."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.trainer_utils import align_special_tokens


def take_special_tokens(model: Any, processing_class: Any) -> None:
    """Give the model the tokenizer's special tokens, so that it stops at the end that it is taught."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    has_config = isinstance(getattr(model, "config", None), transformers.PreTrainedConfig)
    if has_config and isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        align_special_tokens(model, tokenizer)


@contextmanager
def using_cache(model: Any, use_cache: bool) -> Iterator[None]:
    """Only without a cache does a model keep the examples of a flattened row apart."""
    config = getattr(model, "config", None)
    configs = [config, config.get_text_config()] if isinstance(config, transformers.PreTrainedConfig) else []
    earlier = [(each, each.use_cache) for each in configs if hasattr(each, "use_cache")]
    for each, _ in earlier:
        each.use_cache = use_cache
    try:
        yield
    finally:  # the saved model keeps the setting that it came with
        for each, value in earlier:
            each.use_cache = value
