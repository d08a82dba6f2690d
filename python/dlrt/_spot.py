import enum
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from dlrt import _C, _compilation
from dlrt._checks import as_float, as_int
from dlrt._lifetime import close_with
from dlrt._world import has_peers


class Action(enum.Enum):
    """What a training loop should do at the end of this step.

    Attributes:
        CONTINUE: Keep training.
        SAVE: Save a checkpoint and keep training.
        STOP: Save a checkpoint and stop.
    """

    CONTINUE = 0
    SAVE = 1
    STOP = 2


_ACTIONS = tuple(Action)


@dataclass(frozen=True)
class Notice:
    """A warning that the instance or the job is about to end.

    Attributes:
        kind: The cause: "interruption" (a spot interruption), "rebalance" (a rebalance
            recommendation), "maintenance" (a scheduled event), "termination" (by Auto Scaling),
            "signal", or "manual" (`SpotWatcher.trigger()`). A rebalance means save and continue.
            Every other kind means save and stop.
        deadline: When the process is expected to end, on the clock of `time.time()`. It is None for
            a rebalance.
    """

    kind: str
    deadline: float | None


class SpotWatcher:
    """Watches EC2's metadata service and signals for notice that the job is about to end.

    Pass it to a `CheckpointManager` as `watcher=`, or call `check()` once per step. In a
    distributed job every rank creates one, and a notice to any rank reaches them all. It can be
    used as a context manager, which closes it.

    Args:
        endpoint: The metadata service, as `http://host[:port]`. The default is
            `AWS_EC2_METADATA_SERVICE_ENDPOINT`, or else EC2's own address on an EC2 instance.
            Elsewhere, or if `AWS_EC2_METADATA_DISABLED` is true, only signals are watched.
        interval: The seconds between polls of the metadata service.
        signals: The signals that count as a notice to stop. A second Ctrl-C raises
            `KeyboardInterrupt` as usual.
        grace: The seconds until the deadline of a notice that has none of its own, such as a
            signal.
        distributed: True if every rank creates this watcher, or False if only this rank does. By
            default it is True after `dlrt.init()`, and otherwise the ranks ask each other.
    """

    def __init__(
        self,
        *,
        endpoint: str | None = None,
        interval: float = 2.0,
        signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT),
        grace: float = 30.0,
        distributed: bool | None = None,
    ) -> None:
        numbers = [as_int("a signal", number) for number in signals]
        shared = has_peers(distributed, "SpotWatcher")
        self._native = _C.SpotWatcher(
            endpoint, as_float("interval", interval), numbers, as_float("grace", grace), shared
        )
        close_with(self, self._native.close)
        _compilation.follow()

    @property
    def notice(self) -> Notice | None:
        """The first notice to stop, or else a rebalance recommendation, or else None."""
        fields = self._native.notice()
        return None if fields is None else Notice(*fields)

    def check(self) -> Action:
        """Says what to do at the end of this step. Call it once per step, on every rank.

        Returns:
            `SAVE` once after a rebalance recommendation, `STOP` on every call after a notice to
            stop, and otherwise `CONTINUE`. All ranks get the same answer at the same call.
        """
        return _ACTIONS[self._native.check()]

    def on_notice(self, callback: Callable[[Notice], object]) -> None:
        """Registers a function to call for the current notice, if any, and for each later one.

        Args:
            callback: Called with the `Notice`, on the watcher's own thread. Do not save from it,
                because the training step may be half done.
        """

        def call(fields: tuple[str, float | None]) -> None:
            callback(Notice(*fields))

        self._native.on_notice(call)

    def trigger(self) -> None:
        """Requests a stop, as a signal would."""
        self._native.trigger()

    def exit(self) -> NoReturn:
        """Waits for all ranks, and then ends the run. Call it after the final save.

        Raises:
            Preempted: Always. If it is not caught, the process exits with code 75.
        """
        self._native.exit()

    def close(self) -> None:
        """Stops polling, and restores the previous signal handlers."""
        self._native.close()

    def __enter__(self) -> "SpotWatcher":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
