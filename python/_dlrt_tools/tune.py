"""`dlrt tune`: shows, makes or undoes changes to the host's limits."""

import argparse
import textwrap
from pathlib import Path

from _dlrt_tools import host
from _dlrt_tools.arguments import Commands, directory


def add_command(commands: Commands) -> None:
    summary = "show or raise the system limits that training needs; never lowers a limit"
    command = commands.add_parser("tune", help=summary, description=summary)
    choice = command.add_mutually_exclusive_group()
    for action, text in (
        ("apply", "make the changes (needs root)"),
        ("revert", "undo the changes that --apply made"),
    ):
        choice.add_argument(
            f"--{action}", dest="action", action="store_const", const=action, help=text
        )
    command.add_argument(
        "--root",
        type=directory,
        default="/",
        metavar="DIR",
        help="the root file system to change, such as a mounted image (default: /)",
    )
    command.set_defaults(main=_tune, action="show")


def _tune(args: argparse.Namespace) -> int:
    changes = host.ask("tune", root=args.root, action=args.action)
    for change in changes:
        path = Path(args.root, change["path"].lstrip("/"))
        if "error" in change:
            print(f"{path} stays {change['before']} until the next boot: {change['error']}")
        elif change["live"]:
            print(f"{path}: {change['before']} -> {change['after']}")
        elif change["after"] is None:
            print(f"{path}: removed")
        else:
            print(f"{path}:\n{textwrap.indent(change['after'], '    ')}", end="")
    if not changes:
        print("There is nothing to change.")
    elif args.action == "show":
        print("Nothing was changed. To make these changes, run this as root with --apply.")
    else:
        print(
            "The new limits apply from the next login. To apply them to services, run: systemctl "
            "daemon-reexec"
        )
    return 0
