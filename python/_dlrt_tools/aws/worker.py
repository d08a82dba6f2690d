"""`dlrt aws worker`: runs a queue's jobs, one at a time."""

import argparse
import contextlib
import dataclasses
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from _dlrt_tools.arguments import Refusal, at_least, directory, program_name
from _dlrt_tools.aws.account import Account, explained
from _dlrt_tools.aws.jobs import Job, Queue
from _dlrt_tools.aws.records import Records
from _dlrt_tools.run import PREEMPTED, Ending, supervise, trap

SUMMARY = "run jobs from an SQS queue, and requeue the current job if this instance is preempted"

_POLL_SECONDS = 1.0
_LONGEST_TURN = 11.5 * 3600  # SQS hides a message for 12 hours at most.
_LAST_SECONDS = 20  # Of a notice. Until then, a job's own watcher knows the deadline best.
_UNPROTECTED = "cannot set scale-in protection, and will try again"
_FINISHED = Ending(0, saved=False)
_MOST_OWN_STOPS = 20  # A command that always exits with 75 must not be paid for for ever.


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
        help="where to upload each job's output and record that the job has finished",
    )
    add(
        "--protect",
        nargs=2,
        metavar=("GROUP", "INSTANCE"),
        help="protect this Auto Scaling instance from scale-in while a job runs",
    )
    add(
        "--idle",
        type=at_least(0),
        metavar="SECONDS",
        help="exit after this many seconds without a job",
    )
    command.set_defaults(work=_work)


def _work(account: Account, args: argparse.Namespace) -> int:
    is_signalled = trap(signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    os.environ["PYTHONUNBUFFERED"] = "1"
    from dlrt import SpotWatcher

    with SpotWatcher(interval=_POLL_SECONDS, signals=()) as watcher:

        def seconds_left() -> float:
            deadline = watcher.notice and watcher.notice.deadline
            return 0 if is_signalled() else deadline - time.time() if deadline else math.inf

        return Worker(account, args, seconds_left).work()


def _say(text: str) -> None:
    print(f"dlrt aws worker: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _or_warn(trouble: str) -> Iterator[None]:
    try:
        with explained():
            yield
    except (Refusal, OSError) as error:
        _say(f"warning: {trouble}: {error}")


@contextlib.contextmanager
def _repeating(seconds: float, work: Callable[[], None], trouble: str) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            with _or_warn(trouble):
                work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Worker:
    def __init__(
        self, account: Account, args: argparse.Namespace, seconds_left: Callable[[], float]
    ) -> None:
        self._args, self._seconds_left = args, seconds_left
        self._queue = Queue(account, args.queue)
        self._hidden_for = self._queue.visibility_timeout()
        if self._hidden_for == 0:
            raise Refusal(
                "the queue's VisibilityTimeout is 0, so every worker would run the same job. Set "
                "it to 300."
            )
        self._records = Records(account, args.records) if args.records else None
        self._scaling = account.client("autoscaling") if args.protect else None
        self._is_protected: bool | None = None
        self._hidden_until = 0.0

    def work(self) -> int:
        idle = math.inf if self._args.idle is None else self._args.idle
        last_job = time.monotonic()
        while self._seconds_left() == math.inf:
            self._protect(False)
            if message := self._queue.receive(int(min(5, idle))):
                self._hidden_until = time.monotonic() + self._hidden_for
                self._take(message)
                last_job = time.monotonic()
            elif time.monotonic() - last_job >= idle:
                return 0
        _say("stopping on a preemption notice or a signal.")
        return PREEMPTED

    def _protect(self, wanted: bool) -> None:
        if self._scaling is None or self._is_protected == wanted:
            return
        group, instance = self._args.protect
        with _or_warn(_UNPROTECTED):
            self._scaling.set_instance_protection(
                AutoScalingGroupName=group, InstanceIds=[instance], ProtectedFromScaleIn=wanted
            )
            self._is_protected = wanted

    def _take(self, message: Any) -> None:
        try:
            job = Job.parse(message["Body"])
        except Refusal as error:
            _say(f"message {message['MessageId']}: {error}")
            self._queue.hide(message, 0)
            return
        if self._seconds_left() < math.inf:
            self._queue.hand_back(message, job)
        elif self._records and self._records.has_finished(job.id):
            _say(f"{job.id} has finished already.")
            self._queue.delete(message)
        else:
            count = len(job.command) - 1
            _say(f"{job.id} starts: {program_name(job.command)}, with {count} argument(s).")
            _say(f"{job.id} {self._attempt(message, job)}.")

    def _attempt(self, message: Any, job: Job) -> str:
        folder: Path = self._args.dir / job.id
        folder.mkdir(exist_ok=True)
        turn_ends = time.monotonic() + _LONGEST_TURN

        def keep_hidden() -> None:
            asked = time.monotonic()
            if asked < self._hidden_until:  # After that, the message may be another worker's.
                self._queue.hide(message, self._hidden_for)
                self._hidden_until = asked + self._hidden_for

        def should_stop() -> bool:
            return self._seconds_left() < _LAST_SECONDS or time.monotonic() > min(
                turn_ends, self._hidden_until
            )

        self._protect(True)
        with contextlib.ExitStack() as during:
            output = during.enter_context(self._output(job, folder))
            during.enter_context(
                _repeating(
                    self._hidden_for / 5,
                    keep_hidden,
                    "cannot extend the message's visibility timeout",
                )
            )
            during.enter_context(_repeating(10, lambda: self._protect(True), _UNPROTECTED))
            try:
                ending = supervise(
                    job.command,
                    should_stop,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            except Refusal as error:
                os.write(output, f"{error}\n".encode(errors="replace"))
                ending = Ending(127, saved=False)
            if ending != _FINISHED and self._seconds_left() == math.inf:
                time.sleep(1.2 * _POLL_SECONDS)  # The job may have heard of a notice first.
        return self._settle(message, job, ending, is_turn_over=time.monotonic() > turn_ends)

    def _settle(self, message: Any, job: Job, ending: Ending, is_turn_over: bool) -> str:
        if ending == _FINISHED:
            if self._records:
                with _or_warn("cannot record that the job has finished"):
                    self._records.mark_finished(job.id)
            self._queue.delete(message)
            self._discard(job)
            return "finished"
        if time.monotonic() > self._hidden_until:
            return "was stopped, because its message's visibility timeout could not be extended"
        if self._seconds_left() < math.inf or (is_turn_over and ending.saved):
            self._queue.hand_back(message, dataclasses.replace(job, own_stops=0))
            return "was returned to the queue"
        if (ending.saved or ending.code == PREEMPTED) and job.own_stops < _MOST_OWN_STOPS:
            self._queue.hand_back(message, dataclasses.replace(job, own_stops=job.own_stops + 1))
            return "was returned to the queue"
        self._discard(job)
        self._queue.hide(message, 0)
        return (
            f"failed with code {ending.code}"
            + ", having saved nothing in 11.5 hours" * is_turn_over
        )

    def _discard(self, job: Job) -> None:
        if self._args.discard:
            shutil.rmtree(self._args.dir / job.id, ignore_errors=True)

    @contextlib.contextmanager
    def _output(self, job: Job, folder: Path) -> Iterator[int]:
        """A descriptor for what the job prints."""
        if (records := self._records) is None:
            yield sys.stdout.fileno()
            return
        log = folder / f"output-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.log"
        trouble = "cannot upload the output"
        with (
            log.open("ab") as file,
            _repeating(60, lambda: records.upload_log(job.id, log), trouble),
        ):
            yield file.fileno()
        with _or_warn(trouble):
            records.upload_log(job.id, log)
