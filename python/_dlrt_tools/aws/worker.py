"""`dlrt aws worker`: runs a queue's jobs, one at a time."""

import argparse
import contextlib
import math
import os
import time
from typing import Any

from _dlrt_tools.arguments import Refusal, at_least, directory, program_name
from _dlrt_tools.aws.account import Account, explained
from _dlrt_tools.aws.attempt import Attempt, Setting
from _dlrt_tools.aws.history import AttemptRecord, History, Outcome
from _dlrt_tools.aws.jobs import Job, Queue
from _dlrt_tools.aws.journal import repeating, say
from _dlrt_tools.aws.lease import Lease
from _dlrt_tools.aws.member import Member, find_fault
from _dlrt_tools.aws.notices import Notices
from _dlrt_tools.aws.records import Records
from _dlrt_tools.run import add_hang_timeout
from _dlrt_tools.supervisor import PREEMPTED

SUMMARY = "run jobs from an SQS queue, and requeue the current job if this instance is preempted"

_LONGEST_TURN = 11.5 * 3600  # SQS hides a message for 12 hours at most.
_SECONDS_BETWEEN_REPORTS = 20
_LONGEST_BOOT = 3600


def add_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--queue", required=True, help="the SQS queue's name or URL")
    add(
        "--dir",
        type=directory,
        default=".",
        help="where to create each job's working directory (default: .)",
    )
    add(
        "--discard",
        action="store_true",
        help="delete a job's folder once it has finished or failed",
    )
    add(
        "--records",
        metavar="s3://…",
        help="where each job's code, output, files and attempts are kept",
    )
    add(
        "--protect",
        nargs=2,
        metavar=("GROUP", "INSTANCE"),
        help="protect this Auto Scaling instance during a job, and mark it unhealthy if it fails",
    )
    add(
        "--reports",
        metavar="s3://…",
        help="with --protect, where to upload the worker's own status and log",
    )
    add_hang_timeout(command)
    add(
        "--idle",
        type=at_least(0),
        metavar="SECONDS",
        help="exit after this many seconds without a job",
    )
    command.set_defaults(work=_work)


def _work(account: Account, args: argparse.Namespace) -> int:
    if args.reports and not args.protect:
        raise Refusal("--reports needs --protect, which names the instance.")
    os.environ["PYTHONUNBUFFERED"] = "1"
    member = (
        Member(account, args.protect[0], args.protect[1], args.reports) if args.protect else None
    )
    try:
        with explained():
            return Worker(account, args, member).work()
    except Exception as error:
        if member is not None:
            member.resign(str(error) if isinstance(error, Refusal) else repr(error))
        raise


class Worker:
    def __init__(self, account: Account, args: argparse.Namespace, member: Member | None) -> None:
        self._args, self._member, self._notices = args, member, Notices()
        self._queue = Queue(account, args.queue)
        self._hidden_for, self._tries = self._queue.limits()
        if self._hidden_for == 0:
            raise Refusal(
                "the queue's VisibilityTimeout is 0, so every worker would run the same job. Set "
                "it to 300."
            )
        self._records = Records(account, args.records) if args.records else None
        self._history("none")  # A bucket that cannot be listed shows now, and costs no job a try.
        self._fault: str | None = None
        self._setting = Setting(
            args.dir,
            args.discard,
            args.hang_timeout,
            _LONGEST_TURN,
            self._records,
            self._notices,
            self._is_host_broken,
        )
        # An instance that was started for a job has been paid for since it booted.
        uptime = time.clock_gettime(time.CLOCK_BOOTTIME)
        self._booted = time.time() - uptime if args.reports and uptime < _LONGEST_BOOT else None

    def work(self) -> int:
        self._is_host_broken()
        idle = math.inf if self._args.idle is None else self._args.idle
        last_job = time.monotonic()
        self._update("idle")
        with repeating(_SECONDS_BETWEEN_REPORTS, self._update, "cannot report to the stack"):
            while not self._notices.has_come():
                if self._fault is not None:
                    raise Refusal(self._fault)
                if message := self._queue.receive(int(min(5, idle))):
                    self._take(message)
                    last_job = time.monotonic()
                elif time.monotonic() - last_job >= idle:
                    return 0
        say("stopping on a preemption notice or a signal.")
        self._update()
        return PREEMPTED

    def _update(self, state: str | None = None) -> None:
        if self._member is not None:
            self._member.update(state, is_at_risk=self._notices.is_at_risk())

    def _is_host_broken(self) -> bool:
        """Only a member of a group looks, since only that can be replaced."""
        if self._member is not None:
            self._fault = find_fault(self._args.dir)
        return self._fault is not None

    def _history(self, job: str) -> History:
        return self._records.history(job) if self._records else History()

    def _take(self, message: Any) -> None:
        lease = Lease(self._queue, message, self._hidden_for)
        try:
            job = Job.parse(message["Body"])
        except Refusal as error:
            say(f"message {message['MessageId']}: {error}")
            lease.release()
            return
        trouble = "cannot extend the message's visibility timeout"
        with repeating(self._hidden_for / 5, lease.extend, trouble):
            try:
                attempt = self._admit(lease, job)
            except Exception:
                with contextlib.suppress(Exception):  # It is not the job's fault.
                    lease.hand_back(job)
                raise
            if attempt is None:
                return
            count = len(job.command) - 1
            say(f"{job.id} starts: {program_name(job.command)}, with {count} argument(s).")
            self._update("busy")
            say(f"{job.id} {attempt.run()}.")
        self._update("idle")

    def _admit(self, lease: Lease, job: Job) -> Attempt | None:
        """Settles the message at once, or makes its attempt."""
        history = History() if self._notices.has_come() else self._await_last_attempt(job)
        if self._notices.has_come():
            lease.hand_back(job)
        elif history.is_finished or history.is_cancelled:
            say(f"{job.id} has {'finished' if history.is_finished else 'been cancelled'} already.")
            lease.delete()
        elif max(job.hours_used, history.hours) >= (job.max_hours or math.inf):
            say(f"{job.id} has used its {job.max_hours} hours.")
            self._close_last_attempt(job, history, Outcome.OUT_OF_TIME)
            lease.release()
        elif lease.tries > 1 and history.has_earned_new_tries():
            self._close_last_attempt(job, history, Outcome.RETURNED)
            lease.hand_back(job)
        else:
            return Attempt(self._setting, lease, job, history, self._new_record(lease, history))
        return None

    def _await_last_attempt(self, job: Job) -> History:
        """Its worker has handed the job back first, and may still be uploading its files."""
        while True:
            history = self._history(job.id)
            is_uploading = any(
                last.outcome == Outcome.RUNNING
                and time.time() < last.updated + self._hidden_for / 2
                for last in history.attempts[-1:]
            )
            if not is_uploading or history.is_finished or self._notices.has_come():
                return history
            time.sleep(1)

    def _close_last_attempt(self, job: Job, history: History, outcome: Outcome) -> None:
        if self._records and history.attempts:
            history.attempts[-1].outcome = outcome
            self._records.record(job.id, history.attempts[-1])

    def _new_record(self, lease: Lease, history: History) -> AttemptRecord:
        # Names must differ, and sort by time though two hosts' clocks do not quite agree.
        named = max([time.time(), *(last.updated + 1 for last in history.attempts[-1:])])
        started, self._booted = self._booted or time.time(), None
        return AttemptRecord(
            time.strftime("%Y%m%d-%H%M%S", time.gmtime(named)),
            started,
            named,
            is_last_try=lease.tries >= self._tries,
            **(self._member.facts() if self._member else {}),
        )
