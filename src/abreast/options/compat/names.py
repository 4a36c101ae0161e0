"""What the parts of the table share: other spellings of values, and one rule for several names."""

from typing import Any

from abreast.options.compat.rules import NotHonoured, Rule, Sets


def each(kind: type[NotHonoured], reason: str, /, **harmless: Any) -> dict[str, Rule]:
    """Return a rule for each option in `harmless`, which gives the value that draws no message."""
    return {name: kind(reason, value) for name, value in harmless.items()}


def names_for(setting: str, *names: str) -> dict[str, Rule]:
    return dict.fromkeys(names, Sets(setting, VALUE_SPELLINGS.get(setting)))


# Other spellings of values, in lower case. None means "not set".
VALUE_SPELLINGS: dict[str, dict[str, Any]] = {
    # The hub client uses the saved login whenever no token is given.
    "token": dict.fromkeys(["true", "false", "1", "0", "<hub_token>"]),
    "max_steps": {"-1": None, "-1.0": None},
    # Paging moves the state between memories, and leaves the update as it is.
    "optim": {
        **dict.fromkeys(
            ["adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit"], "adamw"
        ),
        **dict.fromkeys(["adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"], "adamw_8bit"),
    },
    "tf32": {"auto": None},
    "precision": {"no": "fp32", "false": "fp32", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"},
    "task": {
        **dict.fromkeys(["summarization", "translation", "seq_2_seq_lm"], "seq2seq"),
        **dict.fromkeys(["causal_lm", "clm", "text-generation"], "causal-lm"),
        **dict.fromkeys(["masked_lm", "mlm", "fill-mask"], "masked-lm"),
        **dict.fromkeys(["permutation_lm", "plm"], "permutation-lm"),
        **dict.fromkeys(["seq_cls", "text-classification"], "classification"),
    },
    # These two are TRL's names for the plain cross-entropy.
    "loss_type": dict.fromkeys(["nll", "chunked_nll"]),
    # A YAML 1.1 parser reads a bare `no` as false.
    "eval_strategy": {"false": "no"},
    "logging_strategy": {"false": "no"},
    "save_strategy": {"false": "no"},
    "save_total_limit": {"0": None, "-1": None},
    # A run resumes by itself.
    "resume_from_checkpoint": dict.fromkeys(["true", "false"]),
}

BATCH_FACTORS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
