"""The loss of a saved model on rows that it has not seen, by transformers' own code, whoever trained it."""

from pathlib import Path

import torch
import transformers
from peer_inputs import CAUSAL_TASKS, IGNORED, encode, load_model, tokenizer_of
from workloads import Workload

_ENOUGH_TOKENS = 1000


@torch.no_grad()
def final_loss(workload: Workload, folder: Path, rows: list[dict]) -> float:
    """Reads only the first rows, since it is there to show that every contender trained alike."""
    transformers.logging.disable_progress_bar()
    model = load_model(workload, torch.float32, folder).eval()
    examples, collator = encode(workload, rows, tokenizer_of(workload), model)
    torch.manual_seed(0)  # for masked-lm's masks
    total = count = tokens = 0
    for example in examples:
        batch = collator([example])
        labels = batch["labels"][:, 1:] if workload.task in CAUSAL_TASKS else batch["labels"]
        if targets := int((labels != IGNORED).sum()):
            total, count = total + model(**batch).loss.item() * targets, count + targets
            tokens += len(example["input_ids"])
        if tokens >= _ENOUGH_TOKENS:
            break
    return total / count
