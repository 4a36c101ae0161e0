"""transformers' `TrainingArguments`, with the names of its version 4 and a few of abreast's own."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.training_args import ParallelMode

from abreast.cluster.ranks import join_ranks
from abreast.errors import UsageError
from abreast.frontends.placement import Placement

_RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",
    "no_cuda": "use_cpu",
    "per_gpu_train_batch_size": "per_device_train_batch_size",
    "per_gpu_eval_batch_size": "per_device_eval_batch_size",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_token": "hub_token",
}
_KEPT_FROM_TRANSFORMERS = {"deepspeed": None, "fsdp": None, "bf16": False, "bf16_full_eval": False}
"""transformers would import DeepSpeed for these, or refuse a device on which abreast falls back."""


def _option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def _old(description: str = "Accepted from transformers 4.", default: Any = None) -> Any:
    return _option(default, description)


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """As transformers' own. It needs no Accelerate, and `docs/trainer.md` says what each field does here."""

    devices: int | None = _option(None, "Devices to use on this machine. By default every GPU.")
    strategy: str = _option("auto", "auto, ddp, zero1 or fsdp.")
    micro_batch_tokens: int | None = _option(None, "Most tokens in one forward pass, for text.")
    memory_limit: str | None = _option(None, "Most memory to use on each device, such as 3GiB.")
    cpu_offload: bool = _option(False, "Keep the shards and the optimizer in host memory.")
    cuda_graphs: str = _option("auto", "auto, true or false.")
    checkpoint_uri: str | None = _option(None, "A shared folder or s3://bucket/prefix for the checkpoints.")

    evaluation_strategy: str | None = _old("eval_strategy")
    warmup_ratio: float | None = _old("warmup_steps, as a share of the run")
    no_cuda: bool = _old("use_cpu", default=False)
    per_gpu_train_batch_size: int | None = _old("per_device_train_batch_size")
    per_gpu_eval_batch_size: int | None = _old("per_device_eval_batch_size")
    push_to_hub_model_id: str | None = _old("hub_model_id")
    push_to_hub_token: str | None = _old("hub_token")
    push_to_hub_organization: str | None = _old()
    overwrite_output_dir: bool = _option(False, "Discard the checkpoints of an unfinished run.")
    logging_dir: str | None = _old("Where TensorBoard's files go.")
    adafactor: bool = _old("optim adafactor", default=False)
    include_inputs_for_metrics: bool = _old("include_for_metrics inputs", default=False)
    group_by_length: bool = _old(default=False)
    save_safetensors: bool = _old(default=True)
    include_tokens_per_second: bool = _old(default=False)
    use_legacy_prediction_loop: bool = _old(default=False)
    tpu_metrics_debug: bool = _old(default=False)
    tpu_num_cores: int | None = _old()
    past_index: int | None = _old()
    jit_mode_eval: bool = _old(default=False)
    use_ipex: bool = _old(default=False)
    use_mps_device: bool = _old(default=False)
    fp16_opt_level: str | None = _old()
    fp16_backend: str | None = _old()
    half_precision_backend: str | None = _old()
    torchdynamo: str | None = _old()
    ray_scope: str | None = _old()
    mp_parameters: str | None = _old()
    fsdp_min_num_params: int | None = _old()
    fsdp_transformer_layer_cls_to_wrap: str | None = _old()

    def __post_init__(self) -> None:
        self._take_old_names()
        kept = {name: getattr(self, name) for name in _KEPT_FROM_TRANSFORMERS}
        self.__dict__.update(_KEPT_FROM_TRANSFORMERS, distributed_state=None)
        super().__post_init__()
        self.__dict__.update(kept)
        if "RANK" in os.environ:  # scripts for transformers 4 let `is_main_process(args.local_rank)` write
            self.local_rank = int(os.environ.get("LOCAL_RANK", "-1"))

    def _take_old_names(self) -> None:
        for old, new in _RENAMED.items():
            if not (value := getattr(self, old)):
                continue
            if getattr(self, new) not in (value, getattr(transformers.TrainingArguments, new)):
                if old == "warmup_ratio":  # as in version 4, the steps win
                    continue
                raise UsageError(f"{old} and {new} are the same argument, and disagree. Keep one.")
            if old == "warmup_ratio" and value >= 1:
                raise UsageError(
                    f"warmup_ratio should be below 1, not {value}. For steps, give warmup_steps."
                )
            setattr(self, new, value)
        if self.adafactor:
            self.optim = "adafactor"
        included: list[str] = vars(self)["include_for_metrics"]
        if self.include_inputs_for_metrics and "inputs" not in included:
            self.include_for_metrics = [*included, "inputs"]
        if self.logging_dir:
            os.environ["TENSORBOARD_LOGGING_DIR"] = os.fspath(self.logging_dir)

    @property
    def device(self) -> torch.device:
        return Placement.of(self).device

    @property
    def n_gpu(self) -> int:
        """The devices that this process trains on, by itself or through its workers."""
        placement = Placement.of(self)
        return placement.workers or int(placement.device.type == "cuda")

    @property
    def world_size(self) -> int:
        return Placement.of(self).world_size

    @property
    def process_index(self) -> int:
        return Placement.of(self).rank

    @property
    def local_process_index(self) -> int:
        return Placement.of(self).local_rank

    @property
    def parallel_mode(self) -> ParallelMode:
        is_shared = self.world_size > 1 or self.n_gpu > 1
        return ParallelMode.DISTRIBUTED if is_shared else ParallelMode.NOT_PARALLEL

    @contextlib.contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """Have the other ranks wait until the first of their node, or of the job, has done the work."""
        if self.world_size == 1:
            yield
            return
        is_first = (self.local_process_index if local else self.process_index) == 0
        if not is_first:
            join_ranks().barrier()
        yield
        if is_first:
            join_ranks().barrier()


@dataclass
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):
    """Adds `predict_with_generate` and the settings of generation."""
