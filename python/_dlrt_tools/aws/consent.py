"""Whatever spends money or deletes something shows its plan, and asks."""

import argparse
import sys

from _dlrt_tools.arguments import Refusal


def add_yes(command: argparse.ArgumentParser) -> None:
    command.add_argument("--yes", action="store_true", help="show the plan, but do not ask")


def confirm(args: argparse.Namespace, heading: str, *plan: str) -> None:
    print(heading, *(f"  {line}" for line in plan), sep="\n", file=sys.stderr)
    if args.yes:
        return
    print("Continue? [y/N] ", end="", file=sys.stderr, flush=True)
    if (sys.stdin.readline() if sys.stdin else "").strip().lower() not in ("y", "yes"):
        raise Refusal("nothing was changed. To continue, answer y or pass --yes.")
