"""A job as a message in SQS."""

import json
import math
import re
import uuid
from dataclasses import asdict, dataclass, fields
from typing import Any

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.account import Account

_KEY = "dlrt_job"
_MAX_BYTES = 250_000  # Below the least that SQS has allowed, with room for a hand-back's changes.


def is_job_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]{0,99}", text, re.ASCII))


@dataclass(frozen=True)
class Job:
    id: str
    command: list[str]
    own_stops: int = 0
    """How often in a row it was handed back with no notice that the worker saw."""
    hours_used: float = 0
    has_code: bool = False
    """Whether its records hold a folder to run in."""
    mirror: str | None = None
    max_hours: float | None = None
    hang_timeout: float | None = None

    @property
    def first_id(self) -> str:
        """That of the job which this one resumes, if any. They share their mirror and files."""
        return self.mirror.rpartition("/")[2] if self.mirror else self.id

    @staticmethod
    def parse(body: str) -> "Job":
        try:
            given = json.loads(body)
            job = Job(**{each.name: given[each.name] for each in fields(Job) if each.name in given})
            numbers = job.own_stops, job.hours_used, job.max_hours or 0, job.hang_timeout or 0
            if (
                given[_KEY] in (1, 2)
                and is_job_id(job.id)
                and type(job.command) is list
                and job.command
                and "\0" not in "".join([*job.command, job.mirror or ""])
                and all(0 <= each < math.inf for each in numbers)
            ):
                return job
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            pass
        raise Refusal(
            "this message is not a job that this version of dlrt can read. Submit jobs with dlrt "
            "aws submit, using the same dlrt version as the worker."
        )

    def encode(self) -> str:
        # A worker that knows only version 1 must refuse a job whose options it would ignore.
        is_plain = self == Job(self.id, self.command, self.own_stops, self.hours_used)
        body = json.dumps({_KEY: 1 if is_plain else 2, **asdict(self)})
        if len(json.dumps(self.command)) > _MAX_BYTES:
            raise Refusal(
                f"the command takes {len(body)} bytes, but the limit is {_MAX_BYTES}. Put it in a "
                "script."
            )
        return body


class Queue:
    def __init__(self, account: Account, name: str) -> None:
        self._sqs = account.client("sqs")
        self._url: str = (
            name if "://" in name else self._sqs.get_queue_url(QueueName=name)["QueueUrl"]
        )

    def send(self, job: Job) -> None:
        self._send(job.encode(), job.id)

    def _send(self, body: str, group: str) -> None:
        # A FIFO queue gives out no message while another of its group is being worked on.
        more = {"MessageGroupId": group, "MessageDeduplicationId": uuid.uuid4().hex}
        self._sqs.send_message(
            QueueUrl=self._url, MessageBody=body, **(more if self._url.endswith(".fifo") else {})
        )

    def limits(self) -> tuple[int, float]:
        """For how many seconds a received message is hidden, and how often it may be received."""
        found = self._sqs.get_queue_attributes(QueueUrl=self._url, AttributeNames=["All"])
        redrive = json.loads(found["Attributes"].get("RedrivePolicy") or "{}")
        tries = float(redrive.get("maxReceiveCount", math.inf))
        return int(found["Attributes"]["VisibilityTimeout"]), tries

    def receive(self, seconds: int) -> Any:
        reply = self._sqs.receive_message(
            QueueUrl=self._url, WaitTimeSeconds=seconds, MessageSystemAttributeNames=["All"]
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

    def remove_waiting(self, ids: set[str]) -> None:
        """SQS cannot pick a message out, so the others on the way are handed back."""
        left, others = set(ids), []
        try:
            while left and (message := self.receive(1)):
                if (group := message["Attributes"]["MessageGroupId"]) in ids:
                    self.delete(message)
                    left.discard(group)
                else:
                    others.append((message, group))
        finally:
            for message, group in others:
                self._send(message["Body"], group)
                self.delete(message)
