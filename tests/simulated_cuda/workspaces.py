"""The bytes that attention's kernels allocate beside their outputs, as torch's source has them.

Queries and keys are laid out as (rows, tokens, heads, width), or without the rows for flash's sequences.
"""

import torch
from torch import Tensor

from simulated_cuda.cards import CARD

_FLOAT = 4


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def flash_backward(query: Tensor, key: Tensor, sequences: int) -> int:
    heads, width = query.shape[-2:]
    places = len(query) + 128 * sequences if query.ndim == 3 else sequences * round_up(query.shape[1], 128)
    query_gradients = _FLOAT * places * heads * round_up(width, 32 if width <= 128 else 64)
    if torch.are_deterministic_algorithms_enabled():
        query_gradients *= -(-CARD.multi_processor_count // (sequences * heads))
    groups = heads // key.shape[-2]
    ungrouped_gradients = 2 * key.nbytes * groups if groups > 1 else 0
    return query_gradients + _FLOAT * places * heads + ungrouped_gradients


def efficient_forward(query: Tensor) -> int:
    """Heads that are too wide for the registers add up their 16-bit output in float32."""
    return _FLOAT * query.numel() if query.itemsize == 2 and query.shape[3] > 128 else 0


def efficient_backward(query: Tensor, sequences: int, longest_query: int, longest_key: int) -> int:
    """Each sequence and head gets tiles for the longest sequence, however short its own is."""
    heads, width = query.shape[2:]
    is_half = query.itemsize == 2
    rows, columns = _tile(width, is_half)
    tiles = round_up(longest_query, rows) // rows * round_up(width, columns) // columns
    for_each_head = tiles * (_FLOAT * rows * columns + 16)  # a tile has a lock and a counter
    if is_half and width > rows:
        splits = max(1, min(-(-longest_key // columns), 200 // (sequences * heads)))
        for_each_head += 2 * _FLOAT * splits * columns * round_up(width, rows)
    # In float32, the product of the output and its gradient comes and goes before the tiles.
    product = 0 if is_half else query.nbytes
    return max(product, sequences * heads * for_each_head) + _FLOAT * query.numel() // width


def _tile(width: int, is_half: bool) -> tuple[int, int]:
    if width <= 64 or CARD.major < 8:
        return 64, 64
    return 128, 128 if is_half and 96 < width <= 128 else 64
