"""Draws each dropout mask from the seed, the step, the example, the layer and the position.

torch's own masks follow the order of the calls, so they change with the devices and the micro-batches. Here
each value is a hash of its own coordinates. The host hashes those five into a key for each row, and the layer
and the column into a key for each pair of columns. The device hashes each row's key with each column's.

In a causal model the tokens up to a position stand for the example, so copies of a prefix get one mask,
whether or not they are computed once.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from abreast.cluster.devices import to_device
from abreast.compat.torch import differentiate_under
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup, TrainableOnText, compute_dtype
from abreast.fast_paths.cpu_attention import attend_by_length
from abreast.fast_paths.model_cache import inner_models
from abreast.fast_paths.sequence_bounds import AttentionOptions, SequenceBounds, restarting
from abreast.fast_paths.shared_prefixes import is_causal
from abreast.fast_paths.trial import Candidate, Mismatch, Trial
from abreast.fast_paths.unpadded import Unpadded
from abreast.fast_paths.varlen_attention import varlen_attention
from abreast.models.dropout import has_dropout
from abreast.parallel.randomness import LayerDrop

_LEVELS = 2**16
"""One 32-bit hash decides two values, so a rate is rounded to a multiple of 1 / 65,536."""
_DIFFERENTIATE = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_OTHERWISE = "torch's masks, which depend on the devices and the micro-batches"


def hashed(key: Any, *counters: Any) -> np.ndarray:
    """Fold each counter into the key with SplitMix64. Arrays broadcast."""
    key = np.atleast_1d(np.asarray(key, np.uint64))
    for counter in counters:
        key = key + (np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        key = key ^ (key >> np.uint64(31))
    return key


def prefix_keys(sequence: bytes) -> np.ndarray:
    """Return a hash of each prefix of the tokens that `token_bytes` gave."""
    tokens = np.frombuffer(sequence, np.int64)
    return hashed(0, np.arange(len(tokens)), tokens).cumsum().view(np.int64)


def _along(keys: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Add dimensions to `keys`. A key depends on its own indices, and not on the sizes."""
    for size in shape:
        keys = hashed(keys[..., None], np.arange(size))
    return keys


