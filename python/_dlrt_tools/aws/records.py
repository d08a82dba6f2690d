"""What outlives a worker, in S3: each job's attempts, output and end. docs/aws.md lists it."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from _dlrt_tools.aws.account import ignoring
from _dlrt_tools.aws.history import AttemptRecord, History, Outcome
from _dlrt_tools.aws.prefix import Prefix

CODE = "code.tar.gz"
_MAX_LOG_BYTES = 8 << 20


class Records(Prefix):
    def describe(self, job: str, **facts: object) -> None:
        self.put(f"{job}/job.json", json.dumps(facts))

    def description(self, job: str) -> dict[str, Any]:
        """Empty for a job that was sent straight to the queue."""
        return dict(json.loads(self.get(f"{job}/job.json") or "{}"))

    def history(self, job: str) -> History:
        names = self.files(job)
        attempts = [self._attempt(f"{job}/{name}") for name in names if name.startswith("attempt-")]
        return History(attempts, "finished" in names, "cancelled" in names)

    def _attempt(self, name: str) -> AttemptRecord:
        stored = json.loads(self.get(name) or "{}")
        stored["outcome"] = Outcome(stored["outcome"])
        return AttemptRecord(**{each.name: stored[each.name] for each in fields(AttemptRecord)})

    def record(self, job: str, attempt: AttemptRecord) -> None:
        self.put(f"{job}/attempt-{attempt.name}.json", json.dumps(asdict(attempt)))

    def mark_finished(self, job: str) -> None:
        self.put(f"{job}/finished")

    def cancel(self, job: str) -> None:
        self.put(f"{job}/cancelled")

    def is_cancelled(self, job: str) -> bool:
        return self.get(f"{job}/cancelled") is not None

    def upload_log(self, job: str, log: Path) -> None:
        """Its end, if it is long, with the offset at which that starts."""
        with log.open("rb") as file:
            offset = file.seek(max(log.stat().st_size - _MAX_LOG_BYTES, 0))
            self.put(
                f"{job}/{log.name}", file.read(_MAX_LOG_BYTES), Metadata={"offset": str(offset)}
            )

    def logs(self, job: str) -> list[str]:
        return [name for name in self.files(job) if name.startswith("output-")]

    def read_log(self, job: str, name: str, position: int) -> tuple[int, bytes]:
        """What there is from that position of the output on, and where it really starts."""
        where = self.at(f"{job}/{name}")
        while True:
            found = self.s3.head_object(**where)
            offset = int(found["Metadata"].get("offset", 0))
            start = max(position, offset)
            if start - offset >= found["ContentLength"]:
                return start, b""
            with ignoring("PreconditionFailed"):  # The worker has just replaced it.
                part = {"Range": f"bytes={start - offset}-", "IfMatch": found["ETag"]}
                return start, self.s3.get_object(**where, **part)["Body"].read()
