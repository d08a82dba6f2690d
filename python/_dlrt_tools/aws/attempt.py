"""One execution of a job on a worker, from its folder to the fate of its message."""

import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import explained
from _dlrt_tools.aws.history import AttemptRecord, Circumstances, History, Outcome, judge
from _dlrt_tools.aws.job_files import JobFiles
from _dlrt_tools.aws.jobs import Job
from _dlrt_tools.aws.journal import or_warn, repeating, say
from _dlrt_tools.aws.lease import Lease
from _dlrt_tools.aws.notices import Notices
from _dlrt_tools.aws.records import Records
from _dlrt_tools.aws.workspace import Workspace
from _dlrt_tools.supervisor import Ending, supervise

_LAST_SECONDS = 10
"""Of a notice. The job is then handed back, whether or not it has ended."""
_SECONDS_TO_END = 900
"""For a job that is told to stop, and goes on. SQS allows 1,800 after a turn."""
_SECONDS_TO_INSTALL = 3600
_SECONDS_BETWEEN_FILES = 300
_UPLOAD_TRIES = 5
_CANNOT_START = 127


@dataclass(frozen=True)
class Setting:
    """What a worker gives each of its attempts."""

    root: Path
    discards: bool
    hang_timeout: float
    longest_turn: float
    records: Records | None
    notices: Notices
    is_host_broken: Callable[[], bool]


