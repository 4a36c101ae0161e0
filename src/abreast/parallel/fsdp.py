"""FSDP2, which shards the weights, the gradients and the optimizer's state over the ranks."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor

from abreast.cluster.devices import DTYPES
from abreast.cluster.ranks import Ranks
from abreast.compat.torch import reduce_scatter_unused_params
from abreast.compat.transformers import names_listed_for_fp32
from abreast.options import Precision
from abreast.parallel.blocks import separable_blocks
from abreast.parallel.layout import Layout
from abreast.parallel.packed_linear import pack_4bit_layers
from abreast.parallel.parameters import parameter_specs, replace_parameters, set_tensor
from abreast.parallel.randomness import has_layer_drop
from abreast.parallel.strategy import (
    ForwardWrapper,
    ModelFunction,
    OptimizerFactory,
    Strategy,
    as_collective_dtype,
)


def _frozen_fp32_vectors(model: nn.Module, precision: Precision) -> dict[str, nn.Parameter]:
    """Return what gathering in 16 bits must not round, such as the biases by which experts are chosen."""
    listed = names_listed_for_fp32(model, DTYPES[precision])
    return {
        name: weight
        for name, weight in model.named_parameters()
        if name in listed and not weight.requires_grad and weight.squeeze().ndim <= 1
    }


class FSDPStrategy(Strategy):
    """Shards rank 0's model. The models of the other ranks may be on the meta device."""

    lockstep = True
    in_collective = True

    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        optimizer: OptimizerFactory,
        layout: Layout,
        precision: Precision,
    ) -> None:
        super().__init__(model, ranks)
        self.averaged_over = ranks.size
        self._replicas, self._keeps_whole_gradients = layout.replicas, layout.whole_gradients
        pack_4bit_layers(model, ranks, DTYPES[precision])
        whole = {name: weight.detach() for name, weight in model.named_parameters() if ranks.rank == 0}
        buffers = dict(model.named_buffers(remove_duplicate=False))
        # Rank 0 says what is tied and of which type, since loading a checkpoint can change both.
        specs = ranks.gather(parameter_specs(model) if ranks.rank == 0 else [])[0]
        replace_parameters(
            model, specs, lambda spec: torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        )
        self._root: Any = ForwardWrapper(model)
        unsharded = _frozen_fp32_vectors(model, precision)
        self._shard(layout, precision, set(unsharded.values()))
        self._root.to_empty(device="cpu" if layout.cpu_offload else ranks.device)
        for name, weight in unsharded.items():
            set_tensor(model, name, nn.Parameter(torch.empty_like(weight, device=ranks.device), False))
        self._broadcast_weights(whole, buffers)
        self.parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self._watch_gradients()
        self._time_gathers()
        self.optimizer = self.local_optimizer = optimizer(self.parameters)

    def _shard(self, layout: Layout, precision: Precision, unsharded: set[nn.Parameter]) -> None:
        shape = {"replica": layout.replicas} if layout.replicas > 1 else {}
        shape["shard"] = self.ranks.size // layout.replicas
        mesh = init_device_mesh(self.ranks.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        # Gathered in fp32, autocast would keep a cast copy of every block until its backward pass.
        gathered = None if precision == "fp32" else DTYPES[precision]
        types = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(self.ranks.kind.is_gpu) if layout.cpu_offload else OffloadPolicy()
        self._units = [*separable_blocks(self.model), self._root]
        for unit in self._units:
            fully_shard(unit, mesh=mesh, mp_policy=types, offload_policy=offload, ignored_params=unsharded)
        reduce_scatter_unused_params(self._root)
        self._prefetch()
        self._holds_back = False
        for unit in self._units if layout.whole_gradients else ():
            unit.register_forward_pre_hook(self._hold_gradients_back)

    def _hold_gradients_back(self, unit: Any, _: Any) -> None:
        """Each unit is told as it runs, since FSDP fails on one that is told and has never run."""
        if self._holds_back:
            unit.set_requires_gradient_sync(False, recurse=False)

    def _prefetch(self) -> None:
        """Gather a block's weights while the block before it in its list computes.

        FSDP does so in the backward pass. In the forward pass it relies on a host that runs ahead.
        """
        if has_layer_drop(self.model):  # a block that is skipped would keep its gathered weights
            return
        units = set(self._units)
        for layers in self.model.modules():
            if isinstance(layers, nn.ModuleList):
                blocks: list[Any] = [layer for layer in layers if layer in units]
                for block, following in itertools.pairwise(blocks):
                    block.set_modules_to_forward_prefetch([following])

    @torch.no_grad()
    def _broadcast_weights(self, whole: dict[str, torch.Tensor], buffers: dict[str, torch.Tensor]) -> None:
        """Send rank 0's weights one at a time, so that a device holds only its shards and one full tensor."""
        device, is_source = self.ranks.device, self.ranks.rank == 0

        def empty(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        for name, weight in self.model.named_parameters():
            self.fill(weight, whole.pop(name).to(device) if is_source else empty(weight.shape, weight.dtype))
        types = self.ranks.gather({name: buffer.dtype for name, buffer in buffers.items()})[0]
        for name, buffer in buffers.items():
            value = buffer.to(device).contiguous() if is_source else empty(buffer.shape, types[name])
            dist.broadcast(as_collective_dtype(value), 0)
            set_tensor(self.model, name, value)

    def fill(self, tensor: Any, whole: torch.Tensor) -> None:
        if not hasattr(tensor, "to_local"):  # a buffer
            super().fill(tensor, whole)
            return
        self.ranks.barrier()  # or the others would queue every collective while rank 0 still reads
        tensor.to_local().copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements).to_local())

    def _time_gathers(self) -> None:
        """Time each unit's all-gather, with one hook before FSDP's own hook and one after it."""

        def start(*_: Any) -> None:
            if torch.is_grad_enabled():
                self.waiting.start()

        for unit in self._units:
            unit.register_forward_pre_hook(start, prepend=True)
            unit.register_forward_pre_hook(self.waiting.stop)

    def _watch_gradients(self) -> None:
        """Record which parameters are used. FSDP zero-fills unused shards, so this hooks gathered ones."""
        names = {name: weight for name, weight in self._root.named_parameters() if weight.requires_grad}
        prefixes = {module: prefix for prefix, module in self._root.named_modules()}
        for unit in self._units:  # the root comes last, and takes what is left
            own = {
                name: names.pop(name) for name, _ in unit.named_parameters(prefixes[unit]) if name in names
            }
            unit.register_forward_pre_hook(functools.partial(self._watch_unit, own))

    def _watch_unit(self, unwatched: dict[str, nn.Parameter], *_: Any) -> None:
        while unwatched:
            name, shard = unwatched.popitem()
            self._watch(self._root.get_parameter(name), shard)

    def backward(self, loss: ModelFunction | None, *, last: bool) -> None:
        # Gradients that are held back stay unsharded, so that takes a plan with room for them.
        self._holds_back = self._keeps_whole_gradients and not last
        if self._keeps_whole_gradients and last:
            self._root.set_requires_gradient_sync(True)
        self._root(loss).backward()

    def run(self, function: ModelFunction) -> Any:
        result = self._root(function)
        self._root.reshard()
        return result

    def gradient_norm(self) -> torch.Tensor:
        gradients: list[Any] = [weight.grad for weight in self.parameters if weight.grad is not None]
        square = nn.utils.get_total_norm([gradient.to_local() for gradient in gradients]).square()
        square = square.to(self.ranks.device)
        dist.all_reduce(square)
        return (square / self._replicas).sqrt()

    def clear_gradients(self) -> None:
        for weight in self.parameters:
            weight.grad = None
        self._used.clear()
