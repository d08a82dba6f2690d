"""A summary from C++, as HTML that needs no other file."""

import base64
import hashlib
import math
from collections.abc import Callable, Sequence
from html import escape
from importlib import resources
from typing import Any

from dlrt._report.chart import Curve, chart
from dlrt._report.formats import duration, gibibytes, moment, number, table
from dlrt._report.jobs import job_history, ranks_by_step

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
_DOWNTIME = dict(waiting="Waiting", startup="Start-up", restore="Restore", first_step="First step")
_MOST_INTERRUPTIONS = 50
_MOST_NAMES = 200  # Of each kind. A browser cannot draw a chart for each of thousands.


def headline(summary: Summary) -> str:
    first = summary["findings"][0]
    return (
        f"{summary['status']} at step {summary['step']:,} after "
        f"{duration(sum(summary['seconds'].values()))} and {len(summary['interruptions'])} "
        f"interruption(s). {summary['useful_share']:.0%} of the time was useful. "
        f"{_USES[first['use']]} takes {first['share']:.0%} of the time."
    )


def page(runs: Runs) -> str:
    title = escape(" and ".join(name for name, _ in runs))
    style, script = (
        resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("style.css", "hover.js")
    )
    # The browser runs no other script and fetches nothing, whatever a log has held.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    names = [f'<span class="key run{i}">{escape(name)}</span>' for i, (name, _) in enumerate(runs)]
    sections = [
        f"<h1>{' and '.join(names)}</h1>",
        *(_overview(name, summary, runs) for name, summary in runs),
        "<h2>Where the time went</h2>",
        *(_named(name, _time(summary), runs) for name, summary in runs),
        "<h2>Best checkpoint</h2>",
        *(_named(name, _best(summary["best"]), runs) for name, summary in runs),
        f"<h2>{'Comparison' if len(runs) > 1 else 'Figures'}</h2>",
        _figures(runs),
        *_names_left_out([summary for _, summary in runs]),
        "<h2>Curves</h2><p>By step. A dashed line marks where a run resumed after an "
        "interruption, and &times; a value that was not finite. A log scale leaves out "
        "values of zero or less. A share is of all the run's time up to that step, so it ends at "
        "the figure above.</p>",
        f'<div class="charts">{"".join(_charts([summary for _, summary in runs]))}</div>',
        "<h2>Jobs</h2>",
        *(_named(name, job_history(summary["jobs"]), runs) for name, summary in runs),
        "<h2>Interruptions</h2>",
        *(_named(name, _interruptions(summary), runs) for name, summary in runs),
    ]
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">{SIGNATURE}'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{title}</title><style>{style}</style>\n"
        + "\n".join(sections)
        + f"\n<script>{script}</script></html>\n"
    )


def _named(name: str, part: str, runs: Runs) -> str:
    return f"<h3>{escape(name)}</h3>{part}" if len(runs) > 1 else part


def _overview(name: str, summary: Summary, runs: Runs) -> str:
    text = f"{summary['status'].capitalize()} at step {summary['step']:,}"
    if jobs := summary["jobs"]:
        first, last = moment(jobs[0]["started"]), moment(jobs[-1]["ended"])
        text += f", in {len(jobs):,} job{'s' if jobs[1:] else ''}"
        text += f" from {first} to {last} UTC" if first and last else ""
    return f"<p>{escape(name) + ': ' if len(runs) > 1 else ''}{text}.</p>"


def _time(summary: Summary) -> str:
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
    return (
        f'<p><b class="lead">{summary["useful_share"]:.0%} of the time was useful</b>, of '
        f"{duration(total).replace(' ', '&nbsp;')} in all. "
        "That is compute and evaluation, without lost work.</p>"
        f'<div class="bar">{bar}</div><p class="legend">{legend}</p><ul>{findings}</ul>'
    )


def _best(found: Sequence[dict[str, Any]] | None) -> str:
    if found is None:
        return "<p>Unknown, because the run's checkpoints could not be listed.</p>"
    if not found:
        return (
            "<p>No checkpoint here has a metric to rank by. Record one on a save, and give the "
            "manager <code>keep_best</code>.</p>"
        )
    rows = (
        [
            f"{'Lowest' if each['mode'] == 'min' else 'Highest'} {each['metric']}",
            "not finite" if each["value"] is None else number(each["value"]),
            f"{each['step']:,}",
            each["path"],
        ]
        for each in found[:_MOST_NAMES]
    )
    return table(["Ranked by", "Value", "Step", "Checkpoint"], rows, "words")


