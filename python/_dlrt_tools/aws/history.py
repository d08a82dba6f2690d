"""What has happened to a job, and what follows from it. Pure."""

import enum
from dataclasses import dataclass, field

from _dlrt_tools.aws.jobs import Job
from _dlrt_tools.supervisor import PREEMPTED, Ending

MOST_OWN_STOPS = 20
"""A command that always exits with 75, or breaks every worker, must not be paid for for ever."""
_SILENT_SECONDS = 300


class Outcome(str, enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    RETURNED = "returned"
    """To the queue, with no try used."""
    LOST = "lost"
    """Its worker could not keep the message hidden."""
    FAILED = "failed"
    HUNG = "hung"
    OUT_OF_TIME = "out of time"
    CANCELLED = "cancelled"


@dataclass
class AttemptRecord:
    name: str
    """Its start, as text that sorts."""
    started: float
    updated: float
    outcome: Outcome = Outcome.RUNNING
    step: int = 0
    is_last_try: bool = False
    instance: str | None = None
    instance_type: str | None = None
    is_spot: bool = False
    spot_price: float | None = None

    @property
    def hours(self) -> float:
        return max(self.updated - self.started, 0) / 3600


@dataclass
class History:
    attempts: list[AttemptRecord] = field(default_factory=list)
    is_finished: bool = False
    is_cancelled: bool = False

    @property
    def hours(self) -> float:
        return sum(each.hours for each in self.attempts)

    def has_earned_new_tries(self) -> bool:
        """A lost instance or a hang is taken for bad luck, if the job got further than before."""
        unlucky = Outcome.RUNNING, Outcome.LOST, Outcome.HUNG
        if not self.attempts or self.attempts[-1].outcome not in unlucky:
            return False
        *earlier, last = self.attempts
        return last.step > max((each.step for each in earlier), default=0)

    def is_running(self, now: float) -> bool:
        return any(
            last.outcome == Outcome.RUNNING and now - last.updated < _SILENT_SECONDS
            for last in self.attempts[-1:]
        )

    def status(self, now: float) -> str:
        if self.is_finished:
            return "finished"
        if self.is_running(now):
            return "cancelling" if self.is_cancelled else "running"
        if self.is_cancelled:
            return "cancelled"
        for last in self.attempts[-1:]:
            if last.outcome == Outcome.OUT_OF_TIME:
                return "out of time"
            if last.is_last_try and last.outcome != Outcome.RETURNED:
                return "failed"
        return "waiting"

    def is_over(self, now: float) -> bool:
        return self.status(now) != "waiting" and not self.is_running(now)


@dataclass(frozen=True)
class Circumstances:
    """At the end of an attempt."""

    is_cancelled: bool = False
    is_out_of_time: bool = False
    has_notice: bool = False
    is_turn_over: bool = False
    is_host_broken: bool = False


def judge(job: Job, ending: Ending, now: Circumstances) -> tuple[Outcome, int]:
    """The outcome, and the job's new `own_stops`."""
    if now.is_cancelled:
        return Outcome.CANCELLED, 0
    if ending == Ending(0):
        return Outcome.FINISHED, 0
    if now.is_out_of_time:
        return Outcome.OUT_OF_TIME, 0
    if now.has_notice or (now.is_turn_over and ending.saved):
        return Outcome.RETURNED, 0
    is_blameless = ending.saved or ending.code == PREEMPTED or now.is_host_broken
    if is_blameless and job.own_stops < MOST_OWN_STOPS:
        return Outcome.RETURNED, job.own_stops + 1
    return Outcome.HUNG if ending.hung else Outcome.FAILED, 0
