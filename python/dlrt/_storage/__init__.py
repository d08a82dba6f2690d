"""The commands for stored checkpoints and datasets: ls, verify, pin, diff, export and stage."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _dlrt_tools.arguments import Commands
from dlrt._retention import Best
from dlrt._storage import views
from dlrt._storage.export import export
from dlrt._storage.huggingface import export_huggingface
from dlrt._storage.stage import stage
from dlrt._storage.views import Result

_PLACE = "a run or one checkpoint, in a directory or at s3://…"


def add_commands(commands: Commands) -> None:
    def add(
        name: str, summary: str, work: Callable[[argparse.Namespace], Result]
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=work)
        return command

    ls = add(
        "ls",
        "list a run's checkpoints, or a folder's runs",
        lambda args: views.ls(args.place, args.mirror),
    )
    ls.add_argument("place", metavar="DIR", help=f"{_PLACE}; or a folder or prefix of runs")
    ls.add_argument("--mirror", help="the run's mirror (default: the one that it last used)")

    verify = add(
        "verify", "check every byte of a run's checkpoints", lambda args: views.verify(args.place)
    )
    verify.add_argument("place", metavar="DIR", help=_PLACE)

    for name, summary in (
        ("pin", "keep a checkpoint until it is unpinned"),
        ("unpin", "let a checkpoint be pruned, whatever has pinned it"),
    ):
        pin = add(
            name,
            summary,
            lambda args: views.pin(args.place, args.step, args.mirror, args.tool == "pin"),
        )
        pin.add_argument("place", metavar="DIR", help=_PLACE)
        pin.add_argument("--step", type=int, help="which checkpoint of a run")
        pin.add_argument("--mirror", help="the run's mirror (default: the one that it last used)")

    diff = add(
        "diff", "compare two checkpoints", lambda args: views.diff(args.a, args.b, args.only)
    )
    diff.add_argument("a", metavar="A", help=_PLACE)
    diff.add_argument("b", metavar="B", help="the same; for a run, its newest checkpoint is used")

    exporting = add(
        "export",
        "write a checkpoint as a file or a folder that loads without dlrt",
        _export,
    )
    exporting.add_argument("place", metavar="DIR", help=_PLACE)
    exporting.add_argument(
        "out", metavar="OUT", help="a .safetensors or .pt file, or a folder; local or at s3://…"
    )
    exporting.add_argument(
        "--format", choices=["huggingface"], help="write a folder for from_pretrained"
    )
    exporting.add_argument("--force", action="store_true", help="replace OUT")
    choice = exporting.add_mutually_exclusive_group()
    choice.add_argument("--step", type=int, help="default: the newest")
    for option, kind, word in (("--min", _lowest, "lowest"), ("--max", _highest, "highest")):
        choice.add_argument(
            option, dest="step", type=kind, metavar="METRIC", help=f"the step with the {word}"
        )
    for each in (diff, exporting):
        each.add_argument(
            "--only",
            action="append",
            metavar="NAME",
            help="an entry, or a part such as model/head.weight",
        )

    staging = add(
        "stage",
        "download a dataset from S3, once per node",
        lambda args: stage(args.url, args.folder),
    )
    staging.add_argument("url", metavar="s3://…", help="a prefix, or one object")
    staging.add_argument("folder", type=Path, metavar="DIR")


def _export(args: argparse.Namespace) -> Result:
    if args.format is None:
        return export(args.place, args.out, args.step, args.only, args.force)
    if args.only:
        raise ValueError("--format huggingface exports the whole model. Leave out --only.")
    return export_huggingface(args.place, args.out, args.step, args.force)


def _lowest(metric: str) -> Best:
    return Best(metric, "min")


def _highest(metric: str) -> Best:
    return Best(metric, "max")


def run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = lambda message, *_, **__: print(
            f"dlrt {args.tool}: warning: {message}", file=sys.stderr
        )
        try:
            result: Result = args.run(args)
        except ValueError as error:
            print(f"dlrt {args.tool}: {error}", file=sys.stderr)
            return 2
    print(json.dumps(_for_json(result.facts), indent=2) if args.json else result.text)
    return result.code


def _for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