def _figures(runs: Runs) -> str:
    summaries = [summary for _, summary in runs]
    rows = [["Status", *(summary["status"] for summary in summaries), *[""] * (len(runs) - 1)]]

    def add(title: str, values: list[Any], show: Callable[[Any], str] = number) -> None:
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
    add("Total time", [sum(each["seconds"].values()) for each in summaries], duration)
    add("Useful share", [each["useful_share"] for each in summaries], "{:.0%}".format)
    for use, title in _USES.items():
        add(title, [each["seconds"][use] for each in summaries], duration)
    add("Peak host memory", [each["peak_host_bytes"] for each in summaries], gibibytes)
    add("Peak device memory", [each["peak_device_bytes"] for each in summaries], gibibytes)
    return table(["", *(name for name, _ in runs), *["Second / first"] * (len(runs) - 1)], rows)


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


def _in_unit(value: float | None, unit: float) -> float | None:
    return value / unit if value is not None and math.isfinite(value / unit) else None


def _charts(summaries: Sequence[Summary]) -> list[str]:
    last_step = max(summary["step"] for summary in summaries)
    marks = [[(each["step"], _cause(each)) for each in s["interruptions"]] for s in summaries]

    def curves(kind: str, key: str, unit: float = 1) -> list[Curve]:
        found = (summary[kind].get(key, []) for summary in summaries)
        scaled = ([(step, _in_unit(y, unit)) for step, y in each] for each in found)
        return [Curve(*pair) for pair in zip(scaled, marks, strict=True)]

    charts = [
        chart(key + suffix, curves(kind, key), last_step)
        for kind, suffix in (("recorded", ""), ("evaluated", ", at evaluations"))
        for key in _keys(summaries, kind)
    ]
    sizes = [ranks_by_step(summary["jobs"]) for summary in summaries]
    if any(len({ranks for _, ranks in each}) > 1 for each in sizes):
        charts.append(chart("Ranks", list(map(Curve, sizes, marks)), last_step, [0]))
    for key, title, unit, floor in (
        ("samples_per_second", "Samples per second", 1, [0]),
        ("useful_share", "Useful, % of the time so far", 0.01, [0, 100]),
        ("data_wait_share", "Waiting for data, % of the time so far", 0.01, [0, 5]),
        ("data_wait_seconds_per_step", "Waiting for data, ms per step", 0.001, [0]),
        ("stall_share", "Checkpoint stall, % of the time so far", 0.01, [0, 5]),
        ("stall_seconds_per_step", "Checkpoint stall, ms per step", 0.001, [0]),
        ("peak_bytes", "Peak memory, GiB", 2**30, [0]),
    ):
        if key in _keys(summaries, "measured"):
            charts.append(chart(title, curves("measured", key, unit), last_step, floor))
    return charts


def _interruptions(summary: Summary) -> str:
    found = summary["interruptions"]
    if not found:
        return "<p>None.</p>"
    is_cut = len(found) > _MOST_INTERRUPTIONS
    note = f"<p>The last {_MOST_INTERRUPTIONS} of {len(found):,}.</p>" if is_cut else ""
    rows = (
        [
            _cause(each),
            f"{each['step']:,}",
            f"{each['lost_steps']:,}",
            duration(each["lost_seconds"]),
            duration(each["down_seconds"]),
            *(duration(each["downtime"][part]) for part in _DOWNTIME),
        ]
        for each in found[-_MOST_INTERRUPTIONS:]
    )
    head = ["Cause", "Resumed from step", "Steps lost", "Work lost", "Down for"]
    parts = (
        f"{name.lower()} {duration(summary['downtime'][part])}" for part, name in _DOWNTIME.items()
    )
    total = f"<p>Downtime in all: {', '.join(parts)}.</p>"
    return total + note + table([*head, *_DOWNTIME.values()], rows)
