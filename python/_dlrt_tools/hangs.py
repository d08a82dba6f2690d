"""Tells that a job has hung, from the files that cpp/src/support/heartbeat.h keeps."""

import json
import math
import textwrap
import time
from pathlib import Path
from typing import Any

from _dlrt_tools.processes import Process, descendants, find
from _dlrt_tools.stacks import stack_of

DEFAULT_TIMEOUT = 1800
_LONG_WORK_FACTOR, _LEAST_LONG_WORK_SECONDS = 4, 120
_BEFORE_OTHER_TIMEOUTS = 480
"""NCCL, and dlrt's own waits, give up on a rank after ten minutes."""
_SECONDS_TO_FAIL = 120
_STATES = {"T": "is stopped by a signal", "D": "waits inside the kernel"}


class HangDetector:
    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout or math.inf
        self._ranks: dict[int, Any] = {}
        """The status of each live process that has a heartbeat."""
        self._moved_at = self._checked_at = time.monotonic()
        self._stall: tuple[float, str] | None = None
        """When several ranks were last seen to be long silent, and a report on them."""
        self.step = 0

    @property
    def silence(self) -> float:
        return time.monotonic() - self._moved_at

    @property
    def is_in_long_work(self) -> bool:
        return any(each["long_work"] for each in self._ranks.values())

    @property
    def is_watching(self) -> bool:
        return bool(self._ranks)

    def check(self) -> str | None:
        """A report, if the job has hung. Call it a few times a second."""
        self._read()
        limit = self._timeout
        if self.is_in_long_work:
            limit = max(_LONG_WORK_FACTOR * limit, _LEAST_LONG_WORK_SECONDS)
        if self.silence > limit:
            return self._report()
        has_peers = any(each["size"] > 1 for each in self._ranks.values())
        if has_peers and limit < math.inf and self.silence > min(limit / 2, _BEFORE_OTHER_TIMEOUTS):
            is_known = self._stall is not None and self._stall[0] > self._moved_at
            report = self._stall[1] if self._stall and is_known else self._report()
            self._stall = time.monotonic(), report
        self._checked_at = time.monotonic()
        return None

    def stall_before_failure(self) -> str | None:
        """A hang often ends as an error: a collective times out, or another node is killed."""
        if self._stall and time.monotonic() - self._stall[0] < _SECONDS_TO_FAIL:
            return self._stall[1]
        return None

    def _read(self) -> None:
        ranks = {}
        for file in self._folder.glob("*.json"):
            if (process := find(pid := int(file.stem))) and process.state != "Z":
                try:
                    ranks[pid] = json.loads(file.read_bytes())
                    ranks[pid]["long_work"] &= process.state != "T"
                except ValueError:  # It is being written.
                    if pid in self._ranks:
                        ranks[pid] = self._ranks[pid]
        # If this process was suspended too, as by Ctrl-Z or SLURM, the silence proves nothing.
        overslept = time.monotonic() - self._checked_at > min(self._timeout / 2, 60)
        if overslept or not ranks or _beats(ranks) != _beats(self._ranks):
            self._moved_at = time.monotonic()
        if (step := max((each["step"] for each in ranks.values()), default=0)) > self.step:
            self.step, self._stall = step, None
        self._ranks = ranks

    def _report(self) -> str:
        lines = [f"the job has made no progress for {self.silence:.0f} s."]
        processes = {each.pid: each for each in descendants() if each.state != "Z"}
        ranks = sorted(self._ranks.items(), key=lambda each: each[1]["rank"])
        for pid, status in ranks:
            if pid not in processes:
                continue
            collectives = f" and {status['collectives']} collective(s)" * (status["size"] > 1)
            name = f"Rank {status['rank']}, after {status['step']} step(s){collectives}"
            lines.append(self._describe(name, processes[pid]))
            for child in processes.values():
                if child.parent == pid and (stack := stack_of(child.pid, self._folder)):
                    lines.append(f"Its child (pid {child.pid}):\n{textwrap.indent(stack, '  ')}")
        awake = (each for pid, each in ranks if pid in processes and processes[pid].state != "T")
        if behind := next((each["behind"] for each in awake if each["behind"]), ""):
            lines.append(f"The job waits for {behind}, which fell behind.")
        elif any(each["size"] > 1 for _, each in ranks):
            lines.append(
                "No rank is behind. Compare their stacks: they may be in different collectives."
            )
        return "\n".join(lines)

    def _describe(self, name: str, process: Process) -> str:
        state = f", {_STATES[process.state]}" if process.state in _STATES else ""
        stack = stack_of(process.pid, self._folder) or "It gives no Python stack."
        return f"{name} (pid {process.pid}){state}:\n{textwrap.indent(stack, '  ')}"


def _beats(ranks: dict[int, Any]) -> dict[int, tuple[int, bool]]:
    return {pid: (each["beats"], each["long_work"]) for pid, each in ranks.items()}
