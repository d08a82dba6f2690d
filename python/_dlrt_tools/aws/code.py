"""A folder of the user's as an archive, without what Git ignores and without secrets."""

import gzip
import os
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import IO

from _dlrt_tools.arguments import Refusal

MODIFIED = 1_000_000_000
"""Every file's time in the archive, which tells a worker that the job has not changed it."""
MAX_BYTES = 1 << 30
_SECRET_NAMES = (
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc"),
    *("*.key", "*.p12", "*.pfx", "*.jks", "*.ppk", "*accesskeys.csv", "*_credentials.csv"),
    *(".netrc", ".pypirc", ".npmrc", ".git-credentials", ".pgpass", ".s3cfg", ".boto"),
    *("credentials.json", "kaggle.json", "secrets.json", "secrets.toml", "secrets.y*ml"),
)
_SECRET_FOLDERS = {".aws", ".ssh", ".gnupg", ".kube", ".docker", ".huggingface"}
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\\n|\\r|\s)+[\w+/-]{9}")
_AWS_SECRET = re.compile(rb"(?i)aws_?secret_?access_?key\W{1,6}[a-z0-9+/]{40}\b")
_SEARCHED_BYTES = 1 << 20


@dataclass
class Selection:
    folder: Path
    files: list[Path] = field(default_factory=list)
    """Relative to the folder."""
    size: int = 0
    left_out: list[tuple[Path, str]] = field(default_factory=list)
    """With the reason. What Git ignores is not listed."""

    def write(self, into: IO[bytes]) -> None:
        with (
            gzip.GzipFile("", "wb", 3, into) as stream,
            tarfile.open(fileobj=stream, mode="w") as archive,
        ):
            for name in self.files:
                path, member = self.folder / name, tarfile.TarInfo(str(name))
                member.mtime = MODIFIED
                if path.is_symlink():
                    member.type = tarfile.SYMTYPE
                    member.linkname = os.path.relpath(os.path.realpath(path), path.parent)
                    archive.addfile(member)
                    continue
                with path.open("rb") as file:
                    status = os.fstat(file.fileno())
                    member.size, member.mode = status.st_size, 0o644 | status.st_mode & 0o111
                    archive.addfile(member, file)


def select(folder: Path) -> Selection:
    chosen, candidates = Selection(folder), list(_unignored(folder))
    environments = {each.parent for each in candidates if each.name == "pyvenv.cfg"} - {folder}
    chosen.left_out += [
        (each.relative_to(folder), "a virtual environment") for each in environments
    ]
    for path in candidates:
        name = path.relative_to(folder)
        if "__pycache__" in name.parts or not environments.isdisjoint(path.parents):
            continue
        if why := _reason_to_leave_out(folder, name):
            chosen.left_out.append((name, why))
            continue
        chosen.files.append(name)
        chosen.size += path.lstat().st_size
        if chosen.size > MAX_BYTES:
            largest = max(chosen.files, key=lambda each: (folder / each).lstat().st_size)
            raise Refusal(
                f"{folder} holds over {MAX_BYTES >> 30} GiB, such as {largest}. List data and "
                "checkpoints in .gitignore, and have the job fetch them with dlrt stage."
            )
    if not chosen.files:
        raise Refusal(f"{folder} has no file to send. Check --code and .gitignore.")
    return chosen


def _reason_to_leave_out(folder: Path, name: Path) -> str | None:
    path = folder / name
    if path.is_symlink():
        is_inside = Path(os.path.realpath(path)).is_relative_to(folder)
        return None if is_inside else "a link that leads out of the folder"
    if _SECRET_FOLDERS.intersection(name.parts) or any(
        fnmatch(name.name.lower(), pattern) for pattern in _SECRET_NAMES
    ):
        return "it may hold secrets"
    with path.open("rb") as file:
        start = file.read(_SEARCHED_BYTES)
    return "it holds a key" if _PRIVATE_KEY.search(start) or _AWS_SECRET.search(start) else None


def _unignored(folder: Path) -> Iterator[Path]:
    """Files and links, in submodules too."""
    listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    # Outside a repository, or in a folder that its repository ignores, only its own rules count.
    if _git(folder, "check-ignore", "--quiet", ".").returncode == 1:
        listed = _git(folder, *listing)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(Path(empty), "init", "--bare")
            listed = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
    if listed.returncode != 0:
        raise Refusal(f"git cannot list {folder}: {os.fsdecode(listed.stderr).strip()}")
    for name in sorted(set(os.fsdecode(listed.stdout).split("\0")) - {"", "./"}):
        if (path := folder / name).is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _unignored(path)


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
