"""Whether this build of dlrt fits the torch that is here."""

import json
import re
import shlex
import sys
from importlib.metadata import Distribution, distribution
from urllib.parse import unquote, urlsplit

import torch


def check_torch() -> None:
    """LibTorch's binary interface changes with each minor version, and a mismatch can crash."""
    dlrt = distribution("dlrt")
    (built,) = re.findall(r"\btorch==(\d+\.\d+)", " ".join(dlrt.requires or []))
    found = ".".join(torch.__version__.split(".")[:2])
    if found != built:
        python = shlex.quote(sys.executable)
        raise ImportError(
            f"this dlrt was built for torch {built}, and torch {torch.__version__} is installed. "
            "Build it again, which leaves torch as it is:\n"
            f"  {python} -m pip install --force-reinstall --no-deps --no-cache-dir {_source(dlrt)}",
            name="dlrt",
        )


def _source(dlrt: Distribution) -> str:
    """Where it was installed from, as pip's arguments. A wheel does not know its source."""
    origin = json.loads(dlrt.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    if (folder := origin.get("dir_info")) is not None:
        path = shlex.quote(unquote(urlsplit(origin["url"]).path))
        return f"--editable {path}" if folder.get("editable") else path
    if origin and not origin["url"].endswith(".whl"):
        return shlex.quote(origin["url"])
    return ".  # in a checkout of dlrt"
