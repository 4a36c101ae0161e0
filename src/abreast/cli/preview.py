"""`abreast preview`"""

import json
from typing import Any

import click

from abreast.cli.flags import SettingsCommand
from abreast.importing import lasting_objects
from abreast.options import require_training_inputs, resolve_quietly


@click.command(cls=SettingsCommand)
@click.option(
    "--examples", type=click.IntRange(1), default=3, help="How many examples to show. By default, 3."
)
@click.option("--json", "as_json", is_flag=True, help="Print the preview as one JSON object.")
def preview(layers: list[Any], examples: int, as_json: bool) -> int:
    """Show what a run would train: the task, the columns, and examples with their targets marked.

    Takes the options of train, but needs no weights. The tokens are cached for the run.
    """
    require_training_inputs(resolve_quietly(*layers))

    with lasting_objects():
        from abreast.run import preview_run  # Loads torch, which help and refusals need not wait for.

    result = preview_run(layers, examples, show=not as_json)
    if as_json:
        click.echo(json.dumps(result, indent=2))
    return 0
