"""How long a worker has left, by EC2's notices and by signals."""

import math
import signal
import time

from _dlrt_tools.supervisor import trap

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 110
"""The systemd unit and the group's lifecycle hook each allow 120."""
_SECONDS_TO_EXIT = 20


class Notices:
    def __init__(self) -> None:
        self._signalled_at = trap(signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
        from dlrt import SpotWatcher

        self._watcher = SpotWatcher(interval=_POLL_SECONDS, signals=(), grace=_GRACE_SECONDS)

    def seconds_left(self) -> float:
        notice, signalled_at = self._watcher.notice, self._signalled_at()
        deadlines = notice and notice.deadline, signalled_at and signalled_at + _GRACE_SECONDS
        return min((each for each in deadlines if each), default=math.inf) - time.time()

    def has_come(self) -> bool:
        return self.seconds_left() < math.inf

    def is_at_risk(self) -> bool:
        """After a rebalance recommendation too."""
        return self._watcher.notice is not None

    def must_stop_job(self) -> bool:
        """Until nearly the end of a notice, a job's own watcher knows the deadline best."""
        return bool(self._signalled_at()) or self.seconds_left() < _SECONDS_TO_EXIT

    def catch_up(self) -> None:
        if not self.has_come():
            time.sleep(1.2 * _POLL_SECONDS)
