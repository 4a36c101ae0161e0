"""Reads what a run left, and writes the page."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from abreast.options import Settings, schema
from abreast.ownership.ledger import Ledger
from abreast.ownership.unrecorded import read_object
from abreast.reporting.history import Figures, read_history
from abreast.reporting.page.formatting import duration, number, size
from abreast.reporting.page.view import RunView, latest_per_step, metric_label
from abreast.reporting.preview_text import shortened
from abreast.reporting.sanitize import public_text
from abreast.version import VERSION


def write_report(
    output_dir: Path,
    plan: Mapping[str, Any],
    outcome: str,
    error: str | None,
    steps: Sequence[Figures] = (),
    ranks: Sequence[Figures] = (),
) -> Path:
    """`outcome` is finished, stopped or failed. `steps` are those of this attempt, in the order taken."""
    settings = read_object(output_dir / "run.json").get("settings", {})
    summary = read_object(output_dir / "summary.json")
    run = RunView(plan, summary, read_history(output_dir), latest_per_step(steps), ranks)
    page = _template().render(
        name=settings.get("run_name") or output_dir.resolve().name,
        outcome=outcome,
        error=error,
        failure=read_object(output_dir / "failure.json") if outcome == "failed" else {},
        settings=settings,
        groups=_grouped(settings),
        run=run,
        plan=plan,
        shortened=shortened,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        version=VERSION,
    )
    Ledger(output_dir).write("report.html", page)
    return output_dir / "report.html"


def _grouped(settings: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """The settings that differ from their defaults, as one would type them."""
    defaults = Settings.model_validate({}).model_dump(mode="json")
    changed = {name: value for name, value in settings.items() if value != defaults.get(name)}
    groups = {
        heading: {name: _typed(changed[name]) for name in names if name in changed}
        for heading, names in schema.groups().items()
    }
    return {heading: values for heading, values in groups.items() if values}


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: (
            public_text(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {each.__name__: each for each in (number, size, duration, metric_label)}
    return environment.get_template("report.html")
