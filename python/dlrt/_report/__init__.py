"""`dlrt report`: a page about one run's log, or about two."""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

from _dlrt_tools.arguments import Commands
from dlrt import _C
from dlrt._report.best import best_checkpoints
from dlrt._report.page import SIGNATURE, headline, page
from dlrt._storage.s3 import download_object
from dlrt._storage.views import Result


def add_command(commands: Commands) -> None:
    summary = "write an HTML report of a run's curves and where its time went"
    command = commands.add_parser("report", help=summary, description=summary)
    command.add_argument("first", metavar="RUN", help="a dlrt.Meter's directory or log, or s3://…")
    command.add_argument(
        "second", metavar="RUN2", nargs="?", help="a second run to compare it with"
    )
    command.add_argument(
        "--out", type=Path, default="report.html", help="the file to write (default: report.html)"
    )
    command.add_argument("--json", action="store_true", help="also print the figures as JSON")
    command.set_defaults(run=_report)


def _report(args: argparse.Namespace) -> Result:
    runs = [(place, _summary(place)) for place in (args.first, args.second) if place is not None]
    out: Path = args.out
    if out.is_file():
        with out.open("rb") as existing:
            if SIGNATURE.encode() not in existing.read(300):
                raise ValueError(
                    f"{out} exists and is not a dlrt report. Choose another file with --out."
                )
    out.write_text(page(runs), encoding="utf-8", errors="replace")
    lines = [f"{place}: {headline(summary)}" for place, summary in runs]
    facts = {"runs": [{"run": place, **summary} for place, summary in runs]}
    return Result(facts, "\n".join([*lines, f"Wrote {out}"]))


def _summary(place: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(place).expanduser()
        if place.startswith("s3://"):
            file = Path(scratch, _C.meter_log_name)
            url = place if place.endswith(".jsonl") else f"{place.rstrip('/')}/{file.name}"
            download_object(url, file)
        elif file.is_dir():
            file /= _C.meter_log_name
        if not file.is_file():
            raise ValueError(
                f"{place} has no {_C.meter_log_name}. Train with "
                "CheckpointManager(..., meter=dlrt.Meter(directory)), and pass that directory."
            )
        try:
            summary = _C.summarize_log(file)
        except RuntimeError as error:
            raise ValueError(f"cannot report on {place}: {error}") from None
    if place.startswith("s3://"):
        return {**summary, "best": _best(url.rpartition("/")[0])}
    # A log under another name has been moved, and the checkpoints beside it may be another run's.
    return {**summary, "best": _best(str(file.parent)) if file.name == _C.meter_log_name else []}


def _best(run: str) -> list[dict[str, Any]] | None:
    try:
        return best_checkpoints(run)
    except (OSError, RuntimeError, ValueError) as error:
        warnings.warn(f"the report names no best checkpoint of {run}: {error}", stacklevel=1)
        return None
