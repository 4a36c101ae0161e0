"""Runs a Trainer's evaluation over all ranks. Each example counts once, and its results leave the device."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from abreast.cluster.devices import autocast, configure_kernels, is_out_of_memory, limited_memory, to_device
from abreast.cluster.heartbeat import note_progress
from abreast.cluster.precision import choose_precision
from abreast.cluster.ranks import Ranks, join_ranks
from abreast.compat.transformers import turn_off_hub_kernels
from abreast.errors import UsageError
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.repeated_key_heads import RepeatedKeyHeads
from abreast.parallel.layout import Layout
from abreast.parallel.strategy import as_collective_dtype
from abreast.frontends.reading import BatchReader, read_ahead
from abreast.frontends.settings import settings_of

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer


class BatchResult(NamedTuple):
    examples: int
    loss: float | None
    predictions: Any
    labels: Any
    inputs: Any


def run_batches(
    trainer: "Trainer", loader: Any, loss_only: bool, ignore_keys: list[str] | None
) -> list[BatchResult]:
    """Give each of the loader's batches to one rank. Every rank gets all the results, in order."""
    settings = settings_of(trainer.args)[0]
    configure_kernels(deterministic=settings.full_determinism, tf32=trainer.args.tf32)
    turn_off_hub_kernels(trainer.model)  # a script may have put another model in the trainer
    with limited_memory(join_ranks().device, settings.memory_limit):
        return _run_batches(trainer, loader, loss_only, ignore_keys)


