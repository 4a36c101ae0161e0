"""`abreast run`"""

from collections import deque
from typing import Any

import click

from abreast.cli.flags import setting_flag
from abreast.errors import UsageError, did_you_mean
from abreast.notices import logger
from abreast.options.resolution import option_name
from abreast.options.settings import LaunchOptions
from abreast.scripts.worker import UserScript

_TORCHRUN_NAMES = {"nproc_per_node": "devices", "nnodes": "nodes"}
_NEEDLESS = ("rdzv_backend", "rdzv_id")
_BOOLEANS = ("true", "false", "1", "0")


class _RunCommand(click.Command):
    """Reads flags up to the script's name, in any spelling, and leaves the rest as it is."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words, ours = deque(args), []
        while words and words[0].startswith("-") and not ctx.resilient_parsing:
            if (word := words.popleft()) == "--":
                break
            if word in (*ctx.help_option_names, "-m", "--module"):
                ours.append(word)
            else:
                ours += [f"--{name}={value}" for name, value in self._read_flag(word, words).items()]
        return super().parse_args(ctx, [*ours, "--", *words])

    def _read_flag(self, word: str, words: deque[str]) -> dict[str, str]:
        spelled, equals, value = word.partition("=")
        name = option_name(spelled)
        known = [*LaunchOptions.model_fields, "config_file", "output_dir", *_TORCHRUN_NAMES]
        if name == "standalone":
            return {}
        if name not in (*known, "rdzv_endpoint", *_NEEDLESS):
            nearest = " Did you mean 'devices'?" if name in ("num_processes", "num_gpus") else ""
            raise UsageError(
                f"abreast run has no option {spelled}.{nearest or did_you_mean(name, known)} "
                "The script's own options go after its name."
            )
        if name == "use_cpu" and not equals:
            value = words.popleft() if words and words[0].lower() in _BOOLEANS else "true"
        elif not equals:
            if not words or words[0].startswith("--"):
                raise UsageError(f"{spelled} needs a value.")
            value = words.popleft()
        return _translated(name, value)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "SCRIPT | -m MODULE", "[ARGS ...]"]


def _translated(name: str, value: str) -> dict[str, str]:
    if name in _NEEDLESS:
        logger.warning(f"{name} is not needed: the nodes meet at master_addr.")
        return {}
    if name == "rdzv_endpoint":
        host, colon, port = value.rpartition(":")
        if not (colon and port.isdigit()):
            return {"master_addr": value.strip("[]")}
        return {"master_addr": host.strip("[]")} | ({"master_port": port} if int(port) else {})
    if name == "nproc_per_node" and value in ("auto", "gpu"):
        return {}
    return {_TORCHRUN_NAMES.get(name, name): value}


@click.command(cls=_RunCommand, params=[setting_flag(name) for name in LaunchOptions.model_fields])
@click.option(
    "--config_file", metavar="PATH", help="A file written by `accelerate config`. Flags override it."
)
@click.option(
    "--output_dir",
    metavar="PATH",
    help="Where logs/ and failure.json go. By default a new folder in abreast-runs/.",
)
@click.option("-m", "--module", "is_module", is_flag=True, help="Run a module, as `python -m` does.")
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def run(
    config_file: str | None, output_dir: str | None, is_module: bool, words: tuple[str, ...], **flags: Any
) -> None:
    """Run your own script on every device, and watch it.

    The script gets torchrun's environment, and everything that follows its name. Rank 0 is shown on the
    terminal. You are told if the ranks never join a group, drift apart or hang, and which one failed.
    """
    if not words:
        raise UsageError("Nothing to run. Name a script, as in: abreast run --devices 2 train.py --epochs 3")
    given = {name: values[-1] for name, values in flags.items() if values}

    from abreast.scripts.command import run_script  # Needs Linux, which the help does not.

    run_script(UserScript(words[0], is_module, words[1:]), given, config_file, output_dir)