class Attempt:
    def __init__(
        self, setting: Setting, lease: Lease, job: Job, history: History, record: AttemptRecord
    ) -> None:
        self._setting, self._lease, self._job, self._record = setting, lease, job, record
        self._records, self._notices = setting.records, setting.notices
        self._hours_before = max(job.hours_used, history.hours)
        self._space = Workspace(setting.root, job, setting.records)
        self._log = self._space.log_of(record.name)
        self._ran_here_last = any(
            self._space.log_of(last.name).exists() for last in history.attempts[-1:]
        )
        self._keeps_files = bool(setting.records) and (setting.discards or job.has_code)
        self._files: JobFiles | None = None
        """Only once they are restored, or an upload would replace them with older ones."""
        self._is_cancelled = False
        self._stopped_at = math.inf
        self._log_bytes = -1
        self._output = sys.stdout.fileno()

    def run(self) -> str:
        """Returns what became of the job, in words."""
        with self._recording():
            with self._keeping_files():
                ending = self._execute()
                is_kept = ending == Ending(0) and self._upload_files()
                if ending == Ending(0) and not is_kept:
                    ending = Ending(1)
                outcome = self._settle(ending)  # First, since S3 may be slow and the time short.
            is_kept = is_kept or self._upload_files()
            self._record.outcome = outcome
        if self._setting.discards and is_kept and outcome != Outcome.RETURNED:
            self._space.discard()
        return self._in_words(outcome, ending)

    def _execute(self) -> Ending:
        try:
            with explained():
                self._restore()
                ending = self._space.install(
                    lambda command: self._supervise(command, _SECONDS_TO_INSTALL)
                )
            if ending != Ending(0):
                return ending
            return Ending(1) if self._should_stop() else self._supervise(self._job.command)
        except (Refusal, OSError, ValueError) as error:
            self._tell(str(error))
            return Ending(_CANNOT_START)

    def _restore(self) -> None:
        sent = self._space.unpack()
        if self._records and self._keeps_files:
            files = JobFiles(self._records, self._job, self._space.folder, sent)
            with self._cancelling(self._should_stop) as cancelled:
                files.restore(self._ran_here_last, cancelled)
            self._files = files

    def _supervise(self, command: Sequence[str], seconds: float = math.inf) -> Ending:
        limit, given = time.monotonic() + seconds, self._job.hang_timeout
        return supervise(
            command,
            self._should_stop,
            self._setting.hang_timeout if given is None else given,
            must_end=lambda: time.monotonic() > min(limit, self._stopped_at + _SECONDS_TO_END),
            on_step=lambda step: setattr(self._record, "step", step),
            variables=self._space.variables | {"DLRT_LAUNCH_TIME": str(self._record.started)},
            folder=self._space.folder,
            output=self._output,
        )

    def _hours_used(self) -> float:
        return self._hours_before + (time.time() - self._record.started) / 3600

    def _circumstances(self) -> Circumstances:
        return Circumstances(
            is_cancelled=self._is_cancelled,
            is_out_of_time=self._hours_used() >= (self._job.max_hours or math.inf),
            has_notice=self._notices.has_come(),
            is_turn_over=time.monotonic() > self._lease.began + self._setting.longest_turn,
        )

    def _should_stop(self) -> bool:
        now = self._circumstances()
        if self._notices.seconds_left() < _LAST_SECONDS and not self._lease.is_lost:
            with or_warn("cannot return the job to the queue"):
                self._hand_back(0)
        has_cause = now.is_cancelled or now.is_out_of_time or now.is_turn_over
        if has_cause or self._lease.is_lost or self._notices.must_stop_job():
            self._stopped_at = min(self._stopped_at, time.monotonic())
        return self._stopped_at < math.inf

    def _hand_back(self, own_stops: int) -> None:
        job = dataclasses.replace(self._job, own_stops=own_stops, hours_used=self._hours_used())
        self._lease.hand_back(job)

    def _settle(self, ending: Ending) -> Outcome:
        if ending != Ending(0):
            self._notices.catch_up()  # The job may have heard of one first.
        now = self._circumstances()
        outcome, own_stops = judge(self._job, ending, now)
        if outcome in (Outcome.FAILED, Outcome.HUNG) and self._setting.is_host_broken():
            outcome, own_stops = judge(
                self._job, ending, dataclasses.replace(now, is_host_broken=True)
            )
        if outcome == Outcome.FINISHED and self._records:
            with or_warn("cannot record that the job has finished"):
                self._records.mark_finished(self._job.id)
        is_over = outcome in (Outcome.FINISHED, Outcome.CANCELLED)
        if self._lease.is_lost and not is_over:
            return Outcome.LOST
        with or_warn("cannot tell the queue how the job has ended"):
            if is_over:
                self._lease.delete()
            elif outcome == Outcome.RETURNED:
                self._hand_back(own_stops)
            else:
                self._lease.release()
        return outcome

    def _in_words(self, outcome: Outcome, ending: Ending) -> str:
        is_turn_over = self._circumstances().is_turn_over
        return {
            Outcome.FINISHED: "finished",
            Outcome.RETURNED: "was returned to the queue",
            Outcome.CANCELLED: "was cancelled",
            Outcome.HUNG: "hung, and was ended",
            Outcome.OUT_OF_TIME: f"was stopped at its limit of {self._job.max_hours} hours",
            Outcome.LOST: (
                "was stopped, because its message's visibility timeout could not be extended"
            ),
            Outcome.FAILED: f"failed with code {ending.code}"
            + ", having saved nothing in 11.5 hours" * is_turn_over,
        }[outcome]

    def _tell(self, text: str) -> None:
        os.write(self._output, f"dlrt: {text}\n".encode(errors="replace"))

    def _upload_files(self) -> bool:
        """Returns whether S3 has them all. It gives up as a notice runs out."""
        if self._files is None:
            return not self._keeps_files
        with self._cancelling(
            lambda: self._notices.seconds_left() < _LAST_SECONDS / 2
        ) as cancelled:
            for pause in range(_UPLOAD_TRIES):
                if cancelled.wait(pause**2):
                    break
                try:
                    self._files.upload(cancelled)
                    return True
                except OSError as error:
                    self._tell(f"cannot upload the job's files: {error}")
        say(f"warning: the files of {self._job.id} are not all uploaded, so its folder stays.")
        return False

    @contextlib.contextmanager
    def _cancelling(self, condition: Callable[[], bool]) -> Iterator[threading.Event]:
        cancelled = threading.Event()

        def watch() -> None:
            if condition():
                cancelled.set()

        with repeating(0.2, watch, "cannot cancel a transfer"):
            yield cancelled

    @contextlib.contextmanager
    def _keeping_files(self) -> Iterator[None]:
        """So that an instance which vanishes takes little with it."""
        over = threading.Event()

        def upload() -> None:
            if self._files is not None:
                self._files.upload(over)

        with repeating(_SECONDS_BETWEEN_FILES, upload, "cannot upload the job's files"):
            try:
                yield
            finally:
                over.set()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        if self._records is None:
            yield
            return
        trouble, seconds = "cannot upload the job's output", min(10, self._lease.seconds / 5)
        with self._log.open("ab") as file:
            self._output = file.fileno()
            with or_warn(trouble):
                self._records.record(self._job.id, self._record)
            with repeating(seconds, self._publish, trouble):
                yield
        with or_warn(trouble):
            self._publish()

    def _publish(self) -> None:
        assert self._records is not None
        record = dataclasses.replace(self._record, updated=time.time())
        if (size := self._log.stat().st_size) != self._log_bytes:
            self._records.upload_log(self._job.id, self._log)
            self._log_bytes = size
        self._records.record(self._job.id, record)
        self._is_cancelled = self._records.is_cancelled(self._job.id)
