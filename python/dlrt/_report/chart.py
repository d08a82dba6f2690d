"""Curves over the steps, as SVG."""

import json
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from dlrt._report.axes import Axis, LogAxis
from dlrt._report.formats import number

_WIDTH, _HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 462, 14, 204


class Curve(NamedTuple):
    points: Sequence[tuple[int, float | None]]
    """None stands for NaN or infinity."""
    marks: Sequence[tuple[int, str]]
    """Each interruption's step, and what to say of it."""


def chart(title: str, curves: Sequence[Curve], last_step: int, floor: Sequence[float] = ()) -> str:
    """One curve for each run. The linear axis also spans the values of `floor`.

    The figure holds a drawing for each scale, of which its checkbox shows one, and the values that
    hover.js shows under the pointer.
    """
    values = [value for curve in curves for _, value in curve.points if value is not None]
    x = Axis([0, last_step], _LEFT, _RIGHT, least=1)
    drawings = _drawing(title, "linear", curves, x, Axis([*values, *floor] or [0], _BOTTOM, _TOP))
    switch = ""
    if positive := [value for value in values if value > 0]:
        drawings += _drawing(title, "log", curves, x, LogAxis(positive, _BOTTOM, _TOP))
        switch = '<label><input type="checkbox"> log scale</label>'
    hover = {
        "axis": [_LEFT, _RIGHT, x.ticks[-1]],
        "curves": [
            [(step, y if y is None else float(f"{y:.6g}")) for step, y in curve.points]
            for curve in curves
        ],
    }
    data = escape(json.dumps(hover, separators=(",", ":")))
    return (
        f'<figure data-hover="{data}"><figcaption><b>{escape(title)}</b>{switch}</figcaption>'
        f"{drawings}</figure>"
    )


def _drawing(title: str, scale: str, curves: Sequence[Curve], x: Axis, y: Axis) -> str:
    parts = []
    for tick in y.ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y.at(tick)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y.at(tick) + 4}" class="y">{number(tick)}</text>')
    parts += [f'<text x="{x.at(tick)}" y="{_BOTTOM + 18}">{tick:,.0f}</text>' for tick in x.ticks]
    for run, curve in enumerate(curves):
        parts += [f'<g class="run{run}">', *_drawn(curve, x, y), "</g>"]
    return (
        f'<svg class="{scale}" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)}, by step, on a {scale} scale">{"".join(parts)}'
        f'<path class="cursor" d="M0 {_TOP}V{_BOTTOM}"/></svg>'
    )


def _drawn(curve: Curve, x: Axis, y: Axis) -> list[str]:
    parts = [
        f'<path class="mark" d="M{x.at(step)} {_TOP}V{_BOTTOM}">'
        f"<title>{escape(text)}</title></path>"
        for step, text in (curve.marks if curve.points else ())
    ]
    path, pen = "", "M"
    for step, value in curve.points:
        if value is None:
            parts.append(f'<text class="bad" x="{x.at(step)}" y="{_TOP}">&times;</text>')
        if value is None or not y.shows(value):
            pen = "M"
            continue
        path, pen = f"{path}{pen}{x.at(step)} {y.at(value)}h0", "L"
        if len(curve.points) <= 30:
            parts.append(f'<circle cx="{x.at(step)}" cy="{y.at(value)}" r="3"/>')
    return [*parts, f'<path class="curve" d="{path}"/>']