def dropout_factors(
    rows: np.ndarray, layer: int, width: int, rate: float, like: torch.Tensor
) -> torch.Tensor:
    """Return [*rows.shape, width] values, each 0 or 1 / (1 - rate), of `like`'s type and on its device."""
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    of_rows, of_columns = (
        to_device(torch.from_numpy(keys.astype(np.int32)), like.device)
        for keys in (hashed(rows, layer)[..., None], _column_keys(layer, (width + 1) // 2))
    )
    bits = (of_rows ^ of_columns).mul_(0x21F0AAAD)
    for shift, factor in ((16, 0x735A2D97), (15, 0x2C1B3C6D)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)  # torch shifts the sign in
        bits *= factor
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    is_kept = bits.view(torch.int16).ge_(dropped - _LEVELS // 2)[..., :width]
    return is_kept.to(like.dtype).mul_(_LEVELS / (_LEVELS - dropped))


@functools.lru_cache(1024)
def _column_keys(layer: int, pairs: int) -> np.ndarray:
    return hashed(0, layer, np.arange(pairs))


@dataclass(frozen=True)
class BatchKeys:
    """The keys of one micro-batch, as one part of a model sees it, such as the decoder."""

    seed: int
    examples: np.ndarray
    counts: np.ndarray
    """How many sequences each example has, as far as its task says."""
    tokens: np.ndarray | None = None
    """A key for each of the batch's `input_ids`, where they go by the prefix."""
    bounds: SequenceBounds | None = None
    """Those of a row without padding."""
    first_head: int = 0
    """Under context parallelism, the first of the heads that this rank attends with."""
    padding: torch.Tensor | None = None
    """The attention mask of a padded batch."""
    _found: dict[torch.Size, np.ndarray | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, seed: int, positions: Sequence[int], counts: Sequence[int], prefixes: Any = None
    ) -> "BatchKeys":
        """`positions` are those of the examples in the step, and `prefixes` the batch's `prefix_keys`."""
        tokens = None if prefixes is None else hashed(seed, prefixes)
        return cls(seed, hashed(seed, np.array(positions, int)), np.array(counts, int), tokens)

    def sequences(self, count: int) -> np.ndarray | None:
        """Return a key for each of a batch's `count` sequences, if it is clear whose they are."""
        examples, counts = self.examples, self.counts
        if not len(examples):  # the planner's trace has no step
            return hashed(0, np.arange(count))
        if count != counts.sum():
            if count % len(examples):
                return None
            counts = np.full(len(examples), count // len(examples))
        return hashed(examples.repeat(counts), restarting(counts))

    def rows(self, shape: torch.Size) -> np.ndarray | None:
        """Return the keys for a tensor of `shape` plus one last dimension, or None if they are unclear."""
        if shape not in self._found:
            keys = self._in_one_row(shape) if self.bounds else self._in_padded_rows(shape)
            self._found[shape] = None if keys is None else keys.reshape(shape)
        return self._found[shape]

    def attention_rows(self, bounds: SequenceBounds, heads: int) -> list[np.ndarray] | None:
        """Return each sequence's [heads, length] keys, the same as for its attention in a padded batch."""
        lengths, numbers = bounds.host_lengths(), self.first_head + np.arange(heads)[:, None]
        if self.tokens is not None:
            rows = hashed(self.tokens, numbers)
        elif (keys := self.sequences(len(lengths))) is not None:
            rows = hashed(hashed(keys, numbers).repeat(lengths, 1), restarting(lengths))
        else:
            return None
        return np.split(rows, np.cumsum(lengths)[:-1], 1)

    def left_padding(self, rows: int, width: int) -> np.ndarray:
        """Return how many tokens of padding come before each row's first."""
        if self.padding is None or self.padding.shape != (rows, width):
            return np.zeros(rows, int)
        return self.padding.ne(0).byte().argmax(1).cpu().numpy()

    def _in_one_row(self, shape: torch.Size) -> np.ndarray | None:
        assert self.bounds is not None
        lengths = self.bounds.host_lengths()
        if (keys := self.sequences(len(lengths))) is None:
            return None
        tokens = hashed(keys.repeat(lengths), restarting(lengths)) if self.tokens is None else self.tokens[0]
        if share := self.bounds.share:  # this rank's tokens, and any filler after them
            part, width = share.part(len(tokens)), shape[1] if shape[0] == 1 < len(shape) else shape[0]
            tokens = np.resize(tokens[part.start : part.stop], width)
        for before in ((1, len(tokens)), (len(tokens),)):
            if shape[: len(before)] == before:
                return _along(tokens, shape[len(before) :])
        if (read := self.bounds.read) is not None and shape[:2] == (1, len(read)):  # the others are skipped
            return _along(tokens[read.cpu().numpy()], shape[2:])
        return _along(keys, shape[1:] or [1]) if shape[0] == len(lengths) else None

    def _in_padded_rows(self, shape: torch.Size) -> np.ndarray | None:
        if self.padding is not None and shape == (self.padding.numel(),):  # all tokens in one dimension
            shape = self.padding.shape
        *between, length = shape[1:] or [1]
        if self.tokens is not None and self.tokens.shape == (shape[0], length):
            return np.moveaxis(_along(self.tokens, between), 1, -1)
        if (keys := self.sequences(shape[0])) is None:
            return None
        padding = self.left_padding(len(keys), length).reshape(-1, *[1] * len(between), 1)
        return hashed(_along(keys, between)[..., None], np.arange(length) - padding)


class DropoutMode(TorchFunctionMode):
    """Gives each dropout call, attention's included, its per-example masks.

    `shared` has the shapes of tensors that all examples use, such as DeBERTa's relative positions.
    """

    def __init__(self, shared: Collection[torch.Size] = ()) -> None:
        super().__init__()
        self._shared = shared
        self.begin(BatchKeys.of(0, [], []))

    def begin(self, keys: BatchKeys) -> None:
        """Start a micro-batch's forward pass."""
        self._keys = keys
        self.shapes: list[torch.Size] = []
        """Those of the tensors that went through dropout, outside attention."""
        self._calls: dict[int, tuple[int, BatchKeys]] = {}

    def enter_model(self, model: Any, _: Any, kwargs: dict[str, Any]) -> None:
        """A forward pre-hook that sees how the batch is laid out. A decoder has a layout of its own."""
        if "bounds" in kwargs:
            bounds, first_head = kwargs["bounds"], 0
            if bounds.share:
                first_head = bounds.share.part(model.config.get_text_config().num_attention_heads).start
            self._keys = replace(self._keys, bounds=bounds, first_head=first_head)
        elif "attention_mask" in kwargs:
            mask = kwargs["attention_mask"]
            self._keys = replace(self._keys, padding=mask if getattr(mask, "ndim", 0) == 2 else None)

    def _next_call(self) -> tuple[int, BatchKeys]:
        """Return this call's number in the forward pass, and its keys.

        Activation checkpointing restores torch's generator before it runs a block again. So a repeated draw
        from that generator marks a repeated call, which must get the mask that it had before.
        """
        draw = int(torch.randint(2**62, (), device="cpu"))
        return self._calls.setdefault(draw, (len(self._calls), self._keys))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, result = kwargs or {}, None
        if func is functional.dropout:
            result = self._dropout(*args, **kwargs)
        elif func is functional.scaled_dot_product_attention:
            result = self._padded_attention(*args, **kwargs)
        elif func in _DIFFERENTIATE:  # which may run blocks again
            return differentiate_under(self, func, types, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _dropout(self, states: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
        if not (training and 0 < p < 1 and states.ndim > 1 and states.numel()):
            return None
        layer, keys = self._next_call()
        self.shapes.append(states.shape)
        if states.shape in self._shared:
            keys = BatchKeys.of(keys.seed, [-1], [1])
        if (factors := _factors(keys, layer, p, states)) is None:
            return None
        # With a leading 1, what is saved differs in shape from torch's own mask. Activation checkpointing
        # therefore raises an error, rather than use a wrong mask, if it reruns this call outside the mode.
        return states.mul_(factors) if inplace else (states[None] * factors[None])[0]

    def _padded_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if not 0 < dropout_p < 1 or query.ndim != 4:
            return None
        layer, keys = self._next_call()
        if keys.rows(query.shape[:3]) is None:
            return None
        return _attention(
            (query, key, value),
            attn_mask,
            AttentionOptions(is_causal, scale=scale),
            lambda weights: _factors(keys, layer, dropout_p, weights),
        )

    def varlen_attention(
        self,
        attend: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        bounds: SequenceBounds,
        key_bounds: SequenceBounds,
        bias: Tensor | None,
        options: AttentionOptions,
        has_flash: bool = True,
    ) -> Tensor:
        """Attend as `attend` does, which also takes the calls without dropout."""
        if 0 < options.dropout < 1:
            layer, keys = self._next_call()
            queries = bounds if bounds.tree is None else bounds.tree.row
            if rows := keys.attention_rows(queries, inputs[0].shape[2]):
                inputs = inputs if bounds.tree is None else bounds.tree.with_whole_keys(inputs)
                lengths = queries.host_lengths(), key_bounds.host_lengths()
                remaining = (each for each, *sizes in zip(rows, *lengths, strict=True) if any(sizes))

                def factors(weights: Tensor) -> Tensor:
                    of_run = np.stack([next(remaining) for _ in range(len(weights))])
                    return dropout_factors(of_run, layer, weights.shape[3], options.dropout, weights)

                def kernel(run: Sequence[Tensor], mask: Tensor | None, of_run: AttentionOptions) -> Tensor:
                    return _attention(run, mask, of_run, factors)

                return attend_by_length(inputs, *lengths, bias, options, kernel)
        return attend(inputs, bounds, key_bounds, bias, options, has_flash)


def _factors(keys: BatchKeys, layer: int, rate: float, like: Tensor) -> Tensor | None:
    if (rows := keys.rows(like.shape[:-1])) is None:
        return None
    width = like.shape[-1]
    factors = dropout_factors(rows, layer, width, rate, like)
    # The columns of attention's weights are positions too, which count from the end of the padding.
    if like.ndim == 4 and (padding := keys.left_padding(len(like), width)).any():
        columns = torch.from_numpy((np.arange(width) - padding[:, None, None, None]) % width)
        return factors.gather(3, to_device(columns, like.device).expand_as(factors))
    return factors


def _attention(
    inputs: Sequence[Tensor], mask: Tensor | None, options: AttentionOptions, factors: Callable[[Tensor], Any]
) -> Tensor:
    """Attend by matrix products in fp32, as torch's unfused kernel does. Fused ones take no dropout mask."""
    dtype, (query, key, value) = compute_dtype(inputs[0]), (each.float() for each in inputs)
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if options.causal:
        mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_()
    least = torch.finfo(torch.float32).min  # with -inf, a row of padding would give NaN
    with torch.autocast(query.device.type, enabled=False):
        scores = (query * (options.scale or query.shape[3] ** -0.5)) @ key.mT
        if mask is not None:
            is_table = mask.dtype == torch.bool
            scores = scores + (torch.where(mask, 0.0, least) if is_table else mask.float().clamp(min=least))
        weights = scores.softmax(3)
        return ((weights * factors(weights)) @ value).to(dtype)


@dataclass(frozen=True)
class PerExampleDropout(Candidate):
    name = "per_example_dropout"
    fallback = f"Dropout uses {_OTHERWISE}."
    needs_task = False

    mode: DropoutMode = field(default_factory=DropoutMode, compare=False)
    by_prefix: bool = False

    def configured(self, setup: Setup) -> Self:
        return type(self)(by_prefix=is_causal(setup))

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if not has_dropout(setup.model):
            return "the model has no dropout"
        if setup.kind.is_gpu and not setup.options.full_determinism:
            return f"without full_determinism, a GPU's fused kernels draw {_OTHERWISE}"
        for option in ("compile", "cuda_graphs"):
            if getattr(setup.options, option) is True:
                return f"with {option} true, dropout uses {_OTHERWISE}"
        return None

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        on_device, on_host = (
            dropout_factors(hashed(0, np.arange(7)), 0, 33, 0.5, torch.empty(0, device=device)).cpu()
            for device in (trial.device, "cpu")
        )
        if not on_device.equal(on_host):
            raise Mismatch("other masks on the device than on the host")
        has_weights = not any(weight.is_meta for weight in trial.setup.model.parameters())
        if not (isinstance(trial.setup.task, TrainableOnText) and has_weights):
            return self
        together = [1] if trial.task.using(earlier).size(trial.probes()[0]).alone else [1, 0]
        shared = set()
        if len(together) > 1:
            self._logits(trial, earlier, together)
            of_both = self.mode.shapes
            self._logits(trial, earlier, [0])
            if len(of_both) != len(self.mode.shapes):
                raise Mismatch("dropout in other layers for other examples")
            shared = {both for both, one in zip(of_both, self.mode.shapes, strict=True) if both == one}
        path = replace(self, mode=DropoutMode(shared))
        apart = torch.cat([path._logits(trial, earlier, [position]) for position in together])
        trial.require_same_logits(path._logits(trial, earlier, together), apart)
        return replace(self, mode=DropoutMode(shared))

    def _logits(self, trial: Trial, earlier: FastPaths, positions: list[int]) -> torch.Tensor:
        examples = [trial.probes()[position] for position in positions]
        self.begin(0, positions, examples, trial.batch(self.added_to(earlier), examples))
        with LayerDrop(trial.model, 0).at(0):
            return trial.logits(self.added_to(earlier), examples, training=True)

    def added_to(self, earlier: FastPaths) -> FastPaths:
        if unpadded := earlier.get(Unpadded):
            attend = functools.partial(self.mode.varlen_attention, unpadded.attend or varlen_attention)
            earlier = earlier.using(replace(unpadded, attend=attend, uses_grid=False))
        return earlier.using(self)

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        with ExitStack() as stack:
            if model.training:
                for part in (model, *inner_models(model)):
                    stack.enter_context(
                        part.register_forward_pre_hook(self.mode.enter_model, with_kwargs=True)
                    )
                stack.enter_context(self.mode)
            yield

    def begin(self, seed: int, positions: Sequence[int], examples: Sequence[Any], batch: Any = None) -> None:
        """Say which of the step's examples the next forward pass has. `seed` is the step's."""
        counts = [_count_sequences(each) for each in examples]
        self.mode.begin(BatchKeys.of(seed, positions, counts, batch.prefix_keys if self.by_prefix else None))


def _count_sequences(example: Any) -> int:
    """A task's example with several sequences, such as a packed row or a pair, lists their `lengths`."""
    return int(np.size(example.get("lengths", 1))) if isinstance(example, dict) else 1
