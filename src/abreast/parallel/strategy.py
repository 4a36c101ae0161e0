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

from abreast.cluster.devices import Stopwatch
from abreast.cluster.ranks import Ranks
from abreast.compat.torch import on_gradient
from abreast.errors import UsageError
from abreast.options import Precision
from abreast.parallel.blocks import checkpoint_activations
from abreast.parallel.gradient_hooks import hooks_held_back
from abreast.parallel.layout import Layout
from abreast.parallel.mesh import Mesh
from abreast.parallel.parameters import WeightTable, undone_by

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
    """Spreads a model over the ranks. Every rank builds one, and makes the same calls."""

    lockstep = False
    """Whether every forward pass is a collective, so that all ranks need equally many."""
    in_collective = False
    """Whether peers may now be waiting in a collective that an error on this rank would leave half done."""
    averaged_over = 1
    """The number by which the strategy has already divided the summed gradients."""
    divides_state = False
    """Whether each weight's optimizer state is on one rank only."""

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        layout: Layout,
        precision: Precision,
        optimizer: OptimizerFactory | None,
        keep_initial_weights: bool = False,
    ) -> None:
        """Without an `optimizer` it only evaluates. `keep_initial_weights` is for `close(gather=False)`."""
        self.model, self.ranks, self.mesh = model, ranks, Mesh(ranks, layout)
        self.waiting = Stopwatch(ranks.device)
        self.parameters: list[nn.Parameter] = []
        """The trainable parameters, with those outside the model."""
        self.outside: list[nn.Parameter] = []
        """The trainable parameters that only the optimizer holds."""
        self.toggled: set[str] = set()
        """The names of the weights that have been frozen or thawed during the run."""
        self.before_change: Callable[[WeightTable], None] = lambda table: None
        """Called with the new weights before `follow_changes` takes them on. It may refuse them."""
        self.is_closed = False
        self._keeps_initial_weights = keep_initial_weights
        self._optimizer: torch.optim.Optimizer | None = None
        self._used: set[int] = set()
        """The ids of parameters, since a tensor's hash is a call into Python."""
        self._hooks, self._undo = ExitStack(), ExitStack()
        self._distribute(layout, precision)
        if layout.activation_checkpointing:
            with undone_by(self._undo, model):
                checkpoint_activations(model)
        self.table = WeightTable(model)
        self._modules = list(model.modules())
        definers = {getattr(module.train, "__module__", None) for module in self._modules}
        self._overrides_train = not definers <= {nn.Module.__module__, "transformers.modeling_utils"}
        if optimizer is not None:
            try:
                self._optimizer = self._build_optimizer(optimizer)
                self.follow_changes()
                self.require_trainable()
            except UsageError:  # the caller may try again with this model
                self.close(gather=not keep_initial_weights)
                raise

    @abstractmethod
    def _distribute(self, layout: Layout, precision: Precision) -> None:
        """Put rank 0's weights and buffers on the devices."""

    def _build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        try:
            return factory(list(self.table.trainable.values()))
        except ValueError:  # which is how torch refuses an empty list
            self.require_trainable()
            raise

    def require_trainable(self) -> None:
        if not self.table.trainable:
            raise UsageError(
                "The model has no parameter that requires a gradient, so there is nothing to train."
            )

    @property
    def trains(self) -> bool:
        return self._optimizer is not None

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if self._optimizer is None:
            raise UsageError(
                "This engine has no optimizer, so it only evaluates. Build one with an optimizer."
            )
        return self._optimizer

    def owns(self, weight: torch.Tensor) -> bool:
        """Whether this rank updates the weight, or a shard of it, and holds the state for that."""
        return True

    def follow_changes(self) -> None:
        """Go on with the weights that are now trainable, and those that the optimizer now holds."""
        old, new = self.table, WeightTable(self.model, self.optimizer)
        new.require_same_on_all(self.ranks)
        self._require_supported(new)
        self.before_change(new)
        self.toggled |= (old.trainable.keys() ^ new.trainable.keys()) & old.named.keys()
        self.table, self.parameters = new, list(new.trainable.values())
        self.outside = [weight for weight in new.outside.values() if weight.requires_grad]
        with hooks_held_back(self.parameters):
            self._prepare_gradients([weight for weight in new.names if weight not in old.names])

    def follow_any_changes(self) -> None:
        """Ask all ranks whether their weights have changed, and follow if so."""
        if self.ranks.any_rank([self.table.is_outdated() and not self.is_closed])[0]:
            self.follow_changes()

    def _require_supported(self, table: WeightTable) -> None:  # noqa: B027 (most strategies train any weights)
        """Refuse weights that this strategy would not train as a plain loop does."""

    @abstractmethod
    def _prepare_gradients(self, added: list[torch.Tensor]) -> None:
        """Get ready to train `parameters`. `added` are the weights that `_distribute` did not see."""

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
        self._hooks.enter_context(on_gradient(leaf, functools.partial(self._used.add, id(parameter))))

    def run(self, function: ModelFunction) -> Any:
        """Call `function` on the model without training it."""
        return function(self.model)

    def weights(self, names: Container[str] | None) -> dict[str, torch.Tensor]:
        """Return the full tensors on rank 0's CPU, and an empty dict elsewhere. Every rank must call this."""

        gather = functools.cache(self._on_first_host)  # so that tied weights stay one tensor
        state = self.model.state_dict(keep_vars=True)
        gathered = {name: gather(tensor) for name, tensor in state.items() if names is None or name in names}
        return gathered if self.ranks.rank == 0 else {}

    def _on_first_host(self, tensor: Any) -> torch.Tensor:
        full = tensor.detach()
        if hasattr(full, "full_tensor"):
            full = full.to(self.ranks.device).full_tensor()
        return full.cpu() if self.ranks.rank == 0 else torch.empty(0)

    def set_training(self, is_training: bool) -> None:
        """Set the mode of the model, and that of an optimizer which has modes, as a schedule-free one has."""
        if not is_training:
            self.model.eval()
        # Setting the modes that the modules have already would hold up the host in every step.
        elif self._overrides_train or not all(module.training for module in self._modules):
            self.model.train()
        if callable(switch := getattr(self._optimizer, "train" if is_training else "eval", None)):
            switch()

    def begin_step(self) -> None:
        """Get ready for a step's first pass."""
        self.set_training(True)

    @abstractmethod
    def backward(self, loss: ModelFunction, *, last: bool) -> None:
        """Add the gradient of `loss`. After the last call, those that a rank owns are sums over all ranks."""

    def exchange(self) -> None:
        """Sum the model's gradients in the place of a last backward pass. No rank in `lockstep` skips one."""
        raise NotImplementedError

    def sum_outside_gradients(self) -> None:
        for weight in self.outside if self.ranks.size > 1 else ():
            dist.all_reduce(weight.grad)

    def show_gradients(self, *, before: bool, after: bool) -> None:  # noqa: B027 (most always show them)
        """Get ready for the user's code to read every gradient, before the optimizer's step or after it."""

    def step_optimizer(self) -> None:
        """Update the weights on all ranks."""
        self.optimizer.step()

    def close(self, *, gather: bool = True) -> None:
        """Leave the model a plain one. Without `gather`, no other rank is needed."""
        self._hooks.close()
        self._undo.close()
        self.is_closed = True

    @abstractmethod
    def gradient_norm(self) -> torch.Tensor:
        """Return the norm of the model's gradients. As in transformers, those outside it do not count."""

    @abstractmethod
    def clear_gradients(self) -> None: ...


# The classes are imported on first use, since torch's FSDP is slow to import.
_STRATEGIES = {
    "ddp": "abreast.parallel.ddp:DDPStrategy",
    "zero1": "abreast.parallel.zero1:Zero1Strategy",
    "fsdp": "abreast.parallel.fsdp:FSDPStrategy",
}


def strategy_class(layout: Layout) -> type[Strategy]:
    return pkgutil.resolve_name(_STRATEGIES[layout.strategy])
