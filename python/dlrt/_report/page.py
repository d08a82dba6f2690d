"""A summary from C++, as HTML that needs no other file and no script."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib import resources
from typing import Any

from dlrt._report.chart import Curve, chart

SIGNATURE = '<meta name="generator" content="dlrt report">'

Summary = dict[str, Any]
Runs = Sequence[tuple[str, Summary]]

_USES = {
    "compute": "Compute",
    "data_wait": "Waiting for data",
    "stall": "Checkpoint stall",
    "evaluation": "Evaluation",
    "lost": "Lost work",
    "down": "Downtime",
}
_CAUSES = {
    "notice": "A preemption notice or a signal",
    "kill": "Killed, or the disk was lost",
    "error": "An error",
    "rollback": "Rolled back to an earlier checkpoint",
}
_MOST_INTERRUPTIONS = 50
_MOST_NAMES = 200  # Of each kind. A browser cannot draw a chart for each of thousands.


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def headline(summary: Summary) -> str:
    first = summary["findings"][0]
    return (
        f"{summary['status']} at step {summary['step']:,} after "
        f"{_duration(sum(summary['seconds'].values()))} and {len(summary['interruptions'])} "
        f"interruption(s). {_USES[first['use']]} takes {first['share']:.0%} of the time."
    )


def page(runs: Runs) -> str:
    title = escape(" and ".join(name for name, _ in runs))
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    names = [f'<span class="key run{i}">{escape(name)}</span>' for i, (name, _) in enumerate(runs)]
    sections = [
        f"<h1>{' and '.join(names)}</h1>",
        "<h2>Where the time went</h2>",
        *(_time(name, summary, len(runs) > 1) for name, summary in runs),
        f"<h2>{'Comparison' if len(runs) > 1 else 'Figures'}</h2>",
        _figures(runs),
        *_names_left_out([summary for _, summary in runs]),
        "<h2>Curves</h2><p>By step. A dashed line marks where a run resumed after an "
        "interruption, and &times; a value that was not finite.</p>",
        f'<div class="charts">{"".join(_charts([summary for _, summary in runs]))}</div>',
        *(_interruptions(name, summary, len(runs) > 1) for name, summary in runs),
    ]
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">{SIGNATURE}'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{title}</title><style>{style}</style>\n" + "\n".join(sections) + "\n</html>\n"
    )


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="wide"><table>{row(head, "th")}{body}</table></div>'


def _time(name: str, summary: Summary, is_named: bool) -> str:
    seconds = {use: max(count, 0) for use, count in summary["seconds"].items()}
    total = sum(seconds.values()) or 1
    bar = "".join(
        f'<i class="{use}" style="flex:{count / total:.4f}"></i>' for use, count in seconds.items()
    )
    legend = "".join(
        f'<span class="key {use}">{_USES[use]} {count / total:.0%}</span>'
        for use, count in seconds.items()
    )
    findings = "".join(
        f"<li><b>{_USES[each['use']]} takes {each['share']:.0%} of the time.</b> "
        f"{escape(each['remedy'])}</li>"
        for each in summary["findings"]
    )
    heading = f"<h3>{escape(name)}</h3>" if is_named else ""
    return f'{heading}<div class="bar">{bar}</div><p class="legend">{legend}</p><ul>{findings}</ul>'


def _figures(runs: Runs) -> str:
    summaries = [summary for _, summary in runs]
    rows = [["Status", *(summary["status"] for summary in summaries), *[""] * (len(runs) - 1)]]

    def add(title: str, values: list[Any], show: Callable[[Any], str] = _number) -> None:
        if any(value is not None for value in values):
            ratio = f"{values[-1] / values[0]:.2f}×" if values[0] and values[-1] is not None else ""  # noqa: RUF001
            cells = ["" if value is None else show(value) for value in values]
            rows.append([title, *cells, *[ratio] * (len(runs) - 1)])

    add("Step", [each["step"] for each in summaries])
    for kind in ("recorded", "evaluated"):
        for key in _keys(summaries, kind):
            add(f"Last {key}", [each[kind].get(key, [(0, None)])[-1][1] for each in summaries])
    add("Samples per second", [each["samples_per_second"] for each in summaries])
    add("Steps per second", [each["steps_per_second"] for each in summaries])
    add("Total time", [sum(each["seconds"].values()) for each in summaries], _duration)
    for use, title in _USES.items():
        add(title, [each["seconds"][use] for each in summaries], _duration)
    add("Peak host memory", [each["peak_host_bytes"] for each in summaries], _gibibytes)
    add("Peak device memory", [each["peak_device_bytes"] for each in summaries], _gibibytes)
    return _table(["", *(name for name, _ in runs), *["Second / first"] * (len(runs) - 1)], rows)


def _all_keys(summaries: Sequence[Summary], kind: str) -> list[str]:
    return list(dict.fromkeys(key for summary in summaries for key in summary[kind]))


def _keys(summaries: Sequence[Summary], kind: str) -> list[str]:
    """Of too many, the shortest: "loss" matters more than "grad_norm/layers.7.bias"."""
    keys = _all_keys(summaries, kind)
    shown = set(sorted(keys, key=len)[:_MOST_NAMES])
    return [key for key in keys if key in shown]


def _names_left_out(summaries: Sequence[Summary]) -> list[str]:
    return [
        f"<p>This page shows the {_MOST_NAMES} shortest of {count:,} {kind} names. "
        "<code>--json</code> prints them all.</p>"
        for kind in ("recorded", "evaluated")
        if (count := len(_all_keys(summaries, kind))) > _MOST_NAMES
    ]


def _cause(interruption: dict[str, Any]) -> str:
    return _CAUSES.get(interruption["cause"], "Unknown")


def _charts(summaries: Sequence[Summary]) -> list[str]:
    last_step = max(summary["step"] for summary in summaries)
    marks = [[(each["step"], _cause(each)) for each in s["interruptions"]] for s in summaries]

    def curves(kind: str, key: str, unit: float = 1) -> list[Curve]:
        found = (summary[kind].get(key, []) for summary in summaries)
        scaled = ([(step, y if y is None else y / unit) for step, y in each] for each in found)
        return [Curve(*pair) for pair in zip(scaled, marks, strict=True)]

    charts = [
        chart(key + suffix, curves(kind, key), last_step)
        for kind, suffix in (("recorded", ""), ("evaluated", ", at evaluations"))
        for key in _keys(summaries, kind)
    ]
    for key, title, unit, floor in (
        ("samples_per_second", "Samples per second", 1, [0]),
        ("data_wait_share", "Waiting for data, % of the time", 0.01, [0, 5]),
        ("stall_share", "Checkpoint stall, % of the time", 0.01, [0, 5]),
        ("peak_bytes", "Peak memory, GiB", 2**30, [0]),
    ):
        if key in _keys(summaries, "measured"):
            charts.append(chart(title, curves("measured", key, unit), last_step, _number, floor))
    return charts


def _interruptions(name: str, summary: Summary, is_named: bool) -> str:
    found = summary["interruptions"]
    heading = f"<h2>Interruptions{' of ' + escape(name) if is_named else ''}</h2>"
    if not found:
        return f"{heading}<p>None.</p>"
    if len(found) > _MOST_INTERRUPTIONS:
        heading += f"<p>The last {_MOST_INTERRUPTIONS} of {len(found):,}.</p>"
    rows = (
        [
            _cause(each),
            f"{each['step']:,}",
            f"{each['lost_steps']:,}",
            _duration(each["lost_seconds"]),
            _duration(each["down_seconds"]),
        ]
        for each in found[-_MOST_INTERRUPTIONS:]
    )
    return heading + _table(
        ["Cause", "Resumed from step", "Steps lost", "Work lost", "Down for"], rows
    )
