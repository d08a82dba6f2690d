"""Runs a command until it, and all that it started, has ended."""

import ctypes
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from _dlrt_tools.arguments import Refusal, program_name
from _dlrt_tools.hangs import HangDetector
from _dlrt_tools.processes import descendants, send
from _dlrt_tools.stacks import FOLDER_VARIABLE

PREEMPTED = 75
HUNG = 124
SECONDS_TO_SAVE = 120
_SECONDS_OF_LONG_WORK = 900
_SECONDS_TO_DIE = 60
"""A process that is stuck in a driver outlives SIGKILL."""
_PR_SET_CHILD_SUBREAPER = 36


class Ending(NamedTuple):
    code: int
    saved: bool = False
    """Whether dlrt stopped the run on a notice. It says so through cpp/src/support/stop_mark.h."""
    hung: bool = False


def trap(*numbers: int) -> Callable[[], float | None]:
    """Returns what tells when the first of the signals came, by `time.time()`."""
    caught: list[float] = []
    for number in numbers:
        signal.signal(number, lambda *_: caught.append(time.time()))
    return lambda: caught[0] if caught else None


def supervise(
    command: Sequence[str],
    should_stop: Callable[[], bool],
    hang_timeout: float,
    *,
    must_end: Callable[[], bool] = lambda: False,
    on_step: Callable[[int], object] = lambda _: None,
    variables: Mapping[str, str] | None = None,
    folder: Path | None = None,
    output: int | None = None,
) -> Ending:
    """`should_stop` sends SIGTERM, and `must_end` SIGKILL. With an `output`, there is no input.

    SIGTERM goes to this process's children alone, so that a loader's workers outlive the save. A
    shell dies of it without passing it on, and so its children are adopted and get their own.
    """
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    with tempfile.TemporaryDirectory(prefix="dlrt-run-") as scratch:
        mark, detector = Path(scratch, "stopped"), HangDetector(Path(scratch), hang_timeout)
        own = {"DLRT_STOP_MARK": str(mark), FOLDER_VARIABLE: scratch}
        launch = {"DLRT_LAUNCH_TIME": str(time.time())}
        process = _start(
            command, {**os.environ, **launch, **(variables or {}), **own}, folder, output
        )
        told: set[int] = set()
        told_at = killed_at = math.inf
        report = None
        while _reap(process) and (now := time.monotonic()) < killed_at + _SECONDS_TO_DIE:
            if killed_at == math.inf and (report := detector.check()):
                _say(report, output)
            on_step(detector.step)
            if process.returncode is not None or should_stop():
                told_at = min(told_at, now)
            # A job that still makes progress, or is saving, may be on its way out.
            patience = _SECONDS_OF_LONG_WORK if detector.is_in_long_work else SECONDS_TO_SAVE
            is_busy = detector.is_watching and detector.silence < patience
            if report or must_end() or (now > told_at + SECONDS_TO_SAVE and not is_busy):
                killed_at = min(killed_at, now)
            for each in descendants() if min(told_at, killed_at) <= now else ():
                if killed_at <= now:
                    send(each.pid, signal.SIGKILL)
                elif each.parent == os.getpid() and each.pid not in told:
                    send(each.pid, signal.SIGTERM)
                    told.add(each.pid)
            time.sleep(0.05)
        code, saved = (
            -signal.SIGKILL if process.returncode is None else process.returncode,
            mark.exists(),
        )
        if code != 0 and not (report or saved) and (report := detector.stall_before_failure()):
            _say(f"before the command failed, {report}", output)
        if report:
            return Ending(HUNG, saved, hung=True)
        return Ending(code if code >= 0 else 128 - code, saved)


def _start(
    command: Sequence[str], variables: Mapping[str, str], folder: Path | None, output: int | None
) -> subprocess.Popen[bytes]:
    given = None if output is None else subprocess.DEVNULL
    try:
        return subprocess.Popen(
            command, env=variables, cwd=folder, stdin=given, stdout=output, stderr=output
        )
    except (OSError, UnicodeError) as error:
        why = (
            error.strerror
            if isinstance(error, OSError)
            else "one of its arguments is not valid text"
        )
        is_there = "/" in command[0] and os.path.lexists(Path(folder or "", command[0]))
        advice = (
            "its mode, its #! line, and that its lines end in LF"
            if is_there
            else "its name and the PATH"
        )
        raise Refusal(f"cannot start {program_name(command)}: {why}. Check {advice}.") from None


def _reap(process: subprocess.Popen[bytes]) -> bool:
    """Returns whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0] != 0:
            if ended[0] == process.pid:
                process.returncode = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _say(text: str, output: int | None) -> None:
    with open(sys.stderr.fileno() if output is None else output, "wb", closefd=False) as file:
        file.write(f"dlrt: {text}\n".encode(errors="replace"))
