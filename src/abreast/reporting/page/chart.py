"""Lays out the report's line charts, and formats its numbers.

Positions are percentages of the plot, so that it fills any width.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

Point = tuple[float, float]
"""A step and its value."""

_MOST_SLICES = 300
_MOST_DOTS = 40
_TOOLTIPS = 60
NOT_KNOWN = "\N{EN DASH}"


@dataclass(frozen=True)
class Curve:
    name: str
    points: Sequence[Point]
    style: Literal["raw", "training", "evaluation"] = "training"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    spacing: float

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        if high - low <= max(abs(high) * 1e-5, 1e-30):
            margin = max(abs(high) / 10, 1e-30) if high else 1
            low, high = low - margin if low else low, high + margin
        spacing = _round_spacing((high - low) / 5)
        return cls(math.floor(low / spacing) * spacing, math.ceil(high / spacing - 1e-9) * spacing, spacing)

    def share(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        first, last = round(self.low / self.spacing), math.floor(self.high / self.spacing + 1e-6)
        values = (place * self.spacing for place in range(first, last + 1))
        return [(self.share(value), short(value, self.spacing)) for value in values]


class Chart:
    def __init__(
        self, title: str, curves: Sequence[Curve], last_step: int, *, from_zero: bool = False
    ) -> None:
        self.title = title
        self.curves = [curve for curve in curves if curve.points]
        values = [value for curve in self.curves for _, value in curve.points] or [0]
        self.x = Axis(0, max(last_step, 1), max(_round_spacing(max(last_step, 1) / 6), 1))
        self.y = Axis.around(min([*values, 0] if from_zero else values), max(values))

    def line(self, curve: Curve) -> list[Point]:
        """Return the points to draw: the highest and lowest of each slice, so that no spike is lost."""
        points = curve.points
        kept = {points[0], points[-1]}
        for _, part in self._slices(points, _MOST_SLICES):
            kept |= {min(part, key=_value), max(part, key=_value)}
        return [(self.x.share(step), round(100 - self.y.share(value), 2)) for step, value in sorted(kept)]

    def dots(self, curve: Curve) -> list[Point]:
        is_sparse = len(curve.points) <= (_MOST_DOTS if curve.style == "evaluation" else 1)
        return self.line(curve) if is_sparse else []

    def tooltips(self) -> Iterator[tuple[float, float, float, str]]:
        """Strips that show values under the pointer: left edge, width, place of the step, and the text."""
        curves = [curve for curve in self.curves if curve.style != "raw"]
        values = [dict(curve.points) for curve in curves]
        chosen: dict[int, float] = {}
        for curve in curves:  # the last one is the sparsest, and its steps win
            chosen |= {place: part[-1][0] for place, part in self._slices(curve.points, _TOOLTIPS)}
        steps = sorted(chosen.values())
        edges = [0, *(self.x.share((one + other) / 2) for one, other in itertools.pairwise(steps)), 100]
        for step, left, right in zip(steps, edges, edges[1:], strict=False):
            readings = [
                (f"{curve.name} " if len(curves) > 1 else "") + number(by_step[step])
                for curve, by_step in zip(curves, values, strict=True)
                if step in by_step
            ]
            yield left, round(right - left, 2), self.x.share(step), f"step {step:,}: {', '.join(readings)}"

    def _slices(self, points: Sequence[Point], count: int) -> Iterator[tuple[int, list[Point]]]:
        slices = itertools.groupby(points, lambda point: math.ceil(count * point[0] / self.x.high))
        return ((place, list(part)) for place, part in slices)


def smoothed(points: Sequence[Point]) -> list[Point]:
    """A centred moving mean, whose window narrows at the start, where the curve is steep."""
    reach, values = len(points) // 40, [value for _, value in points]
    stride = max(1, len(points) // _MOST_SLICES)
    places = sorted({*range(0, len(points), stride), len(points) - 1}) if points else []
    return [(points[at][0], fmean(values[at - min(at, reach) : at + min(at, reach) + 1])) for at in places]


def _value(point: Point) -> float:
    return point[1]


def _round_spacing(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def is_number(value: Any) -> bool:
    """Whether the value is a finite number, small enough that differences do not overflow."""
    return isinstance(value, int | float) and abs(value) < 1e300


def number(value: Any) -> str:
    if not is_number(value):
        return NOT_KNOWN
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    mantissa, _, exponent = (f"{value:.3e}" if 0 < abs(value) < 1e-3 else f"{value:.4g}").partition("e")
    return f"{float(mantissa):g}e{int(exponent)}" if exponent else mantissa


def short(value: float, spacing: float) -> str:
    """A tick of an axis, with the digits that tell it from the next."""
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size / 2 <= spacing < size * 500 and abs(value) >= size:
            return f"{value / size:,g}{unit}"
    if value == 0 or 1e-3 <= spacing < 1e9:
        return f"{value:,.{max(0, -math.floor(math.log10(spacing))) if value else 0}f}"
    mantissa, _, exponent = f"{value:.6e}".partition("e")
    return f"{value:.7g}" if 1e-2 <= abs(value) < 1e6 else f"{float(mantissa):.7g}e{int(exponent)}"


def size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1000:.0f} ms"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
