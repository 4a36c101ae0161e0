"""The `abreast` command: it loads a subcommand's file, and turns errors into exit statuses."""

import importlib
import signal
import sys
from collections.abc import Sequence

import click

from abreast.closed_output import discard_closed_output
from abreast.errors import AbreastError, did_you_mean, printable
from abreast.notices import logger
from abreast.redaction import redact
from abreast.version import VERSION

_RUNS = ("train", "evaluate", "predict", "plan", "preview")
_COMMANDS = [
    "train",
    "evaluate",
    "predict",
    "export",
    "plan",
    "preview",
    "run",
    "explain",
    "doctor",
    "sagemaker",
]


class _Commands(click.Group):
    """Imports only the command that is called, so that none waits for the others' libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in _COMMANDS:
            return getattr(importlib.import_module(f"abreast.cli.{'runs' if name in _RUNS else name}"), name)
        if ctx.resilient_parsing or name.startswith("-"):
            return None
        nearest = did_you_mean(name, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
        raise click.UsageError(f"No such command {name!r}.{nearest}")


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(VERSION, message="abreast %(version)s")
def abreast() -> None:
    """Train Hugging Face models on every device you have, with the result you would get on one."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    # A library may give the root logger a handler, which must not take over the command's output.
    propagates, logger.propagate = logger.propagate, False
    try:
        with discard_closed_output():
            return _run(arguments)
    finally:
        logger.propagate = propagates


def _run(arguments: Sequence[str] | None) -> int:
    try:
        return abreast.main(arguments, prog_name="abreast", standalone_mode=False) or 0
    except AbreastError as error:
        _print_error(str(error))
        return error.exit_status
    except click.ClickException as error:
        _print_error(error.format_message())
        return error.exit_code
    except (KeyboardInterrupt, click.Abort) as stop:
        if isinstance(stop.__cause__, EOFError):  # click takes any EOFError for a closed prompt.
            raise stop.__cause__ from None
        return 128 + signal.SIGINT


def _print_error(message: str) -> None:
    print(printable(redact(message)), file=sys.stderr)
