"""The settings of the Trainer that abreast is compared with, and why one may not run."""

from dataclasses import dataclass

from benchmarks.gpu_benchmark.machine import Machine
from benchmarks.gpu_benchmark.workloads import Workload


@dataclass(frozen=True)
class Peer:
    name: str
    grouped: bool = False
    padding_free: bool = False
    liger: bool = False
    compiled: bool = False

    @property
    def is_tuned(self) -> bool:
        return self.grouped or self.padding_free

    def applies(self, workload: Workload, machine: Machine) -> bool:
        """Whether a complete comparison on this workload needs the peer."""
        # The flattening collator serves causal models only, and Liger has no kernels for the other two.
        is_causal = workload.task == "causal-lm"
        if self.grouped and self.liger:
            return is_causal and not machine.flash_attention
        if self.grouped and self.compiled:  # compiling is too slow to do for both kinds of batch
            return not (is_causal and machine.flash_attention)
        return is_causal or not self.padding_free

    def reason_to_skip(self, machine: Machine) -> str | None:
        if not machine.is_gpu and (self.padding_free or self.compiled or self.liger):
            return "it needs a GPU"
        if self.padding_free and not machine.has_bf16:
            return f"the {machine.device} has no flash attention"
        missing = {
            "accelerate": "accelerate" not in machine.versions,
            "flash-attn": self.padding_free and not machine.flash_attention,
            "liger-kernel": self.liger and "liger-kernel" not in machine.versions,
        }
        names = [name for name, is_missing in missing.items() if is_missing]
        return f"it needs {' and '.join(names)}" if names else None


# Those that compile come last, so that they cannot use up the others' time.
_ALL = [
    Peer("padding-free+liger", padding_free=True, liger=True),
    Peer("padding-free", padding_free=True),
    Peer("grouped+liger", grouped=True, liger=True),
    Peer("grouped", grouped=True),
    Peer("default"),
    Peer("padding-free+compile", padding_free=True, compiled=True),
    Peer("padding-free+liger+compile", padding_free=True, liger=True, compiled=True),
    Peer("grouped+compile", grouped=True, compiled=True),
]
PEERS = {peer.name: peer for peer in _ALL}
