"""Whether this build of dlrt fits the torch that is here."""

import re
from importlib.metadata import distribution

import torch

from _dlrt_tools.installation import rebuild_command


def check_torch() -> None:
    """LibTorch's binary interface changes with each minor version, and a mismatch can crash."""
    (built,) = re.findall(r"\btorch==(\d+\.\d+)", " ".join(distribution("dlrt").requires or []))
    found = ".".join(torch.__version__.split(".")[:2])
    if found != built:
        raise ImportError(
            f"this dlrt was built for torch {built}, but torch {torch.__version__} is installed. "
            f"Rebuild dlrt with this command, which does not change torch:\n  {rebuild_command()}",
            name="dlrt",
        )
