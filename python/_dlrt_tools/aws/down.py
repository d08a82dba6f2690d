"""`dlrt aws down`."""

import argparse
import sys
import time

from _dlrt_tools.aws.account import Account, ignoring
from _dlrt_tools.aws.consent import add_yes, confirm
from _dlrt_tools.aws.stack import CONTROLLER_MEMORY, Stack, add_stack

SUMMARY = "stop all jobs and delete the stack, but keep its bucket with the checkpoints"


def add_arguments(command: argparse.ArgumentParser) -> None:
    add_stack(command)
    add_yes(command)
    command.set_defaults(work=_down)


def _down(account: Account, args: argparse.Namespace) -> int:
    stack = Stack(account, args.stack)
    if stack.id is None:
        print(f"There is no stack {stack.name} in {stack.region}, so nothing was deleted.")
        return 0
    has_bucket = stack.has_bucket()
    everything = stack.records.folders() if has_bucket else []
    jobs = [job for job in everything if not stack.records.history(job).is_over(time.time())]
    confirm(
        args,
        f"Delete the stack {stack.name} in {stack.region}:",
        *(f"Cancel {job}, which has two minutes to save if it runs" for job in jobs),
        *(f"Terminate {each['InstanceId']}" for each in stack.workers()),
        "Delete the queues, the alarms, the roles and the Auto Scaling groups",
        f"Keep {stack.url('')}, with all checkpoints, files and logs",
    )
    for job in jobs:
        stack.records.cancel(job)
    _end_workers(stack)
    print("Waiting for CloudFormation, which takes a few minutes.", file=sys.stderr)
    stack.cloudformation.delete_stack(StackName=stack.name)
    stack.wait("stack_delete_complete", stack.id)
    print("The stack is deleted.")
    if has_bucket:
        stack.bucket.s3.delete_object(**stack.bucket.at(CONTROLLER_MEMORY))
        print(f"{stack.url('')} is kept, and what it holds is billed until you delete it.")
    return 0


def _end_workers(stack: Stack) -> None:
    """CloudFormation would wait for ever for an instance that is protected."""
    scaling = stack.account.client("autoscaling")
    for group in (stack.name, f"{stack.name}-on-demand"):
        with ignoring(
            "ValidationError"
        ):  # It is gone. Otherwise, the controller can start no more.
            scaling.update_auto_scaling_group(
                AutoScalingGroupName=group, MaxSize=0, DesiredCapacity=0
            )
    for each in stack.workers():
        with ignoring("ValidationError", "ScalingActivityInProgress"):  # It is ending already.
            scaling.terminate_instance_in_auto_scaling_group(
                InstanceId=each["InstanceId"], ShouldDecrementDesiredCapacity=False
            )
