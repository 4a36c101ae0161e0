"""The tokenizer, together with the limits that the model puts on token ids and lengths."""

import functools
import hashlib
import json
from typing import Any

from abreast.errors import UsageError
from abreast.models.vocabulary import ModelVocabulary, Positions, positions_of
from abreast.notices import logger
from abreast.options import Settings

_USUAL_BLOCK_LENGTH, _USUAL_TARGET_LENGTH = 1024, 128


class Vocabulary(ModelVocabulary):
    def __init__(self, settings: Settings, config: Any, tokenizer: Any | None) -> None:
        # A model with random weights has no special tokens of its own, so it takes the tokenizer's.
        if settings.model is None and tokenizer is not None:
            for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
                if (value := getattr(tokenizer, name)) is not None:
                    setattr(config if config.is_encoder_decoder else config.get_text_config(), name, value)
        super().__init__(config, tokenizer)
        stated = getattr(tokenizer, "model_max_length", 0)
        inputs, targets = (positions_of(self._config, side, stated) for side in ("encoder", "decoder"))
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
            logger.warning(f"{option} is {positions.tokens}, not {length}: the model has no more positions.")
        return positions.tokens

    @property
    def tokenizer(self) -> Any:
        if self.optional_tokenizer is None:
            raise UsageError(
                "This needs a tokenizer, and the model comes without one. Give --tokenizer_name."
            )
        return self.optional_tokenizer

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
