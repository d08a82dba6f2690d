"""`dlrt run`: gives a service manager an exit code that says how a run ended."""

import argparse
import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from _dlrt_tools.arguments import Commands, Refusal, program_name

PREEMPTED = 75
_SECONDS_TO_SAVE = 120
_PR_SET_CHILD_SUBREAPER = 36


class Ending(NamedTuple):
    code: int
    saved: bool
    """Whether dlrt stopped the run on a notice. It says so through cpp/src/support/stop_mark.h."""


def add_command(commands: Commands) -> None:
    summary = "run a command, and exit with code 75 if it was preempted, even under a launcher"
    command = commands.add_parser(
        "run", usage="%(prog)s -- COMMAND...", help=summary, description=summary
    )
    command.add_argument("command", nargs="+", metavar="COMMAND")
    command.set_defaults(main=_run)


def _run(args: argparse.Namespace) -> int:
    is_stopping = trap(signal.SIGTERM, signal.SIGUSR1)
    trap(signal.SIGINT)  # A terminal sends that one to the command too.
    code, saved = supervise(args.command, is_stopping)
    return PREEMPTED if saved or (is_stopping() and code != 0) else code


def trap(*numbers: int) -> Callable[[], bool]:
    """Returns what tells whether one of the signals has come."""
    caught: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: caught.append(number))
    return lambda: bool(caught)


def supervise(command: Sequence[str], should_stop: Callable[[], bool], **options: Any) -> Ending:
    """Returns once the command, and all that it started, has ended.

    SIGTERM goes to this process's children alone, so that a loader's workers outlive the save. A
    shell dies of it without passing it on, and so its children are adopted and get their own.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    with tempfile.TemporaryDirectory(prefix="dlrt-run-") as folder:
        mark = Path(folder, "stopped")
        try:
            process = subprocess.Popen(
                command, env=os.environ | {"DLRT_STOP_MARK": str(mark)}, **options
            )
        except (OSError, UnicodeError) as error:
            why = (
                error.strerror
                if isinstance(error, OSError)
                else "one of its arguments is not valid text"
            )
            raise Refusal(
                f"cannot start {program_name(command)}: {why}. Check its name and the PATH."
            ) from None
        told: set[int] = set()
        limit = float("inf")
        with contextlib.suppress(ChildProcessError):  # None is left.
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if pid == process.pid:
                    process.returncode = os.waitstatus_to_exitcode(status)
                    limit = time.monotonic() + _SECONDS_TO_SAVE
                if pid != 0:
                    continue
                if process.returncode is not None or should_stop():
                    is_late = time.monotonic() > limit
                    for child in _children():
                        if is_late or child not in told:
                            os.kill(child, signal.SIGKILL if is_late else signal.SIGTERM)
                            told.add(child)
                time.sleep(0.05)
        code = process.returncode
        return Ending(code if code >= 0 else 128 - code, mark.exists())


def _children() -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(stat.parent.name)
