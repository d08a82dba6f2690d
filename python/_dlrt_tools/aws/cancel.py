"""`dlrt aws cancel`."""

import argparse
import time

from _dlrt_tools.aws.account import Account
from _dlrt_tools.aws.consent import add_yes, confirm
from _dlrt_tools.aws.stack import Stack, add_stack

SUMMARY = "stop jobs, and keep their checkpoints"


def add_arguments(command: argparse.ArgumentParser) -> None:
    add_stack(command)
    add_yes(command)
    command.add_argument("jobs", nargs="+", metavar="JOB", help="a job's id, or the end of it")
    command.set_defaults(work=_cancel)


def _cancel(account: Account, args: argparse.Namespace) -> int:
    stack = Stack(account, args.stack)
    queue, statuses = stack.queue(), {}
    for job in map(stack.find_job, args.jobs):
        history = stack.records.history(job)
        if history.is_over(time.time()):
            print(f"{job} has ended already: {history.status(time.time())}.")
        else:
            statuses[job] = history.status(time.time())
    if not statuses:
        return 0
    confirm(
        args,
        "Cancel these jobs. One that runs saves first, and all checkpoints are kept:",
        *(f"{job}, which is {status}" for job, status in statuses.items()),
    )
    for job in statuses:
        stack.records.cancel(job)
    # Or a worker would be started only to find that out.
    queue.remove_waiting({job for job, status in statuses.items() if status == "waiting"})
    print(f"Cancelled. To continue one later, run: {stack.command('submit')} --resume JOB …")
    return 0
