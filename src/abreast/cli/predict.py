"""`abreast predict`"""

from typing import Any

import click

from abreast.cli.flags import SettingsCommand
from abreast.errors import UsageError
from abreast.importing import lasting_objects
from abreast.options import resolve_quietly


@click.command(cls=SettingsCommand)
def predict(layers: list[dict[str, Any]]) -> None:
    """Write a trained model's predictions for --test_file to --output_dir, on every device.

    --model is a run's folder, an adapter, a checkpoint, a model's folder or a hub name. The run's own
    settings for the data are used, unless the options of train override them.
    """
    if "output_dir" not in resolve_quietly(*layers).model_fields_set:
        raise UsageError("No output_dir: give the folder to write predictions.jsonl to.")

    with lasting_objects():
        from abreast.run.inference import run_inference  # Loads torch, which refusals need not wait for.

    run_inference(layers, "test")
