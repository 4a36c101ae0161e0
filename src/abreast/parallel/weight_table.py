"""Names the weights of a model and of its optimizer, and notices when other ones are to be trained."""

from typing import Any

import torch
from torch import nn

from abreast.cluster.ranks import Ranks
from abreast.errors import UsageError


class WeightTable:
    """The weights as they were when it was made."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        self._optimizer = optimizer
        in_model = dict(model.named_parameters())
        self._group_of = {
            weight: number for number, group in enumerate(self._groups()) for weight in group["params"]
        }
        known = set(in_model.values())
        others = (weight for weight in self._group_of if weight not in known)
        self.outside = {f"outside:{number}": weight for number, weight in enumerate(others)}
        """The weights that the optimizer holds and the model does not, such as a head that the loss uses."""
        self.named: dict[str, nn.Parameter] = in_model | self.outside
        self.names: dict[torch.Tensor, str] = {weight: name for name, weight in self.named.items()}
        self.trainable = {name: weight for name, weight in self.named.items() if weight.requires_grad}
        self._signature = self._current_signature()

    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups if self._optimizer else []

    def _current_signature(self) -> tuple[list[bool], list[int]]:
        flags = [weight.requires_grad for weight in self.named.values()]
        return flags, [len(group["params"]) for group in self._groups()]

    def is_outdated(self) -> bool:
        """Whether a weight has since been frozen, thawed or given to the optimizer."""
        return self._current_signature() != self._signature

    def require_same_on_all(self, ranks: Ranks) -> None:
        """Every rank calls this, and all of them raise if any differs."""
        first, *others = ranks.gather({name: self._describe(weight) for name, weight in self.named.items()})
        for rank, other in enumerate(others, 1):
            if name := next((name for name in first | other if first.get(name) != other.get(name)), None):
                raise UsageError(
                    f"The ranks disagree about {name}: on rank 0 it is {first.get(name, 'missing')}, and on "
                    f"rank {rank} it is {other.get(name, 'missing')}. Build the same model on every rank, "
                    "and freeze, thaw or add weights on all of them at the same step."
                )

    def _describe(self, weight: nn.Parameter) -> str:
        group = f", in optimizer group {self._group_of[weight]}" if weight in self._group_of else ""
        state = "trainable" if weight.requires_grad else "frozen"
        return f"{state} ({weight.dtype} {list(weight.shape)}{group})"
