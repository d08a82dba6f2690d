"""A job's folder on a worker, with its code and its packages."""

import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.jobs import Job
from _dlrt_tools.aws.records import CODE, Records
from _dlrt_tools.supervisor import Ending


class Workspace:
    def __init__(self, root: Path, job: Job, records: Records | None) -> None:
        self._job, self._records = job, records
        self.folder = root / job.id
        self._own = root / f"{job.id}.dlrt"
        """What the worker keeps for the job, out of its way."""
        self.variables = {"DLRT_JOB_ID": job.id, "DLRT_JOB_DIR": str(self.folder)}
        if job.mirror:
            self.variables["DLRT_MIRROR"] = job.mirror
        for folder in (self.folder, self._own):
            folder.mkdir(exist_ok=True)

    def log_of(self, attempt: str) -> Path:
        return self._own / f"output-{attempt}.log"

    def unpack(self) -> set[str]:
        """Returns the files of the job's code. Those that are there already stay as they are."""
        if not self._job.has_code:
            return set()
        if self._records is None:
            raise Refusal("this job comes with code, which only a worker with --records can get.")
        with tempfile.TemporaryFile(dir=self._own) as file:
            self._records.s3.download_fileobj(
                self._records.bucket, self._records.key(f"{self._job.id}/{CODE}"), file
            )
            file.seek(0)
            try:
                with tarfile.open(fileobj=file) as archive:
                    paths = {each: self.folder / each.name for each in archive}
                    missing = [each for each, path in paths.items() if not os.path.lexists(path)]
                    archive.extractall(self.folder, missing, filter="data")
            except (tarfile.TarError, EOFError) as error:
                raise Refusal(f"cannot unpack the job's code: {error}. Submit it again.") from None
        return {each.name for each in paths}

    def install(self, run: Callable[[Sequence[str]], Ending]) -> Ending:
        """Installs the requirements of the job's code, and adds them to `variables`."""
        from _dlrt_tools.aws import requirements

        if not (self._job.has_code and self._records and requirements.pip_arguments(self.folder)):
            return Ending(0)
        environment, stored = self._own / "venv", f"{self._job.id}/{requirements.PINS}"
        environment.mkdir(exist_ok=True)
        (pins := environment / requirements.PINS).write_bytes(self._records.get(stored) or b"")
        # Isolated, so that no file of the job's is taken for a module of Python's.
        ending = run([sys.executable, "-I", "-m", requirements.__name__, str(environment)])
        if ending == Ending(0):
            self._records.put(stored, pins.read_bytes())
        # PYTHONPATH is for the worker's own programs, such as torchrun, which start its Python.
        ahead = {"PATH": environment / "bin", "PYTHONPATH": requirements.packages_in(environment)}
        for name, first in ahead.items():
            self.variables[name] = os.pathsep.join(filter(None, [str(first), os.getenv(name)]))
        return ending

    def discard(self) -> None:
        for folder in (self.folder, self._own):
            shutil.rmtree(folder, ignore_errors=True)
