"""`dlrt run`: restarts a job that hangs, and gives a service manager a true exit code."""

import argparse
import signal
import sys

from _dlrt_tools.arguments import Commands, at_least, not_negative
from _dlrt_tools.hangs import DEFAULT_TIMEOUT
from _dlrt_tools.supervisor import PREEMPTED, supervise, trap


def add_command(commands: Commands) -> None:
    summary = "run a command, restart it if it hangs, and exit with code 75 if it was preempted"
    command = commands.add_parser(
        "run",
        usage="%(prog)s [--hang-timeout SECONDS] [--restarts N] -- COMMAND...",
        help=summary,
        description=summary,
    )
    add_hang_timeout(command)
    command.add_argument(
        "--restarts",
        type=at_least(0),
        default=3,
        metavar="N",
        help="how many times to start the command again after a hang (default: 3)",
    )
    command.add_argument("command", nargs="+", metavar="COMMAND")
    command.set_defaults(main=_run)


def add_hang_timeout(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--hang-timeout",
        type=not_negative,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="end a job that makes no progress for this long; 0 never does (default: %(default)s)",
    )


def _run(args: argparse.Namespace) -> int:
    signalled = trap(signal.SIGTERM, signal.SIGUSR1)
    interrupted = trap(signal.SIGINT)  # A terminal sends that one to the command too.
    for restart in range(args.restarts + 1):
        if restart:
            print(f"dlrt: starting the job again ({restart} of {args.restarts}).", file=sys.stderr)
        ending = supervise(args.command, lambda: bool(signalled()), args.hang_timeout)
        if ending.saved or (signalled() and ending.code != 0):
            return PREEMPTED
        if not ending.hung or interrupted():
            break
    return ending.code
