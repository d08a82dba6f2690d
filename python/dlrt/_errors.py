class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored."""

    __module__ = "dlrt"


class Preempted(SystemExit):
    """Raised when the run has saved its state and must stop.

    It is a `SystemExit`. If it is not caught, the process exits with code 75, which tells a
    supervisor to start the job again.

    Args:
        message: Why the run stopped.
    """

    __module__ = "dlrt"

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.code = 75
