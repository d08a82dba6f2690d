"""A job as a message in SQS, and `dlrt aws submit`."""

import argparse
import json
import re
import secrets
import time
import uuid
from dataclasses import asdict, dataclass
from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account

SUMMARY = "queue a command for a worker, and print the job's id"
_KEY, _VERSION = "dlrt_job", 1
_MAX_BYTES = 250_000  # Below the least that SQS has allowed, with room for a hand-back's changes.


@dataclass(frozen=True)
class Job:
    id: str
    command: list[str]
    own_stops: int = 0
    """How often in a row it has exited as preempted with no notice that the worker saw."""

    @staticmethod
    def parse(body: str) -> "Job":
        try:
            fields = json.loads(body)
            job = Job(fields["id"], fields["command"], int(fields.get("own_stops", 0)))
            has_words = (
                type(job.command) is list and job.command and "\0" not in "".join(job.command)
            )
            if (
                fields[_KEY] == _VERSION
                and has_words
                and re.fullmatch(r"\w[\w-]{0,99}", job.id, re.ASCII)
            ):
                return job
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            pass
        raise Refusal(
            "this message is not a job that this version of dlrt can read. Submit jobs with dlrt "
            "aws submit, using the same dlrt version as the worker."
        )


class Queue:
    def __init__(self, account: Account, name: str) -> None:
        self._sqs = account.client("sqs")
        self._url: str = (
            name if "://" in name else self._sqs.get_queue_url(QueueName=name)["QueueUrl"]
        )

    def send(self, job: Job) -> None:
        body = json.dumps({_KEY: _VERSION, **asdict(job)})
        if len(body) > _MAX_BYTES:
            raise Refusal(
                f"the command takes {len(body)} bytes, but the limit is {_MAX_BYTES}. Put it in a "
                "script."
            )
        # A FIFO queue gives out no message while another of its group is being worked on.
        group = {"MessageGroupId": job.id, "MessageDeduplicationId": uuid.uuid4().hex}
        self._sqs.send_message(
            QueueUrl=self._url, MessageBody=body, **(group if self._url.endswith(".fifo") else {})
        )

    def visibility_timeout(self) -> int:
        reply = self._sqs.get_queue_attributes(
            QueueUrl=self._url, AttributeNames=["VisibilityTimeout"]
        )
        return int(reply["Attributes"]["VisibilityTimeout"])

    def receive(self, seconds: int) -> Any:
        reply = self._sqs.receive_message(
            QueueUrl=self._url, MaxNumberOfMessages=1, WaitTimeSeconds=seconds
        )
        return next(iter(reply.get("Messages", [])), None)

    def hide(self, message: Any, seconds: int) -> None:
        self._sqs.change_message_visibility(
            QueueUrl=self._url, ReceiptHandle=message["ReceiptHandle"], VisibilityTimeout=seconds
        )

    def delete(self, message: Any) -> None:
        self._sqs.delete_message(QueueUrl=self._url, ReceiptHandle=message["ReceiptHandle"])

    def hand_back(self, message: Any, job: Job) -> None:
        """As a new message, since SQS counts each delivery of one as a try."""
        self.send(job)
        self.delete(message)


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.usage = "%(prog)s [--region REGION] --queue QUEUE -- COMMAND..."
    command.add_argument("--queue", required=True, help="the SQS queue's name or URL")
    command.add_argument("command", nargs="+", metavar="COMMAND")
    command.set_defaults(work=_submit)


def _submit(account: Account, args: argparse.Namespace) -> int:
    job = Job(
        f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}", args.command
    )
    Queue(account, args.queue).send(job)
    print(job.id)
    return 0
