"""Tells a request to `train` from one that, as with the Trainer's scripts, only evaluates or predicts."""

from collections.abc import Mapping, Sequence
from typing import Any

from abreast.options import resolve_quietly
from abreast.options.parsing import plain, read_boolean
from abreast.options.resolution import option_name


def without_training(layers: Sequence[Any]) -> list[Any] | None:
    """Return the layers of options without `do_train` if they ask for no training, and otherwise None."""
    trains, remaining = None, []
    for layer in layers:
        if isinstance(layer, Mapping):
            spellings = [spelled for spelled in layer if option_name(str(spelled)) == "do_train"]
            for spelled in spellings:
                value = plain(layer[spelled])
                trains = None if value is None else read_boolean(spelled, value)
            remaining.append({spelled: value for spelled, value in layer.items() if spelled not in spellings})
        else:  # an arguments object, whose default of False says nothing
            trains = getattr(layer, "do_train", None) or trains
            remaining.append(layer)
    if trains is None:
        settings = resolve_quietly(*remaining)
        asked = [name for name in ("do_eval", "do_predict") if name in settings.model_fields_set]
        has_data = settings.train_file is not None or settings.dataset_name is not None
        trains = has_data or not any(getattr(settings, name) for name in asked)
    return None if trains else remaining
