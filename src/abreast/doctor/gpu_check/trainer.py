"""Gives `Trainer` the 16-bit weights that users' scripts load."""

from typing import Any

import torch
import transformers
from torch.nn.utils import get_total_norm

from abreast.doctor.gpu_check import reference
from abreast.doctor.gpu_check.cases import Case, Result, judge
from abreast.doctor.gpu_check.gradients import load_model, saved_model
from abreast.doctor.gpu_check.rank import Rank, summary_of
from abreast.doctor.gpu_check.workloads import uneven_rows
from abreast.errors import UsageError
from abreast.frontends.arguments import TrainingArguments
from abreast.frontends.trainer import Trainer

LIMIT = 2 * torch.finfo(torch.bfloat16).eps
_EXAMPLES = 8
"""No more than one default batch, so that the first step has them all in any order."""


def check_fp16_weights(case: Case, rank: Rank) -> Result:
    """Adam's state would be kept in fp16, where it underflows, so the run must be refused."""
    try:
        _train(case, rank, torch.float16, fp16=True)
    except UsageError as error:
        if "float16" not in str(error):
            raise
        return Result("pass", note="refused, as by transformers")
    return Result("fail", note="float16 weights were trained with fp16=True, which wrecks them.")


def check_bf16_weights(case: Case, rank: Rank) -> Result:
    """Under the default arguments they train in bf16, even on a card that only emulates it."""
    trainer = _train(case, rank, torch.bfloat16)
    plain = load_model(case.model, saved_model(case.model, rank)).bfloat16().float()
    loss = plain(**_batch()).loss
    norm = get_total_norm(torch.autograd.grad(loss, list(plain.parameters())))
    first = trainer.state.log_history[0]
    error = torch.stack([first["loss"] / loss, first["grad_norm"] / norm]).sub(1).abs().max().item()
    assert trainer.engine is not None
    return judge(case, error, LIMIT, summary_of(trainer.engine))


def _batch() -> reference.Tensors:
    return reference.padded(uneven_rows("causal-lm", _EXAMPLES))


def _train(case: Case, rank: Rank, dtype: torch.dtype, **arguments: Any) -> Trainer:
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(case.model, rank), dtype=dtype)
    quiet: dict[str, Any] = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments |= quiet | {"output_dir": str(rank.output_dir(case)), "logging_steps": 1}
    batch = _batch()
    rows = [{name: column[row] for name, column in batch.items()} for row in range(_EXAMPLES)]
    trainer = Trainer(model, TrainingArguments(**arguments), train_dataset=rows)
    trainer.train()
    return trainer
