"""`abreast evaluate`"""

import json
import math
from typing import Any

import click

from abreast.cli.flags import SettingsCommand
from abreast.importing import lasting_objects
from abreast.notices import shown_by
from abreast.options import resolve_quietly


@click.command(cls=SettingsCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
def evaluate(layers: list[dict[str, Any]], as_json: bool) -> None:
    """Measure a trained model on --validation_file, on every device.

    --model is a run's folder, an adapter, a checkpoint, a model's folder or a hub name. The run's own
    settings for the data are used, unless the options of train override them.
    """
    resolve_quietly(*layers)

    with lasting_objects():
        from abreast.run.inference import run_inference  # Loads torch, which refusals need not wait for.

    with shown_by(lambda line: click.echo(line, err=True)):  # with --json, where the terminal does not
        result = run_inference(layers, "validation", show=not as_json)
    if as_json:
        figures = {name: value if math.isfinite(value) else None for name, value in result.figures.items()}
        click.echo(json.dumps(figures, indent=2))