def _run_batches(
    trainer: "Trainer", loader: Any, loss_only: bool, ignore_keys: list[str] | None
) -> list[BatchResult]:
    ranks, args, engine = join_ranks(), trainer.args, trainer.engine
    batches = [[(0, index) for index in batch] for batch in loader.batch_sampler]
    if not batches:
        raise UsageError("There are no examples to evaluate.")
    mine = batches[ranks.rank :: ranks.size]
    strategy = engine.runner.strategy if engine else None
    is_sharded = bool(strategy and strategy.lockstep)
    # Under fsdp every rank takes part in every pass, so one that has run out repeats a batch.
    fillers = batches[:1] * (is_sharded and len(mine) * ranks.size < len(batches))
    _share_state(
        trainer.model if strategy else trainer.model.to(ranks.device), ranks, with_weights=not strategy
    )
    run: Callable[[Any], Any] = strategy.run if strategy else lambda function: function(trainer.model)
    precision = choose_precision(settings_of(args)[0].precision, ranks.kind)[0]
    reader = BatchReader(loader.dataset, loader.collate_fn, args.seed)
    trainer.model.eval()
    trainer.callback_handler.eval_dataloader = range(len(mine))  # a progress bar takes its length
    results, needed_the_pool = [], False
    # The batches are the script's own, so only the choice of attention's kernel applies to them.
    paths, repeated = FastPaths(), RepeatedKeyHeads()
    if not repeated.unsupported_reason(Setup(trainer.model, ranks.kind, precision, Layout("ddp", 1)), paths):
        paths = paths.using(repeated)

    def predict(batch: Any) -> Any:
        inputs = to_device(batch, ranks.device)
        with torch.no_grad(), autocast(ranks.device, precision), paths.applied(trainer.model):
            return run(lambda model: _predict(trainer, model, inputs, loss_only, ignore_keys))

    for keys, batch in zip(mine + fillers, read_ahead(reader, mine + fillers, args), strict=True):
        note_progress(step=False)  # a long evaluation is no hang
        try:
            outputs = predict(batch)
        except Exception as error:
            if not (is_out_of_memory(error) and engine and engine.runner.free_graphs()):
                raise
            outputs, needed_the_pool = None, True  # tried again below, once the traceback has let go
        results.append(BatchResult(len(keys), *(outputs or predict(batch))))
        trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)
    if engine and ranks.any_rank([needed_the_pool])[0]:
        engine.runner.give_up_graphs("an evaluation")
    by_rank = ranks.gather(results[: len(mine)])
    return [by_rank[number % ranks.size][number // ranks.size] for number in range(len(batches))]


@torch.no_grad()
def _share_state(model: Any, ranks: Ranks, *, with_weights: bool) -> None:
    """Evaluate rank 0's model: BatchNorm's statistics differ between ranks, and so may a new head."""
    if ranks.size > 1:
        ranks.barrier()
        for tensor in [*model.buffers(), *(model.parameters() if with_weights else ())]:
            if tensor.is_contiguous():
                dist.broadcast(as_collective_dtype(tensor.data), 0)


def _predict(
    trainer: "Trainer", model: Any, inputs: Any, loss_only: bool, ignore_keys: Any
) -> tuple[Any, ...]:
    wanted = "inputs" in trainer.args.include_for_metrics
    main_input = inputs[getattr(model, "main_input_name", "input_ids")] if wanted else None
    loss, logits, labels = trainer.prediction_step(model, inputs, loss_only, ignore_keys=ignore_keys)
    if logits is not None and trainer.preprocess_logits_for_metrics:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    return None if loss is None else loss.item(), *map(_to_numpy, (logits, labels, main_input))


def _to_numpy(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return type(nest)(map(_to_numpy, nest))
    if isinstance(nest, Mapping):
        return {name: _to_numpy(value) for name, value in nest.items()}
    if not torch.is_tensor(nest):
        return nest
    is_half = nest.dtype in (torch.bfloat16, torch.float16)
    return nest.detach().to("cpu", torch.float32 if is_half else nest.dtype, copy=True).numpy()


def scored(trainer: "Trainer", results: list[BatchResult], prefix: str) -> EvalLoopOutput:
    """Join the batches' results, and add the user's metrics."""
    args = trainer.args
    losses = [np.full(each.examples, each.loss) for each in results if each.loss is not None]
    columns = list(zip(*results, strict=True))[2:]
    predictions, labels, inputs = (
        _joined(column) if args.eval_do_concat_batches or column[0] is None else list(column)
        for column in columns
    )
    metrics: dict[str, Any] = {}
    if trainer.compute_metrics and predictions is not None and labels is not None:
        if args.batch_eval_metrics:
            for each in results:
                tensors = EvalPrediction(*(_to_tensors(part) for part in each[2:]))
                metrics = trainer.compute_metrics(tensors, compute_result=each is results[-1])
        else:
            asked = np.concatenate(losses) if "loss" in args.include_for_metrics else None
            metrics = trainer.compute_metrics(EvalPrediction(predictions, labels, inputs, asked))
    metrics = dict(denumpify_detensorize(metrics))
    if losses:
        metrics[f"{prefix}_loss"] = np.concatenate(losses).mean().item()
    named = {
        name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": value
        for name, value in metrics.items()
    }
    return EvalLoopOutput(predictions, labels, named, sum(each.examples for each in results))


def _to_tensors(nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return type(nest)(map(_to_tensors, nest))
    return torch.from_numpy(nest) if isinstance(nest, np.ndarray) else nest


def _joined(parts: Sequence[Any]) -> Any:
    """Concatenate the batches, padding what is shorter with -100 as the Trainer does."""
    first = parts[0]
    if isinstance(first, list | tuple):
        return type(first)(map(_joined, zip(*parts, strict=True)))
    if isinstance(first, Mapping):
        return {name: _joined([part[name] for part in parts]) for name in first}
    if not isinstance(first, np.ndarray):
        return None if first is None else list(parts)
    parts = [np.atleast_1d(part) for part in parts]
    shape = np.max([part.shape[1:] for part in parts], 0).astype(int).tolist()
    if all(list(part.shape[1:]) == shape for part in parts):
        return np.concatenate(parts)
    whole, start = np.full((sum(map(len, parts)), *shape), -100, first.dtype), 0
    for part in parts:
        whole[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return whole
