"""The interface between the step and a way of distributing a model, and the table of such strategies."""

import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from abreast.cluster.ranks import Ranks
from abreast.cluster.stopwatch import Stopwatch
from abreast.compat.torch import on_gradient
from abreast.errors import UsageError
from abreast.options import Precision
from abreast.parallel.blocks import checkpoint_activations
from abreast.parallel.gradient_hooks import hooks_held_back, refuse_hooks
from abreast.parallel.layout import Layout

OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
ModelFunction = Callable[[nn.Module], Any]
"""A function that uses the model, to compute a loss, a prediction or a generation."""


def as_collective_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, viewed as bytes if NCCL and gloo do not support its dtype."""
    is_foreign = tensor.dtype in (torch.int16, torch.uint16, torch.uint32, torch.uint64)
    return tensor.view(-1).view(torch.uint8) if is_foreign else tensor


class ForwardWrapper(nn.Module):
    """Runs any function of the model as one `forward`, which is the call that DDP and FSDP hook into."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: ModelFunction) -> Any:
        return function(self.model)


class Strategy(ABC):
    optimizer: torch.optim.Optimizer
    local_optimizer: torch.optim.Optimizer
    """The optimizer that holds this rank's state. Under ZeRO-1, `optimizer` is a wrapper around it."""
    parameters: list[nn.Parameter]
    """The trainable parameters."""
    lockstep = False
    """Whether every forward pass is a collective, so that all ranks need equally many."""
    in_collective = False
    """Whether peers may now be waiting in a collective that an error on this rank would leave half done."""
    averaged_over = 1
    """The number by which the strategy has already divided the summed gradients."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.model = model
        self.ranks = ranks
        self.waiting = Stopwatch(ranks.device)
        self._used: set[int] = set()
        """The ids of parameters, since a tensor's hash is a call into Python."""
        self._hooks: list[ExitStack] = []
        self._modules = list(model.modules())
        definers = {getattr(module.train, "__module__", None) for module in self._modules}
        self._overrides_train = not definers <= {nn.Module.__module__, "transformers.modeling_utils"}

    def used(self) -> list[bool]:
        """Return, for each of `parameters`, whether it got a gradient on this rank in this step."""
        return [id(parameter) in self._used for parameter in self.parameters]

    def fill(self, tensor: Any, whole: torch.Tensor) -> None:
        """Give one of the model's tensors the value that `whole` has on rank 0."""
        self.ranks.barrier()  # or the others would queue every collective while rank 0 still reads
        dist.broadcast(as_collective_dtype(whole), 0)
        tensor.copy_(whole)

    def mark_used(self, *parameters: torch.Tensor) -> None:
        self._used.update(map(id, parameters))

    def _watch(self, leaf: torch.Tensor, parameter: torch.Tensor) -> None:
        """Mark `parameter` as used whenever `leaf` gets a gradient."""
        self._hooks.append(on_gradient(leaf, functools.partial(self._used.add, id(parameter))))

    def run(self, function: ModelFunction) -> Any:
        """Call `function` on the model without training it."""
        return function(self.model)

    def weights(self, names: Container[str] | None) -> dict[str, torch.Tensor]:
        """Return the full tensors on rank 0's CPU, and an empty dict elsewhere. Every rank must call this."""

        @functools.cache  # so that tied weights stay one tensor
        def gather(tensor: Any) -> torch.Tensor:
            full = tensor.detach()
            if hasattr(full, "full_tensor"):
                full = full.to(self.ranks.device).full_tensor()
            return full.cpu() if self.ranks.rank == 0 else torch.empty(0)

        state = self.model.state_dict(keep_vars=True)
        gathered = {name: gather(tensor) for name, tensor in state.items() if names is None or name in names}
        return gathered if self.ranks.rank == 0 else {}

    def set_training(self, is_training: bool) -> None:
        """Set the mode of the model, and that of an optimizer which has modes, as a schedule-free one has."""
        if not is_training:
            self.model.eval()
        # Setting the modes that the modules have already would hold up the host in every step.
        elif self._overrides_train or not all(module.training for module in self._modules):
            self.model.train()
        if callable(switch := getattr(self.optimizer, "train" if is_training else "eval", None)):
            switch()

    def begin_step(self) -> None:
        """Get ready for a step's first pass."""
        self.set_training(True)

    @abstractmethod
    def backward(self, loss: ModelFunction | None, *, last: bool) -> None:
        """Add the gradient of `loss`, if any. After the last call, gradients are sums over all ranks."""

    def close(self) -> None:
        """Leave the model as a plain one."""
        raise UsageError(
            "A model that fsdp has sharded cannot be trained anew. Load it again, or give model_init."
        )

    def exchange(self) -> None:
        """Sum over all ranks the gradients that are there, in the place of a last backward pass."""
        self.backward(None, last=True)

    @abstractmethod
    def gradient_norm(self) -> torch.Tensor: ...

    @abstractmethod
    def clear_gradients(self) -> None: ...


# The classes are imported on first use, since torch's FSDP and ZeRO modules are slow to import.
_STRATEGIES = {
    "ddp": "abreast.parallel.ddp:DDPStrategy",
    "zero1": "abreast.parallel.zero1:Zero1Strategy",
    "fsdp": "abreast.parallel.fsdp:FSDPStrategy",
}


def build_strategy(
    model: nn.Module, ranks: Ranks, layout: Layout, optimizer: OptimizerFactory, precision: Precision
) -> Strategy:
    if layout.activation_checkpointing:
        checkpoint_activations(model)
    if layout.strategy == "fsdp":
        refuse_hooks(model, "sharding it under fsdp", "Use strategy ddp or zero1.")
    with hooks_held_back(model.parameters()):
        return pkgutil.resolve_name(_STRATEGIES[layout.strategy])(model, ranks, optimizer, layout, precision)
