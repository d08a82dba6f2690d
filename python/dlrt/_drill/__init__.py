"""`dlrt drill`: rehearses interruptions on a script, and compares the end with a straight run."""

import dataclasses
import random
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dlrt import _C
from dlrt._drill import final_state, report, resizing
from dlrt._drill.child import Life, Script
from dlrt._drill.plan import Interruption, plan
from dlrt._drill.report import Failure
from dlrt._errors import CheckpointError
from dlrt._load import load_encoded
from dlrt._storage.s3 import delete_scratch, download_prefix, scratch_under
from dlrt._trainers.job import FINAL_MODEL
from dlrt.testing import MetadataServer


@dataclasses.dataclass(frozen=True)
class Options:
    kills: int
    notices: int
    seed: int | None
    parent: Path | None
    lose_disk: bool
    bucket: str | None
    """An S3 prefix to put the mirror under."""
    ranks: Sequence[int] = ()
    """The numbers of ranks to change among."""


def drill(command: Sequence[str], options: Options) -> bool:
    """Prints the drill as it goes, and returns whether the script passed."""
    seed = random.randrange(10_000) if options.seed is None else options.seed
    work = Path(tempfile.mkdtemp(prefix="dlrt-drill-", dir=options.parent))
    mirror = scratch_under(options.bucket) if options.bucket else str(work / "mirror")
    keep = False
    try:
        with MetadataServer() as server:
            script = Script(
                resizing.resizable(command) if options.ranks else command, work, mirror, server
            )
            _Drill(script, options.lose_disk, options.ranks).run(
                options.kills, options.notices, seed
            )
    except (Failure, CheckpointError) as failure:
        keep = True
        places = f"{work} and {mirror}" if options.bucket else work
        print(f"\nFAILED: {failure}\n\nThe checkpoints and the script's output are in {places}")
    finally:
        if not keep:
            shutil.rmtree(work)
            if options.bucket:
                delete_scratch(mirror)
    return not keep


class _Drill:
    def __init__(self, script: Script, lose_disk: bool, ranks: Sequence[int]) -> None:
        self.script = script
        self.lose_disk = lose_disk
        self.ranks = ranks
        self.files: list[Path] = []
        """For a script with no CheckpointManager, those that hold its final state."""

    def run(self, kills: int, notices: int, seed: int) -> None:
        straight = self._run_straight("uninterrupted")
        size = f" on {straight.ranks} rank(s)" if straight.ranks else ""
        print(
            f"Uninterrupted run: {straight.last_step} steps{size}.\n{straight.output(3)}".rstrip()
        )
        expected = self._first_result(straight)
        report.check_drillable(straight, kills, notices)

        loss = ", each of which also loses the disk" if self.lose_disk else ""
        print(f"\nAgain, with {kills} kill(s) and {notices} notice(s){loss}, from seed {seed}:")
        interruptions = plan(straight.last_step, kills, notices, seed)
        lives = self._run_interrupted(interruptions, straight)
        print(f"{report.summary(lives)}\n{lives[-1].output(3)}".rstrip())

        if differences := _C.differences(expected, self._result("interrupted")):
            print(
                "\nThe final states differ. Running again without interruptions, to check that "
                "the script is repeatable."
            )
            self._run_straight("second uninterrupted")
            unrepeatable = _C.differences(expected, self._result("straight-again"))
            raise report.difference(differences, unrepeatable, is_resized=bool(self.ranks))
        report.check_landed(interruptions, lives)
        compared = final_state.describe(expected, are_files=bool(self.files))
        print(f"\nPASSED: the final states are identical, bit for bit. Compared: {compared}.")

    def _run_straight(self, title: str) -> Life:
        with _bar(title, None) as bar:
            life = self.script.live(_shower(bar, 0), ranks=next(iter(self.ranks), None))
        if life.code != 0:
            raise report.crash(f"in the {title} run", life)
        return life

    def _run_interrupted(self, interruptions: list[Interruption], straight: Life) -> list[Life]:
        lives: list[Life] = []
        sizes = resizing.sizes(self.ranks)
        offset = 0  # Only for a script with no manager, each of whose lives counts from 0.
        with _bar("interrupted", straight.last_step) as bar:
            for planned in [*interruptions, None]:
                shifted = planned and dataclasses.replace(
                    planned, step=planned.step - offset, ceiling=planned.ceiling - offset
                )
                life = self.script.live(
                    _shower(bar, offset), shifted, straight.step_seconds, next(sizes, None)
                )
                if lives:
                    earlier = interruptions[len(lives) - 1]
                    bar.write(report.interruption(earlier, lives[-1], life))
                lives.append(life)
                if not life.landed:
                    if life.code != 0:
                        raise report.crash(f"in attempt {len(lives)} of the interrupted run", life)
                    break
                if self.lose_disk:
                    shutil.rmtree(self.script.directory)
                offset += life.last_step if straight.first_step is None else 0
        return lives

    def _first_result(self, straight: Life) -> Any:
        if straight.first_step is None:
            self.files = final_state.last_weights_files(self.script.directory)
        state = self._result("straight")
        place = "{dir}" if self.script.mirror is None else "{mirror}"
        report.check_final(straight, state, place, are_files=bool(self.files))
        if not self.files and not final_state.has_model(state):
            raise report.no_model(final_state.describe(state, are_files=False))
        return state

    def _result(self, name: str) -> Any:
        """Moves the run's directory aside under `name`, and reads its final state.

        A mirror is moved too, and read in its place: no one disk of several has a whole checkpoint.
        """
        directory = self.script.directory.rename(self.script.work / name)
        if (mirror := self.script.mirror) is not None:
            copy = self.script.work / f"{name}-mirror"
            if mirror.startswith("s3://"):
                download_prefix(mirror, copy)
                delete_scratch(mirror)
            elif Path(mirror).exists():
                Path(mirror).rename(copy)
            if not self.files:
                directory = copy
        if self.files:
            return {str(file): final_state.weights_file(directory / file) for file in self.files}
        runs = final_state.newest_checkpoints(directory)
        if self.ranks:
            for run in runs.values():
                run.pop("ranks", None)  # What ranks other than the first have of their own.
        # A trainer's callback leaves the weights that training ended with.
        if runs and (final := self.script.work / FINAL_MODEL).exists():
            model = load_encoded(final.rename(f"{final}-{name}"), only="model")["state"]["model"]
            runs[max(runs)]["state"]["the model after training"] = model
        return runs


def _bar(title: str, total: int | None) -> "tqdm[Any]":
    return tqdm(desc=title, total=total, unit=" steps", leave=False, disable=None)


def _shower(bar: "tqdm[Any]", offset: int) -> Callable[[int], None]:
    def show(step: int) -> None:
        bar.update(min(step + offset, int(bar.total or step + offset)) - bar.n)

    return show
