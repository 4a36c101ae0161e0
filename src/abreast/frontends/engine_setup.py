"""Builds the Engine for a Trainer: its layout, its fast paths and its optimizer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import optimization

from abreast.cluster.precision import choose_precision
from abreast.cluster.ranks import Ranks
from abreast.engine.engine import Engine
from abreast.engine.mechanics import Mechanics
from abreast.errors import UsageError
from abreast.fast_paths.base import Setup
from abreast.fast_paths.cuda_graphs import layout_obstacle
from abreast.fast_paths.remaining_run import RemainingRun
from abreast.options import Settings
from abreast.parallel.layout import Layout
from abreast.parallel.splitting import Splitter
from abreast.planner.untraced import layout_from_weights
from abreast.planner.workload import setup_for
from abreast.frontends.batching import Batching
from abreast.frontends.graph_memory import has_room_for_graphs
from abreast.frontends.stock_text import TaskReader
from abreast.training.optimizers import parameter_groups, with_fp32_embeddings

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer

_ADAMW = ("adamw_torch", "adamw_torch_fused")


@dataclass(frozen=True)
class _TaskExamples(Sequence[Any]):
    reader: TaskReader

    def __len__(self) -> int:
        return len(self.reader.reader.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.reader.example((0, int(index)))


def choose_mechanics(
    trainer: "Trainer", batching: Batching, settings: Settings, ranks: Ranks, batch_size: int, steps: int
) -> tuple[Mechanics, list[str]]:
    """Every rank calls this. Also returns notices for the user."""
    model = trainer.model
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    precision, _, warnings = choose_precision(settings.precision, ranks.kind, model_type)
    layout, notices = _layout(trainer, batching, settings, ranks)
    if batching.task is None:
        setup = Setup(model, ranks.kind, precision, layout)
        if settings.compile is True or settings.cuda_graphs is True:
            notices.append(
                "torch_compile and cuda_graphs need a stock text model, collator and loss, so they are off."
            )
    else:
        weights, examples = sum(each.numel() for each in model.parameters()), _TaskExamples(batching.reader)
        sample = range(0, len(examples), max(1, len(examples) // 64))
        sampled = [examples[index] for index in sample]
        mean_tokens = sum(len(example["input_ids"]) for example in sampled) / len(sampled)
        splitter = Splitter(ranks.size, layout.micro_batch_tokens, ranks.kind.micro_batch_cost(weights))
        remaining = RemainingRun(examples, batch_size, steps, mean_tokens, splitter)
        obstacle = layout_obstacle(settings, layout, steps, weights * remaining.tokens_per_pass)
        setup = replace(setup_for(model, batching.task, ranks.kind, precision, layout), remaining=remaining)
        if ranks.kind.is_gpu and settings.cuda_graphs and not obstacle:
            fits = has_room_for_graphs(setup, sampled, ranks, settings.memory_limit)
            setup = replace(setup, layout=replace(layout, graph_pool=fits))
    mechanics = Mechanics.verified(setup, ranks)
    return mechanics, [*warnings, *notices, *mechanics.fast_paths.notices]


def _layout(
    trainer: "Trainer", batching: Batching, settings: Settings, ranks: Ranks
) -> tuple[Layout, list[str]]:
    changes: dict[str, Any] = {"activation_checkpointing": bool(settings.activation_checkpointing)}
    is_quantized = any(not weight.is_floating_point() for weight in trainer.model.parameters())
    if trainer.optimizer is not None:
        if settings.strategy not in ("auto", "ddp") or settings.cpu_offload:
            raise UsageError(
                "An optimizer that is built already holds the whole weights, so it cannot be sharded. "
                "Give optimizer_cls_and_kwargs instead, or use strategy ddp."
            )
        changes["strategy"] = "ddp"
    elif settings.strategy == "auto" and (is_quantized or trainer.args.optim not in (*_ADAMW, "sgd")):
        changes["strategy"] = "ddp"  # these need whole matrices
    layout, notices = layout_from_weights(trainer.model, settings.model_copy(update=changes), ranks)
    if not batching.counts_tokens:
        if settings.micro_batch_tokens:
            notices.append(
                "micro_batch_tokens has no effect, since these batches are not measured in tokens."
            )
        return replace(layout, micro_batch_tokens=batching.budget), notices
    budget = settings.micro_batch_tokens or min(layout.micro_batch_tokens, batching.budget)
    return replace(layout, micro_batch_tokens=budget), notices


def build_engine(
    trainer: "Trainer",
    batching: Batching,
    collate: Any,
    mechanics: Mechanics,
    settings: Settings,
    batch_size: int,
) -> Engine:
    def optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        return trainer.optimizer or default_optimizer(trainer, parameters)

    engine = Engine(
        trainer.model,
        optimizer=optimizer,
        loss=batching.loss,
        collate=collate,
        batch_size=batch_size,
        max_grad_norm=trainer.args.max_grad_norm,
        seed=settings.seed,
        mechanics=mechanics,
    )
    trainer.optimizer = engine.optimizer
    trainer.create_scheduler(num_training_steps=trainer.state.max_steps, optimizer=trainer.optimizer)
    if not follows_metric(trainer.lr_scheduler):
        engine.state.scheduler = trainer.lr_scheduler
    return engine


def follows_metric(scheduler: Any) -> bool:
    return type(scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")


def default_optimizer(trainer: "Trainer", parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    args = trainer.args
    groups = parameter_groups(trainer.model, parameters, args.weight_decay)
    if trainer.optimizer_cls_and_kwargs:
        kind, options = trainer.optimizer_cls_and_kwargs
    elif args.optim in _ADAMW:
        kind, betas = torch.optim.AdamW, (args.adam_beta1, args.adam_beta2)
        options = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, "fused": True}
    else:
        from transformers import Trainer as Original  # slow to import

        kind, options = Original.get_optimizer_cls_and_kwargs(args, trainer.model)
    if {"params", "model", "optimizer_dict"} & options.keys() or not issubclass(kind, torch.optim.Optimizer):
        raise UsageError(
            f"optim {args.optim.value} takes over the model's step, which abreast owns. Choose another."
        )
    if kind.__module__.startswith("bitsandbytes") and options.get("optim_bits") == 8:
        kind = with_fp32_embeddings(kind, trainer.model)
    return kind(groups, **options)


def default_scheduler(args: Any, optimizer: torch.optim.Optimizer, steps: int) -> Any:
    return optimization.get_scheduler(
        args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs
    )
