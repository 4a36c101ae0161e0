"""What a run hands to `abreast.reporting`, made up without training."""

from abreast.options import resolve_quietly

GIB = 2**30
PLAN = {
    "fits": True,
    "hardware": "2 x T4, 15.0 GiB each (2xT4)",
    "devices": 2,
    "precision": "fp16",
    "strategy": "zero1",
    "micro_batch_tokens": 4096,
    "activation_checkpointing": False,
    "capacity_bytes": 15 * GIB,
    "memory_bytes": {
        "weights": 2 * GIB,
        "gradients": 2 * GIB,
        "optimizer": 2 * GIB,
        "activations": 4 * GIB,
        "overhead": 2 * GIB,
        "total": 12 * GIB,
    },
    "reasons": {
        "precision": "as given",
        "strategy": "ddp would need 16.2 GiB or more",
        "micro_batch_tokens": "more would be no faster",
        "activation_checkpointing": "not needed",
    },
    "warnings": ["T5 overflows in fp16."],
    "batch_size": 16,
    "steps": 4,
    "epochs": 2.0,
}
SUMMARY = {
    "steps": 4,
    "epochs": 2.0,
    "batch_size": 16,
    "devices": 2,
    "precision": "fp16",
    "train_tokens": 8000,
    "train_seconds": 2.0,
    "peak_memory_bytes": 9 * GIB,
    "resumed_from_step": None,
    "eval_loss": 0.5,
    "test_loss": 0.75,
}


def settings(**options):
    return resolve_quietly(options)


def training(step):
    return {
        "step": step,
        "epoch": step / 2,
        "loss": 8.0 - step,
        "grad_norm": 1.0,
        "learning_rate": 0.25,
        "tokens_per_second": 4000.0,
    }


def evaluation(step):
    return {"step": step, "epoch": step / 2, "eval_loss": 2 / step}
