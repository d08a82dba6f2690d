"""`dlrt aws logs`."""

import argparse
import re
import sys
import time

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account
from _dlrt_tools.aws.stack import Stack, add_stack

SUMMARY = "print the output of a job's attempts, or a worker's own logs"
_POLL_SECONDS = 3


def add_arguments(command: argparse.ArgumentParser) -> None:
    add_stack(command)
    command.add_argument(
        "--follow",
        "-f",
        action="store_true",
        help="keep printing until the job ends, and exit with 0 only if it has finished",
    )
    command.add_argument(
        "job",
        nargs="?",
        metavar="JOB",
        help="a job's id or the end of it, or a worker's instance id (default: the newest job)",
    )
    command.set_defaults(work=_logs)


def _logs(account: Account, args: argparse.Namespace) -> int:
    stack = Stack(account, args.stack)
    if args.job and re.fullmatch(r"i-[0-9a-f]+", args.job):
        return _workers_logs(stack, args.job)
    records = stack.records
    job = stack.find_job(args.job) if args.job else max(records.folders(), default=None)
    if job is None:
        raise Refusal(f"there is no job yet. To send one, run: {stack.command('submit')}")
    positions: dict[str, int] = {}
    told = ""
    while True:
        history = records.history(job)  # First, so that the output of a job that is over is whole.
        # An attempt's last lines may arrive after the next has begun.
        for name in (names := records.logs(job))[max(len(positions) - 2, 0) :]:
            if name not in positions:
                _note(f"attempt {names.index(name) + 1}")
            start, text = records.read_log(job, name, position := positions.get(name, 0))
            if start > position:
                _note(f"{start - position} bytes were not kept")
            _write(text)
            positions[name] = start + len(text)
        if (status := f"{job}: {history.status(time.time())}. {stack.trouble() or ''}") != told:
            _note(told := status)
        if not args.follow or history.is_over(time.time()):
            return int(args.follow and not history.is_finished)
        time.sleep(_POLL_SECONDS)


def _workers_logs(stack: Stack, instance: str) -> int:
    folder = f"workers/{instance}"
    if not (names := [name for name in stack.bucket.files(folder) if name.endswith(".log")]):
        raise Refusal(
            f"{instance} has uploaded no log, so it may have no route to S3. Check the subnets, "
            f"and see: aws ec2 get-console-output --instance-id {instance}"
        )
    for name in names:
        _note(name)
        _write(stack.bucket.get(f"{folder}/{name}") or b"")
    return 0


def _note(text: str) -> None:
    print(f"--- {text.strip()}", file=sys.stderr, flush=True)


def _write(text: bytes) -> None:
    sys.stdout.buffer.write(text)
    sys.stdout.flush()
