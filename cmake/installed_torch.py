"""Finds the torch that dlrt is being built for.

scikit-build-core calls the hooks here for the wheel's requirements, and CMake runs the file to
get torch's folder, so both see the same one.
"""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

OLDEST = (2, 11)
ANY_TORCH = "torch>={}.{}".format(*OLDEST)
TARGET = "DLRT_TARGET_PYTHON"


class Torch(NamedTuple):
    folder: Path
    minor: tuple[int, int]


def _ask(python: str, environment: Mapping[str, str]) -> Torch | None:
    code = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"
    try:
        origin = subprocess.check_output([python, "-c", code], env=environment, text=True).strip()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"dlrt cannot run {python}: {error}. Set {TARGET} to a Python that works.")
    if not origin:
        return None
    folder = Path(origin.splitlines()[-1]).parent
    major, minor = re.findall(r"__version__ = .(\d+)\.(\d+)", (folder / "version.py").read_text())[
        0
    ]
    if (int(major), int(minor)) < OLDEST:
        sys.exit(
            f"dlrt needs {ANY_TORCH}, and {folder} is torch {major}.{minor}. Nothing was changed. "
            "Upgrade torch yourself, or install dlrt in a new environment."
        )
    return Torch(folder, (int(major), int(minor)))


def _target() -> str | None:
    """The Python being installed into, if this is a separate environment for the build."""
    # pip's isolation is two variables around the user's own Python. Other tools make a new one,
    # from which the user's cannot be seen.
    isolated_by_pip = "pip-build-env-" in os.environ.get("PYTHONPATH", "")
    return os.environ.get(TARGET) or (sys.executable if isolated_by_pip else None)


def _find() -> Torch | None:
    if target := _target():
        outside = {
            k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")
        }
        if found := _ask(target, outside):
            return found
    return _ask(sys.executable, os.environ)


def _require() -> Torch:
    # To guess would be to pin another version, which the installer would put over the user's.
    return _find() or sys.exit(
        f"dlrt is built for the torch that is installed, and {sys.executable} has none. If that is "
        f"a build environment, as uv's is, name your own: {TARGET}=$(command -v python). "
        "Otherwise install torch first."
    )


def get_requires_for_dynamic_metadata(_settings: Mapping[str, Any]) -> list[str]:
    return [ANY_TORCH] if _target() and not _find() else []


def dynamic_metadata(settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": ["torch=={}.{}.*".format(*_require().minor), *settings["dependencies"]]}


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(_require().folder)
