"""The Python stacks of a supervised job's processes. They come even from one that holds the GIL."""

import contextlib
import faulthandler
import os
import re
import signal
import time
from pathlib import Path

from _dlrt_tools.processes import send

FOLDER_VARIABLE = "DLRT_HEARTBEAT_DIR"
_FILE = "stacks"
_SIGNAL = signal.SIGRTMIN + 7
_SECONDS_TO_ANSWER = 2


def dump_on_request() -> None:
    """For a process of the job, and for its forks, such as a loader's workers."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(OSError):  # A container may have the variable and not the folder.
            faulthandler.register(_SIGNAL, Path(folder, _FILE).open("ab"))  # noqa: SIM115


def stack_of(pid: int, folder: Path) -> str:
    """Empty if that process has not imported dlrt, or does not answer."""
    try:
        caught = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text("latin-1"))
        if not int(caught[0], 16) >> (_SIGNAL - 1) & 1:
            return ""
        with (folder / _FILE).open(errors="replace") as file:
            file.seek(0, os.SEEK_END)
            send(pid, _SIGNAL)
            text, deadline = "", time.monotonic() + _SECONDS_TO_ANSWER
            while time.monotonic() < deadline:
                time.sleep(0.05)
                if not (more := file.read()) and text:
                    break
                text += more
            return re.sub(r"Thread .*\n  <no Python frame>\n*", "", text).strip()
    except OSError:
        return ""
