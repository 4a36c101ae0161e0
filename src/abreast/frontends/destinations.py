"""Locks a Trainer's output folder and its store of checkpoints while it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from abreast.checkpoints import open_store
from abreast.checkpoints.locks import held_by_each_node, locked_folder
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.ranks import join_ranks
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.ownership.ledger import Ledger
from abreast.ownership.names import ADAPTER_CONFIG, TOKENIZER_FILES, WEIGHTS
from abreast.training.run_folder import RunFolder


@contextmanager
def locked_on_every_node(args: Any, settings: Settings, owner: str) -> Iterator[CheckpointStore]:
    """Every rank calls this, and gets the store. The locks belong to the `owner` that rank 0 gives."""
    ranks, folder = join_ranks(), RunFolder(Path(args.output_dir))
    store = open_store(settings.checkpoint_uri, folder.checkpoints, ranks.all_gather_object(owner)[0])
    with held_by_each_node(ranks, _locked(folder, store)):
        yield store


def checkpoints_in_the_way(folder: Path, model: Any, tokenizer: Any) -> dict[int, Path]:
    """Return, by step, a file in `checkpoint-N` that is not abreast's, and that a save would replace."""
    saved = [*WEIGHTS, "trainer_state.json", *(() if tokenizer is None else TOKENIZER_FILES)]
    if hasattr(model, "peft_config"):
        saved.append(ADAPTER_CONFIG)
    elif hasattr(model, "save_pretrained"):
        saved += ["config.json", "generation_config.json"]
    found: dict[int, Path] = {}
    for place in folder.glob("checkpoint-*"):
        if (step := place.name.removeprefix("checkpoint-")).isdecimal():
            ledger = Ledger(place)
            found |= {int(step): place / name for name in ledger.present(saved) if not ledger.owns(name)}
    return found


@contextmanager
def _locked(folder: RunFolder, store: CheckpointStore) -> Iterator[None]:
    with locked_folder(folder.path, store.owner), store.locked():
        if folder.record.name in Ledger(folder.path).names():
            raise UsageError(f"{folder.path} holds a run of `abreast train`. Choose another output_dir.")
        yield
