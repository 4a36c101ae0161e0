"""Answers several prompts at once, padded on the left. The plain path generates for one prompt at a time."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from transformers import GenerationConfig

from abreast.cluster.devices import to_device
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.padded_batches import PaddedBatches
from abreast.fast_paths.trial import Candidate, Trial

_ROW_LIMITS = ("original_max_position_embeddings", "attention_chunk_size", "floor_scale")
"""Beyond these, a model's frequencies, chunks or query scale follow the padded width of its batch."""


@dataclass(frozen=True)
class LeftPaddedPrompts(Candidate):
    name = "left_padded_prompts"
    fallback = "Padding changes this model's answers, so it generates for one prompt at a time."

    longest: int = sys.maxsize
    """A prompt that may grow beyond this with its answer runs alone."""

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if not setup.text_task.has_prompts:
            return "the data has no prompts to answer"
        if not setup.model.can_generate():
            return "the model does not generate"
        return None if PaddedBatches in earlier else "it needs padded_batches"

    @torch.no_grad()
    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        model, pad_id = trial.model.eval(), trial.task.vocabulary.pad_id
        search = GenerationConfig(
            **{"max_new_tokens": 1, "min_length": 0, "do_sample": False, "num_beams": 1},
            **{"pad_token_id": pad_id, "output_logits": True, "return_dict_in_generate": True},
        )

        def last_logits(prompts: list[np.ndarray]) -> torch.Tensor:
            inputs = to_device(pad_prompts(prompts), trial.device)
            with earlier.applied(model), trial.most_precise():
                return model.generate(**inputs, generation_config=search).logits[0][-1]

        longer, shorter = (probe["input_ids"] for probe in trial.probes())
        trial.require_same_logits(last_logits([longer[:-1], shorter]), last_logits([shorter]))
        return replace(self, longest=_longest_unchanged(trial.setup))


def pad_prompts(prompts: Sequence[np.ndarray]) -> dict[str, torch.Tensor]:
    """Pad each prompt with its own first token, since a repetition penalty counts the padding too."""
    width = max(map(len, prompts))
    ids = np.stack([np.pad(each, (width - len(each), 0), "edge") for each in prompts])
    mask = np.arange(width) >= np.array([[width - len(each)] for each in prompts])
    return {"input_ids": torch.from_numpy(ids).long(), "attention_mask": torch.from_numpy(mask).long()}


def _longest_unchanged(setup: Setup) -> int:
    config = setup.model.config.get_text_config()
    settings = [config.to_dict(), rope := getattr(config, "rope_parameters", None) or {}]
    settings += [each for each in rope.values() if isinstance(each, dict)]
    limits: list[Any] = [each.get(name) for each in settings for name in _ROW_LIMITS]
    # At its last position a model stops, or its dynamic RoPE changes, for the whole batch.
    limits += [getattr(config, "max_position_embeddings", None), setup.text_task.vocabulary.positions]
    return min((each for each in limits if each and each > 0), default=sys.maxsize)
