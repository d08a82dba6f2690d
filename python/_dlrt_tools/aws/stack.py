"""The CloudFormation stack that `dlrt aws up` makes, and its bucket, which outlives it."""

import argparse
import functools
import json
import re
from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account, every, ignoring
from _dlrt_tools.aws.jobs import Queue, is_job_id
from _dlrt_tools.aws.prefix import Prefix
from _dlrt_tools.aws.records import Records

CONTROLLER_MEMORY = "controller.json"
_DEFAULT_NAME = "dlrt"


def add_stack(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--stack",
        type=_name,
        default=_DEFAULT_NAME,
        metavar="NAME",
        help="the stack's name (default: %(default)s)",
    )


def _name(text: str) -> str:
    """It is part of the bucket's name."""
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,26}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            "must be at most 28 lowercase letters, digits and hyphens, and start with a letter"
        )
    return text


class Stack:
    """It need not exist."""

    def __init__(self, account: Account, name: str) -> None:
        self.account, self.name = account, name
        self.cloudformation = account.client("cloudformation")
        self.region: str = self.cloudformation.meta.region_name
        found: Any = {}
        with ignoring("ValidationError", saying="does not exist"):
            (found,) = self.cloudformation.describe_stacks(StackName=name)["Stacks"]
        self.id: str | None = found.get("StackId")
        self.status: str | None = found.get("StackStatus")
        self.outputs = {e["OutputKey"]: e["OutputValue"] for e in found.get("Outputs", [])}
        self.parameters = {
            each["ParameterKey"]: each["ParameterValue"] for each in found.get("Parameters", [])
        }
        if found and not {"ImageId", "MaxWorkers", "Tries"} <= self.parameters.keys():
            raise Refusal(f"the stack {name} is not one of dlrt's. Choose another --stack.")

    def command(self, action: str) -> str:
        return f"dlrt aws {action}" + f" --stack {self.name}" * (self.name != _DEFAULT_NAME)

    def missing(self) -> Refusal:
        if self.status:
            return Refusal(f"the stack {self.name} is not ready: it is {self.status}. Wait for it.")
        return Refusal(
            f"there is no stack {self.name} in {self.region}. Check --stack and --region, or run: "
            f"{self.command('up')}"
        )

    def queue(self) -> Queue:
        if "Queue" not in self.outputs or str(self.status).startswith("DELETE"):
            raise self.missing()
        return Queue(self.account, self.outputs["Queue"])

    @functools.cached_property
    def owner(self) -> str:
        return str(self.account.client("sts").get_caller_identity()["Account"])

    @functools.cached_property
    def bucket(self) -> Prefix:
        name = self.outputs.get("Bucket") or f"dlrt-{self.owner}-{self.region}-{self.name}"
        return Prefix(self.account, f"s3://{name}")

    def has_bucket(self) -> bool:
        """Anyone could take that name first, so another account's bucket is an error."""
        with ignoring("404", "NoSuchBucket"):
            self.bucket.s3.head_bucket(Bucket=self.bucket.bucket, ExpectedBucketOwner=self.owner)
            return True
        return False

    def url(self, key: str) -> str:
        return f"s3://{self.bucket.bucket}/{key}"

    @functools.cached_property
    def records(self) -> Records:
        if "Bucket" not in self.outputs and not self.has_bucket():
            raise self.missing()
        return Records(self.account, self.url("jobs"))

    def find_job(self, text: str) -> str:
        """From its id, or from the end of it."""
        matches = [each for each in self.records.folders() if each.endswith(text)]
        if not is_job_id(text) or len(matches) != 1:
            how = "several jobs have" if matches[1:] else "no job has"
            raise Refusal(f"{how} an id that ends in {text!r}. See: {self.command('jobs')}")
        return matches[0]

    def workers(self) -> list[Any]:
        """Auto Scaling's instances, each with its group's name."""
        names = [self.name, f"{self.name}-on-demand"]
        scaling = self.account.client("autoscaling")
        groups = every(
            scaling,
            "describe_auto_scaling_groups",
            "AutoScalingGroups",
            AutoScalingGroupNames=names,
        )
        return [
            each | {"Group": group["AutoScalingGroupName"]}
            for group in groups
            for each in group["Instances"]
        ]

    def _memory(self) -> Any:
        return json.loads(self.bucket.get(CONTROLLER_MEMORY) or "{}")

    def forget_failures(self) -> None:
        if (memory := self._memory()).get("failures"):
            self.bucket.put(
                CONTROLLER_MEMORY, json.dumps(memory | dict(failures=[], is_halted=False))
            )

    def trouble(self) -> str | None:
        if not (memory := self._memory()).get("is_halted"):
            return None
        last = memory["failures"][-1]
        return (
            f"No more workers are started, because {len(memory['failures'])} in a row could not "
            f"work. To see why, run: {self.command('logs')} {last}\n"
            f"To try again, run: {self.command('up')}"
        )

    def wait(self, waiter: str, stack_id: str) -> None:
        """A failure is refused with CloudFormation's own reasons."""
        from botocore.exceptions import WaiterError

        try:
            self.cloudformation.get_waiter(waiter).wait(
                StackName=stack_id, WaiterConfig={"Delay": 5, "MaxAttempts": 720}
            )
        except WaiterError as error:
            reasons = []
            for event in every(
                self.cloudformation, "describe_stack_events", "StackEvents", StackName=stack_id
            ):
                why = event.get("ResourceStatusReason", "")
                if why == "User Initiated":  # They are newest first, and this began the change.
                    break
                if event["ResourceStatus"].endswith("FAILED") and "cancelled" not in why:
                    reasons.append(f"\n  {event['LogicalResourceId']}: {why}")
            raise Refusal(
                f"CloudFormation failed.{''.join(reversed(reasons)) or f' {error}'}"
            ) from None
