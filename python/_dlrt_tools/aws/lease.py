"""A message that a worker has received, and keeps from the others until it settles it."""

import threading
import time
from collections.abc import Callable
from typing import Any

from _dlrt_tools.aws.jobs import Job, Queue


class Lease:
    """Thread safe. Only the first of `hand_back`, `delete` and `release` counts."""

    def __init__(self, queue: Queue, message: Any, seconds: int) -> None:
        self._queue, self._message, self.seconds = queue, message, seconds
        self.tries = int(message["Attributes"]["ApproximateReceiveCount"])
        self.began = time.monotonic()
        self._hidden_until = self.began + seconds
        self._lock = threading.Lock()
        self.is_settled = False

    @property
    def is_lost(self) -> bool:
        """The message may now be another worker's."""
        return not self.is_settled and time.monotonic() > self._hidden_until

    def extend(self) -> None:
        with self._lock:
            asked = time.monotonic()
            if not (self.is_settled or self.is_lost):
                self._queue.hide(self._message, self.seconds)
                self._hidden_until = asked + self.seconds

    def hand_back(self, job: Job) -> None:
        self._settle(lambda: self._queue.hand_back(self._message, job))

    def delete(self) -> None:
        self._settle(lambda: self._queue.delete(self._message))

    def release(self) -> None:
        """That uses up a try."""
        self._settle(lambda: self._queue.hide(self._message, 0))

    def _settle(self, how: Callable[[], None]) -> None:
        with self._lock:
            if not self.is_settled:
                how()
                self.is_settled = True
