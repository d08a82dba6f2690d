"""One life of the user's script: started, watched, and perhaps interrupted."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlrt import _C
from dlrt._drill.plan import Interruption
from dlrt.testing import MetadataServer

NOTICE_SECONDS = 120
"""How long EC2 waits after a notice."""
_SURVIVOR_SECONDS = 30
"""How long torchrun leaves the other ranks once one has died."""


@dataclass
class Life:
    log: Path
    code: int = 0
    first_step: int | None = None
    """What a manager restored. With no manager, steps are counted from the start of this life."""
    last_step: int = 0
    has_watcher: bool = False
    step_seconds: float = 0.0
    sent: bool = False
    landed: bool = False
    """Whether the interruption ended it, in the way that it should."""
    seconds_to_commit: float | None = None
    killed_rank: int | None = None
    """If there were several."""
    ranks: int | None = None
    """If the drill chose their number."""

    def output(self, lines: int) -> str:
        """The end of what it printed, indented."""
        kept = [line for line in self.log.read_text(errors="replace").splitlines() if line.strip()]
        return "\n".join(f"  | {line}" for line in kept[-lines:])


class Script:
    def __init__(
        self, command: Sequence[str], work: Path, mirror: str, server: MetadataServer
    ) -> None:
        self.work = work
        # Every run has the same path, in case the script keeps its arguments in its state.
        self.directory = work / "run"
        self.mirror = mirror if any("{mirror}" in word for word in command) else None
        places = {"{dir}": str(self.directory), "{mirror}": mirror}
        self.command = [re.sub("{dir}|{mirror}", lambda m: places[m[0]], word) for word in command]
        self.server = server
        self.lives = 0

    def live(
        self,
        show: Callable[[int], None],
        interruption: Interruption | None = None,
        step_seconds: float = 0.0,
        ranks: int | None = None,
    ) -> Life:
        self.lives += 1
        self.directory.mkdir(exist_ok=True)
        self.server.clear()
        life = Life(self.work / f"output-{self.lives}.log", ranks=ranks)
        page = _C.DrillPage(self.work / "page", interruption.ceiling if interruption else 2**62)
        first_seen = last_seen = due = sent_at = None
        with self._running(life) as process:
            while process.poll() is None:
                now = time.monotonic()
                if page.step != life.last_step:
                    first_seen, last_seen, life.last_step = first_seen or now, now, page.step
                    show(life.last_step)
                if interruption and due is None and life.last_step >= interruption.step:
                    due = now + interruption.delay * step_seconds
                if interruption and due is not None and sent_at is None and now >= due:
                    sent_at = now
                    if interruption.kind == "kill":
                        life.killed_rank = self._kill_one_rank(page, interruption.step)
                        break
                    self.server.interrupt(seconds=NOTICE_SECONDS)
                if sent_at is not None and life.seconds_to_commit is None:
                    if page.stopped:
                        life.seconds_to_commit = now - sent_at
                    elif now > sent_at + NOTICE_SECONDS:
                        break
                time.sleep(0.001)

        life.code = process.returncode
        life.first_step = None if page.first_step < 0 else page.first_step
        life.last_step = page.step
        life.has_watcher = page.has_watcher
        life.step_seconds = ((last_seen or 0) - (first_seen or 0)) / max(page.step, 1)
        life.sent = sent_at is not None
        show(life.last_step)
        if interruption and interruption.kind == "kill":
            life.landed = life.sent and (
                life.code == -signal.SIGKILL or life.killed_rank is not None
            )
        elif interruption and sent_at is not None:
            # A script may leave in its own way, and a launcher may hide its exit code.
            left = life.code in (0, 75) and life.last_step <= interruption.ceiling
            life.landed = page.stopped or left
            if life.landed and life.seconds_to_commit is None:
                life.seconds_to_commit = time.monotonic() - sent_at
        return life

    def _kill_one_rank(self, page: _C.DrillPage, choice: int) -> int | None:
        """Leaves the others to find out, as they would. Does nothing to a job of one process."""
        ranks = {rank: pid for rank, pid in enumerate(page.pids) if self._is_ours(pid)}
        if len(ranks) < 2:
            return None
        victim = sorted(ranks)[choice % len(ranks)]
        _kill(os.kill, ranks[victim])
        limit = time.monotonic() + _SURVIVOR_SECONDS
        while any(map(self._is_ours, ranks.values())) and time.monotonic() < limit:
            time.sleep(0.01)
        return victim

    def _is_ours(self, pid: int) -> bool:
        """Whether it is alive, and this drill started it. A container's pid may name another."""
        mark = os.fsencode(f"DLRT_DRILL_PAGE={self.work / 'page'}\0")
        try:
            return mark in Path(f"/proc/{pid}/environ").read_bytes()
        except OSError:
            return False

    @contextlib.contextmanager
    def _running(self, life: Life) -> Iterator[subprocess.Popen[bytes]]:
        """Leaving kills whatever is left of the script."""
        environment = os.environ | {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": self.server.endpoint,
            "DLRT_DRILL_PAGE": str(self.work / "page"),
            "DLRT_LOCAL_DIR": str(self.directory),
            "PYTHONUNBUFFERED": "1",
        }
        environment.pop("AWS_EC2_METADATA_DISABLED", None)
        count = "{ranks}" if life.ranks is None else str(life.ranks)
        with life.log.open("wb") as output:
            process = subprocess.Popen(
                [word.replace("{ranks}", count) for word in self.command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            _kill(os.killpg, process.pid)
            process.wait()
            # A launcher such as torchrun puts each rank in a process group of its own.
            for path in Path("/proc").glob("[0-9]*"):
                if self._is_ours(int(path.name)):
                    _kill(os.killpg, int(path.name))
                    _kill(os.kill, int(path.name))


def _kill(send: Callable[[int, int], None], target: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        send(target, signal.SIGKILL)
