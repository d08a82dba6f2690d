"""The part of a report that says when, where and with which command each job ran."""

import shlex
from collections.abc import Sequence
from html import escape
from typing import Any

from dlrt._report.formats import duration, moment, table

Job = dict[str, Any]

_MOST_JOBS = 50


def job_history(jobs: Sequence[Job]) -> str:
    if not jobs:
        return "<p>The log records no job.</p>"
    shown = list(enumerate(jobs, 1))[-_MOST_JOBS:]
    note = f"<p>The last {_MOST_JOBS} of {len(jobs):,}.</p>" if len(jobs) > _MOST_JOBS else ""
    head = ["Job", "Started (UTC)", "Ran for", "Host", "Ranks", "Steps", "Outcome"]
    rows = (_row(index, job) for index, job in shown)
    return note + table(head, rows, "words") + _commands(shown)


def ranks_by_step(jobs: Sequence[Job]) -> list[tuple[int, float | None]]:
    """The ends of each job's stretch, without the steps that a later job repeated."""
    points: list[tuple[int, float | None]] = []
    for job in jobs:
        if job["ranks"] and job["last_step"] > job["first_step"]:
            points = [(min(step, job["first_step"]), ranks) for step, ranks in points]
            points += [(job[end], job["ranks"]) for end in ("first_step", "last_step")]
    return points


def _row(index: int, job: Job) -> list[str]:
    is_timed = job["started"] is not None and job["ended"] is not None
    slurm = f" (SLURM job {job['slurm_job']})" if job["slurm_job"] else ""
    return [
        str(index),
        moment(job["started"]),
        duration(max(job["ended"] - job["started"], 0)) if is_timed else "",
        (job["host"] or "not recorded") + slurm,
        str(job["ranks"] or ""),
        f"{job['first_step']:,} to {job['last_step']:,}",
        job["status"],
    ]


def _commands(jobs: Sequence[tuple[int, Job]]) -> str:
    """A command that several jobs in a row have had is shown once."""
    groups: list[tuple[list[int], tuple[str | None, list[str] | None]]] = []
    for index, job in jobs:
        how = job["working_directory"], job["command"]
        if not groups or groups[-1][1] != how:
            groups.append(([], how))
        groups[-1][0].append(index)
    parts = []
    for indices, (directory, command) in groups:
        if command:
            who = f"Jobs {indices[0]} to {indices[-1]}" if indices[1:] else f"Job {indices[0]}"
            where = f" in <code>{escape(directory)}</code>" if directory else ""
            parts.append(f"<p>{who} ran{where}:</p><pre>{escape(shlex.join(command))}</pre>")
    return "".join(parts)
