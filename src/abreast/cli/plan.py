"""`abreast plan`"""

import json
from typing import Any

import click

from abreast.cli.flags import SettingsCommand
from abreast.importing import lasting_objects
from abreast.options import require_model, resolve_quietly


@click.command(cls=SettingsCommand)
@click.option(
    "--hardware", metavar="NAME", help="An instance type, or cards such as 2xT4. By default, this machine."
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as one JSON object.")
def plan(layers: list[Any], hardware: str | None, as_json: bool) -> int:
    """Say whether a run fits, and how it would be laid out.

    Takes the options of train, but needs no GPU, weights or data. Exits 1 if the run does not fit.
    """
    require_model(resolve_quietly(*layers))

    with lasting_objects():
        from abreast.run import plan_run  # Loads torch, which help and refusals need not wait for.

    result = plan_run(layers, hardware, show=not as_json)
    if as_json:
        click.echo(json.dumps(result, indent=2))
    return 0 if result["fits"] else 1
