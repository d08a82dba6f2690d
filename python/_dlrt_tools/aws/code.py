"""A folder of the user's as an archive, without what Git ignores and without secrets."""

import codecs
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
    *(".netrc", "_netrc", ".pypirc", ".npmrc", ".git-credentials", ".pgpass", ".s3cfg", ".boto"),
    *("credentials.json", "kaggle.json", "secrets.json", "secrets.toml", "secrets.y*ml"),
)
_SECRET_FOLDERS = {".aws", ".ssh", ".gnupg", ".kube", ".docker", ".huggingface"}
_FORTY = rb"(?<![\w+/])(?![A-Z]{40}|[0-9a-f]{40})[A-Za-z0-9+/]{40}(?![\w+/])"
"""As long as AWS's secret keys are, and neither a protein nor a commit."""
_KEYS = (
    [rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(\\n|\\r|\s)+[\w+/-]{9}"],
    [rb"(?i:secret.?access.?key)\W{1,12}" + _FORTY],
    [rb"\b(AKIA|ASIA)[A-Z0-9]{16}\b", _FORTY],
    [rb"\b(hf_[A-Za-z]{34}|gh[pos]_[A-Za-z0-9]{36})\b"],
)
"""A file holds a key if it has all the patterns of one of these."""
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
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        start = start.replace(b"\0", b"")
    has_key = any(all(re.search(each, start) for each in patterns) for patterns in _KEYS)
    return "it holds a key" if has_key else None


def ignored(folder: Path) -> list[str]:
    """What Git ignores, but for the usual caches. A whole folder is one name."""
    names = _list(folder, "--others", "--ignored", "--directory")
    return [name for name in names if not re.search(r"(^|/)\.|__pycache__|\.egg-info|\.pyc$", name)]


def _unignored(folder: Path) -> Iterator[Path]:
    """Files and links, in submodules too."""
    for name in _list(folder, "--cached", "--others"):
        if (path := folder / name).is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _unignored(path)


def _list(folder: Path, *options: str) -> list[str]:
    listing = ["ls-files", "-z", "--exclude-standard", *options]
    # Outside a repository, or in a folder that its repository ignores, only its own rules count.
    if _git(folder, "check-ignore", "--quiet", ".").returncode == 1:
        listed = _git(folder, *listing)
    else:
        with tempfile.TemporaryDirectory() as empty:
            _git(Path(empty), "init", "--bare")
            listed = _git(folder, f"--git-dir={empty}", "--work-tree=.", *listing)
    if listed.returncode != 0:
        raise Refusal(f"git cannot list {folder}: {os.fsdecode(listed.stderr).strip()}")
    return sorted(set(os.fsdecode(listed.stdout).split("\0")) - {"", "./"})


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
