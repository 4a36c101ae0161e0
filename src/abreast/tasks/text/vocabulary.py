"""The tokenizer, together with the limits that the model puts on token ids and lengths."""

import functools
import hashlib
import json
from typing import Any

import numpy as np

from abreast.errors import UsageError
from abreast.options import Settings
from abreast.tasks.text.positions import Positions, positions_of

_USUAL_BLOCK_LENGTH, _USUAL_TARGET_LENGTH = 1024, 128


class Vocabulary:
    def __init__(self, settings: Settings, config: Any, tokenizer: Any | None) -> None:
        self.optional_tokenizer = tokenizer
        self.notices: list[str] = []
        self._config = config = config.get_text_config() if not config.is_encoder_decoder else config
        # A model with random weights has no special tokens of its own, so it takes the tokenizer's.
        if settings.model is None and tokenizer is not None:
            for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
                if getattr(tokenizer, name) is not None:
                    setattr(config, name, getattr(tokenizer, name))
        self.size: int = max(getattr(config, "vocab_size", 0), len(tokenizer) if tokenizer is not None else 0)
        stated = getattr(tokenizer, "model_max_length", 0)
        inputs, targets = positions_of(config, "encoder", stated), positions_of(config, "decoder", stated)
        self.positions: int | None = inputs.tokens if inputs.is_hard_limit else None
        """The longest input that the model can take, if it has such a limit."""
        self.max_length = self._limited(settings, "max_length", inputs)
        self.max_target_length = self._limited(settings, "max_target_length", targets)
        usual = settings.max_length or min(stated or _USUAL_BLOCK_LENGTH, _USUAL_BLOCK_LENGTH)
        self.block_length = min(usual, self.max_length)
        """The tokens of a packed row, or of a block of joined text. Neither cuts anything off."""
        self.usual_target_length = min(
            settings.max_target_length or _USUAL_TARGET_LENGTH, self.max_target_length
        )
        """The tokens to allow for a target where the data does not show more."""

    def _limited(self, settings: Settings, option: str, positions: Positions) -> int:
        length = getattr(settings, option) or positions.tokens
        if not positions.is_hard_limit or length <= positions.tokens:
            return length
        if option in settings.model_fields_set:
            self.notices.append(
                f"{option} is {positions.tokens}, not {length}: the model has no more positions."
            )
        return positions.tokens

    @property
    def tokenizer(self) -> Any:
        if self.optional_tokenizer is None:
            raise UsageError(
                "This needs a tokenizer, and the model comes without one. Give --tokenizer_name."
            )
        return self.optional_tokenizer

    def special_id(self, *names: str) -> int | None:
        """Return the id of the first of these special tokens that the config or the tokenizer has."""
        for name in names:
            for holder in (self._config, self.optional_tokenizer):
                value = getattr(holder, f"{name}_token_id", None)
                value = value[0] if isinstance(value, list) and value else value
                if isinstance(value, int) and 0 <= value < self.size:
                    return value
        return None

    @functools.cached_property
    def pad_id(self) -> int:
        return self.special_id("pad", "eos") or 0

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The token that ends a text, so that the model learns to stop. It is empty if there is none."""
        closing = (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id)
        return [token for token in closing if token is not None][:1]

    @functools.cached_property
    def special_affixes(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        bare, framed = self.ids(["a"])[0], self.tokenizer("a")["input_ids"]
        starts = [i for i in range(len(framed)) if framed[i : i + len(bare)] == bare]
        return (framed[: starts[0]], framed[starts[0] + len(bare) :]) if starts else ([], [])

    def non_special_ids(self, count: int, offset: int) -> np.ndarray:
        """Return `count` ids of ordinary tokens, from which to build a synthetic example."""
        special = {self.special_id(name) for name in ("pad", "bos", "eos", "mask")}
        first = self.size // 3
        ids = [i for i in range(first, min(first + 64, self.size)) if i not in special]
        return np.resize(np.roll(ids, offset), count)

    def ids(self, texts: list[str]) -> list[list[int]]:
        """Tokenise the texts, without special tokens or truncation."""
        return self.encode(texts, add_special_tokens=False)["input_ids"]

    def encode(self, *texts: Any, **options: Any) -> Any:
        return self.tokenizer(*texts, return_attention_mask=False, verbose=False, **options)

    def fingerprint(self) -> str:
        """Return a hash of everything here that affects the ids of a text, for the token cache's key."""
        facts: list[Any] = [self.size, self.positions, self.max_length, self.max_target_length]
        facts.append(self.block_length)
        if (tokenizer := self.optional_tokenizer) is not None:
            facts += [type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.chat_template]
            facts += [tokenizer.truncation_side, tokenizer.model_input_names, self.special_affixes]
            if backend := getattr(tokenizer, "backend_tokenizer", None):
                backend.no_truncation()  # these two are set anew by every call
                backend.no_padding()
            facts.append(backend.to_str() if backend else sorted(tokenizer.get_vocab().items()))
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
