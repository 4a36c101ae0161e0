"""`abreast train`"""

from contextlib import ExitStack
from typing import Any

import click

from abreast.cli.flags import SettingsCommand
from abreast.importing import lasting_objects
from abreast.options import require_training_inputs, resolve_quietly
from abreast.stages import without_training


@click.command(cls=SettingsCommand)
def train(layers: list[dict[str, Any]]) -> None:
    """Train a model on every device.

    CONFIG is a YAML or JSON file with options as keys; flags override it. A flag takes _ or -, and a
    boolean works bare or with a value. The Trainer's names for these options work too. With
    --do_eval or --do_predict and no training data, it only evaluates or predicts.
    """
    if remaining := without_training(layers):
        with lasting_objects():
            from abreast.run.inference import run_inference

        run_inference(remaining, None)
        return
    settings = resolve_quietly(*layers)
    require_training_inputs(settings)

    with ExitStack() as stack:
        with lasting_objects():  # These load torch, which help and refusals need not wait for.
            from abreast.launcher.workers.standby import standing_by

            adapters = ["peft", "bitsandbytes"] if settings.lora_r else []  # peft imports the other later
            stack.enter_context(standing_by(settings, ["abreast.training.worker", *adapters]))
            from abreast.run import run_training

        run_training(layers)
