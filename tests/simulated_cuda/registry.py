"""Gives each operator that has a CUDA kernel a simulated one: the CPU's, unless `kernel` has replaced it."""

from collections.abc import Callable

import torch

from simulated_cuda.native import backend, cuda_operators

# As `Flags` in csrc/kernels.h.
_WAITS, _SAME_DEVICE, _INDEXES, _FOREACH, _METADATA, _NONDETERMINISTIC = (2**bit for bit in range(6))
_FLAGGED = {
    _WAITS: "_local_scalar_dense equal nonzero masked_select bincount "
    "_unique _unique2 unique_dim unique_consecutive",
    _INDEXES: "index _index_put_impl_",
    _METADATA: "set_ resize_ is_set_to",
    _NONDETERMINISTIC: "put_ nll_loss2d_forward _ctc_loss_backward grid_sampler_2d_backward "
    "_adaptive_avg_pool2d_backward",
}
_WRITTEN_IN_CPP = {"empty.memory_format", "empty_strided", "record_stream"}
_library = torch.library.Library("simulated", "DEF")
_replacements: dict[str, str] = {}


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def operator(name: str) -> torch._ops.OpOverload:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def kernel(*names: str) -> Callable[[Callable], Callable]:
    """Make the function, which gets and returns CPU tensors, the CUDA kernel of these operators."""

    def register(function: Callable) -> Callable:
        def run(*args: object, **kwargs: object) -> object:
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)

        for name in names:
            own, schema = "op_" + name.replace(".", "_"), str(operator(name)._schema)
            _library.define(own + schema[schema.index("(") :])
            _library.impl(own, run, "CompositeExplicitAutograd")
            _replacements[name] = f"simulated::{own}"
        return function

    return register


def register_all() -> None:
    named_flags = {name: flag for flag, names in _FLAGGED.items() for name in names.split()}
    for name, facts in cuda_operators.items():
        if name not in _WRITTEN_IN_CPP:
            flags = named_flags.get(name.partition(".")[0], 0) | _FOREACH * name.startswith("_foreach")
            flags |= _METADATA * facts["view"] | _SAME_DEVICE * facts["checks"]
            backend.add_kernel(name, flags, _replacements.get(name, ""))
