"""A drill's findings, in words. Pure."""

import itertools
import signal
from typing import Any

from dlrt._drill.child import NOTICE_SECONDS, Life
from dlrt._drill.plan import Interruption

_UNREPEATABLE_CAUSES = """The usual causes:
  - A generator is not seeded: call torch.manual_seed, numpy.random.seed and random.seed.
  - A kernel is not deterministic: call torch.use_deterministic_algorithms(True), and leave
    torch.backends.cudnn.benchmark off.
  - The state holds a time, or an order that comes from a set or a directory listing."""

_RESUME_CAUSES = """The usual causes:
  - Something that changes is missing from the state: the scheduler, the loader, amp, an average
    of the weights, a counter, or a generator of the script's own.
  - The data comes from torch's DataLoader, which cannot resume inside an epoch. Wrap it in
    dlrt.DataLoader.from_torch, and put that in the state.
  - The loop starts from 0, and not from loader.epoch or the step that restore() returned.
  - A batch is fetched ahead, before checkpoints.step(), so a resume skips it or draws another.
    Fetch each batch at the start of its own step; dlrt's loader prefetches by itself.
  - The loop counts with enumerate(loader), which starts from 0 again when a resume lands inside
    an epoch. Count with checkpoints.current_step.
  - A draw or a change of weights, such as an EMA's, comes after checkpoints.step().
  - Something seeds a generator, or draws from one, between restore() and the loop."""

_RESIZE_CAUSES = """
  - The loader has no micro_batch_size, or MixedPrecision was not given it as loader=.
  - A schedule's length comes from len(loader), and not from loader.steps_per_epoch.
  - The state holds a sum over one rank's batches, or from all_reduce. Use amp.loss.
  - The model is sharded with FSDP2, whose sums agree only within rounding."""


class Failure(Exception):
    """The script did not pass, for the reason given."""


def crash(where: str, life: Life) -> Failure:
    if life.sent and life.code == -signal.SIGKILL:
        return Failure(
            f"the script had not stopped {NOTICE_SECONDS} s after a notice, which is when EC2 "
            "would terminate it. Do not pass endpoint= to SpotWatcher, and call "
            "checkpoints.poll() during long evaluations."
        )
    return Failure(f"the script ended with code {life.code} {where}:\n{life.output(20)}")


def check_final(straight: Life, state: Any, place: str, *, are_files: bool) -> None:
    """Refuses a straight run that leaves no final state to compare with."""
    if straight.last_step == 0:
        raise Failure(
            "the script did not report any steps, so there is nothing to interrupt. It must call "
            "CheckpointManager.step() or SpotWatcher.check() once per step."
        )
    if are_files:
        return
    if not state:
        raise Failure(
            f"the script saved no weights in {place}. Make it save its checkpoints there."
        )
    if (saved := max(run["step"] for run in state.values())) < straight.last_step:
        raise Failure(
            f"the script ran {straight.last_step} steps, but its last checkpoint is of step "
            f"{saved}. Train inside `with checkpoints:`, which saves the final state."
        )


def no_model(compared: str) -> Failure:
    return Failure(
        f"the last checkpoint holds no model's weights, only {compared}, so a comparison would "
        "prove nothing. Put the model in the state."
    )


def check_drillable(straight: Life, kills: int, notices: int) -> None:
    if notices and not straight.has_watcher:
        raise Failure(
            "the script has no SpotWatcher, so it would not receive a preemption notice. Pass "
            "watcher=dlrt.SpotWatcher() to its CheckpointManager, or drill it with --notices 0."
        )
    if straight.last_step <= kills + notices:
        raise Failure(
            f"{kills + notices} interruptions do not fit in a run of {straight.last_step} steps. "
            "Train for longer, or lower --kills and --notices."
        )


def _steps_lost(ended: Life, following: Life) -> int | None:
    return None if following.first_step is None else ended.last_step - following.first_step


def interruption(planned: Interruption, ended: Life, following: Life) -> str:
    line = f"  {planned.kind:<6} at step {ended.last_step:>6}"
    if ended.killed_rank is not None:
        line += f" of rank {ended.killed_rank}"
    if (lost := _steps_lost(ended, following)) is None:
        line += " of that attempt"
    else:
        line += f", resumed from {following.first_step:>6}: {lost} step(s) lost"
    if following.ranks is not None:
        line += f"; {ended.ranks} -> {following.ranks} rank(s)"
    if ended.seconds_to_commit is not None:
        line += f"; {ended.seconds_to_commit:.2f} s from notice to commit"
    return line


def summary(lives: list[Life]) -> str:
    lost = [n for pair in itertools.pairwise(lives) if (n := _steps_lost(*pair)) is not None]
    waits = [life.seconds_to_commit for life in lives if life.seconds_to_commit is not None]
    line = f"Interrupted run: {len(lives) - 1} restart(s)"
    if lost:
        line += f", {sum(lost)} step(s) lost"
    if waits:
        line += f", at most {max(waits):.2f} s from notice to commit"
    return line + "."


def check_landed(interruptions: list[Interruption], lives: list[Life]) -> None:
    """Identical states prove nothing unless the run was really stopped and really resumed."""
    if (landed := len(lives) - 1) < len(interruptions):
        missed = interruptions[landed]
        raise Failure(
            f"only {landed} of {len(interruptions)} interruptions happened: the script ran to its "
            f"end despite the {missed.kind} planned for step {missed.step}. It must stop when its "
            "watcher says so, and take the same steps each time."
        )
    if all(life.first_step == 0 for life in lives):
        raise Failure(
            "every restart began from step 0, so no resume was tested. Save more often "
            "(every_steps), or drill with notices."
        )


def difference(resumed: list[str], unrepeatable: list[str], *, is_resized: bool = False) -> Failure:
    if unrepeatable:
        verdict = "the script is not repeatable. Two runs with no interruption differ in:"
    else:
        verdict = (
            "the script is repeatable, but does not resume exactly. Uninterrupted vs. interrupted "
            "run:"
        )
    lines = unrepeatable or resumed
    shown = [f"  {line.removeprefix('./').removeprefix('state/')}" for line in lines[:8]]
    if len(lines) > len(shown):
        shown.append(f"  ... and {len(lines) - len(shown)} more")
    causes = _UNREPEATABLE_CAUSES if unrepeatable else _RESUME_CAUSES + _RESIZE_CAUSES * is_resized
    return Failure("\n".join([verdict, *shown, "", causes]))
