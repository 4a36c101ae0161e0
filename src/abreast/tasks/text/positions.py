"""Reads from a model's config how many tokens it can hold."""

from typing import Any, Literal, NamedTuple

_MOST_TOKENS = 2**20
"""The limit of a model that has none, such as T5. Tokenizing a longer row would take gigabytes."""
_COUNT_FROM_PADDING = {
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
    *("mpnet", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}
"""These number their positions from after the padding id, and so cannot use the first ones."""


class Positions(NamedTuple):
    tokens: int
    """The tokens that the model was made for."""
    is_hard_limit: bool
    """Whether the model fails on more. One with rotary positions only reads them badly."""


def positions_of(config: Any, side: Literal["encoder", "decoder"], stated: int) -> Positions:
    """`stated` is the tokenizer's `model_max_length`, which is often far less than the model holds."""
    if config.is_encoder_decoder and side in config.sub_configs:
        config = getattr(config, side).get_text_config()
    names = (f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len")
    count = next((value for name in names if (value := getattr(config, name, None) or 0) > 0), 0)
    if not count:
        is_known = type(config).__module__.startswith("transformers.")
        return Positions(_MOST_TOKENS if is_known else min(stated or _MOST_TOKENS, _MOST_TOKENS), False)
    if rope := getattr(config, "rope_parameters", None):
        if rope.get("rope_type") in ("linear", "dynamic", "yarn"):
            original = rope.get("original_max_position_embeddings") or count
            count = max(count, int(original * (rope.get("factor") or 1)))
        return Positions(count, False)
    if config.model_type in _COUNT_FROM_PADDING:
        count -= max(config.pad_token_id or 0, 1) + 1
    elif count - 2 <= stated < count:  # a relative of those, with code of its own
        count = stated
    return Positions(count, True)
