"""Commands and made-up environments, for the tests of installation."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from helpers import ROOT


def attempt(*command, cwd=None, **variables):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "AWS_EC2_METADATA_DISABLED": "true"} | variables
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )


def succeed(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


class Environment:
    """A new virtual environment, which is empty."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/python*/site-packages")
        self.pip = [sys.executable, "-m", "pip", "--python", self.python]

    def with_this_torch(self):
        """Links all that is installed here but dlrt, which saves a download of gigabytes."""
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "dlrt" not in entry.name and entry.name != "__pycache__":
                (self.packages / entry.name).symlink_to(entry)
        return self

    def with_made_up_torch(self, version):
        (self.packages / "torch").mkdir()
        (self.packages / "torch/__init__.py").write_text("from torch.version import __version__\n")
        (self.packages / "torch/version.py").write_text(f"__version__ = '{version}'\n")
        return self.with_metadata("torch", version)

    def with_metadata(self, name, version, *lines):
        folder = self.packages / f"{name}-{version}.dist-info"
        folder.mkdir()
        head = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        (folder / "METADATA").write_text("\n".join([*head, *lines, ""]))
        return self


def copy_of_the_checkout(folder):
    """A repository of the files as they are now, committed or not."""
    names = succeed("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        succeed("git", *command, cwd=folder)
    return folder
