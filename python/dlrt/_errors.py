class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored."""

    __module__ = "dlrt"


class Preempted(SystemExit):
    """The run has saved and must stop. Uncaught, it ends the process with code 75."""

    __module__ = "dlrt"

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.code = 75
