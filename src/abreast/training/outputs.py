"""Writes a run's trained model and its predictions."""

import itertools
import json
from pathlib import Path
from typing import Any

from abreast.data.table import places_of
from abreast.engine.engine import Engine
from abreast.models.saving import names_to_save, save_model
from abreast.ownership.ledger import Ledger
from abreast.ownership.model_folder import model_of_run
from abreast.ownership.unrecorded import Writer
from abreast.parallel.update import diverged
from abreast.tasks.base import Evaluation
from abreast.tasks.examples import Examples
from abreast.training.job import Job


def write_model(engine: Engine, model: Any, job: Job, folder: Path) -> None:
    """Have rank 0 write a `from_pretrained` folder. Every rank calls this."""
    weights = engine.state.gather_weights(names_to_save(model, job.model_spec))
    if engine.rank == 0:
        trained = [weights[name] for name, weight in model.named_parameters() if weight.requires_grad]
        if not all(bound.isfinite() for weight in trained for bound in weight.aminmax()):
            raise diverged("model", engine.state.progress.steps, job.plan.precision)
        del trained
        with model_of_run(folder) as stage:
            tokenizer = job.task.vocabulary.optional_tokenizer
            save_model(model, weights, job.model_spec, tokenizer, stage)
            for name, text in job.task.files_to_save().items():
                for place in [stage, stage / "merged"] if job.settings.merge_lora else [stage]:
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    (place / name).write_text(text, encoding="utf-8")
    engine.runner.ranks.barrier()


def prediction_rows(evaluation: Evaluation, examples: Examples) -> list[dict[str, Any]]:
    predictions = evaluation.predictions or []
    places = places_of(len(predictions), examples.store.metadata.get("places"))
    rows = zip(places, predictions, evaluation.details or [{}] * len(predictions), strict=True)
    return [{"index": index, "prediction": each, **details} for index, each, details in rows]


def write_predictions(file: Path, rows: list[dict[str, Any]], writer: Writer = "run") -> Path:
    """Return where they are: beside `file`, if somebody else has written that in the meantime."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    ledger = Ledger(file.parent, writer)
    others = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(1))
    place = next(each for each in itertools.chain([file], others) if not ledger.obstacle(each.name))
    ledger.write(place.name, text)
    return place
