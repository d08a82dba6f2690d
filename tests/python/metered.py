"""Jobs with a meter, whose curves show which job took each step."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch

import dlrt


def job(run, until, end="finish", *, offset=0, restore=None, mirror=None, **meter_options):
    """Its loss is the step plus `offset`. It saves every fifth step, with that as the accuracy."""
    meter = dlrt.Meter(run, every_steps=1, progress=False, **meter_options)
    options = dict(meter=meter, mirror=mirror, keep_last=None, continuous_seconds=None)
    with (
        dlrt.SpotWatcher(signals=()) as watcher,
        contextlib.suppress(dlrt.Preempted, InterruptedError),
        dlrt.CheckpointManager(run, dict(w=torch.ones(1)), watcher=watcher, **options) as manager,
    ):
        for step in range(manager.restore(restore) + 1, until + 1):
            meter.record(loss=step + offset, samples=8)
            if step == until and end == "notice":
                watcher.trigger()
            manager.step()
            if step % 5 == 0:
                manager.save().record(accuracy=step + offset)
        manager.wait()
        if end == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if end == "error":
            raise InterruptedError


def killed_job(run, until, **options):
    script = f"import metered; metered.job({str(run)!r}, {until}, 'kill', **{options!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent)
    assert done.returncode == -signal.SIGKILL
