"""`trainer_peer.py` with Unsloth's models and its changes to the trainers. It runs in Unsloth's Python."""

import unsloth  # isort: skip  # it changes transformers and TRL, and so must come before them

import torch
import trainer_peer
from workloads import Workload

_ALL_LINEAR = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def load_model(workload: Workload, dtype: torch.dtype, **options):
    if not workload.lora_r:  # with several ranks it would otherwise train the weights in bf16
        options |= {"full_finetuning": True, "float32_mixed_precision": True}
    model, _ = unsloth.FastLanguageModel.from_pretrained(
        workload.source(),
        workload.max_length,
        dtype,
        load_in_4bit=False,
        use_gradient_checkpointing=False,
        **options,
    )
    if not workload.lora_r:
        return model
    return unsloth.FastLanguageModel.get_peft_model(
        model, workload.lora_r, _ALL_LINEAR, lora_alpha=8, use_gradient_checkpointing=False
    )


if __name__ == "__main__":
    trainer_peer.main(load_model)
