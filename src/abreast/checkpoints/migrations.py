"""Upgrades what earlier releases stored as it is read, so that other code knows only today's layout."""

import json
from typing import Any

State = dict[str, Any]


def upgrade_state(state: State) -> State:
    """Return the state in a checkpoint's manifest in today's layout."""
    if "place" in state.get("loop", ()):
        state = state | {"engine": _engine_section_of_first_release(state["engine"], state["loop"])}
    if "trainer" in state:
        unknown_run = {"id": None, "attempt": 0, "fingerprint": None}
        state = state | {"trainer": {"run": unknown_run, "is_last": False} | state["trainer"]}
    return state


def inline_history(state: State) -> list[dict[str, Any]]:
    """Return the lines of `metrics.jsonl` that format 1 kept in the manifest, having no history files."""
    return [json.loads(line) for line in state.get("metrics", ())]


def _engine_section_of_first_release(engine: State, loop: State) -> State:
    """Move into the section `engine` what a user's loop once kept under `loop`."""
    place = {"epoch_size": loop["place"]["examples"], "finished_epochs": loop["place"]["epoch"]}
    moved = {"mathematics": loop["run"], "learning_rates": loop["learning_rates"]}
    return engine | moved | {"progress": engine["progress"] | place}
