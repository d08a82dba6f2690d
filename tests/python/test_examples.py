import functools
import os
import re
import subprocess
import sys

import pytest

from helpers import ROOT
from loading import shared_data


def dlrt_command(*args):
    command = [sys.executable, "-m", "dlrt", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


FULL = bool(os.environ.get("DLRT_FULL_DRILL"))  # The long form takes minutes for each example.
COUNTS = (10, 5) if FULL else (1, 1)


def drilled(measure, kills, notices, script, *args, launcher=()):
    counts = ["--kills", kills, "--notices", notices, "--seed", 0]
    command = [sys.executable, ROOT / "examples" / script, *args, "--checkpoints", "{dir}"]
    output = dlrt_command("drill", *counts, "--", *launcher, *command)
    straight, interrupted = re.findall(rf"{measure} ([\d.]+)", output)
    assert straight == interrupted
    return float(straight)


long_form = functools.partial(
    pytest.param, marks=pytest.mark.skipif(not FULL, reason="set DLRT_FULL_DRILL=1")
)


@pytest.mark.parametrize(
    "options", [long_form("--dtype fp32"), long_form("--dtype bf16"), "--dtype fp16 --accumulate 3"]
)
def test_mnist_reaches_96_percent_under_a_drill(options):
    assert drilled("accuracy", *COUNTS, "mnist.py", shared_data("mnist"), *options.split()) >= 96


@pytest.fixture
def changing_workers(tmp_path):
    """A launcher that gives each start of a script another number of workers."""
    script = 'echo >>"$0"; exec "$@" --workers $(($(wc -l <"$0") % 4))'
    return "sh", "-c", script, tmp_path / "starts"


def test_fine_tuning_learns_under_a_drill_while_the_workers_change(changing_workers):
    options = [shared_data("flowers"), *([] if FULL else ["--size", 96, "--epochs", 2])]
    counts = COUNTS if FULL else (1, 0)  # Each start takes seconds to import timm.
    assert drilled("accuracy", *counts, "finetune.py", *options, launcher=changing_workers) >= 50


def test_the_language_model_learns_under_a_drill_while_the_workers_change(changing_workers):
    options = [shared_data("tinyshakespeare/input.txt"), *([] if FULL else ["--steps", 100])]
    # Single letters' frequencies alone would give 3.3.
    counts = COUNTS if FULL else (0, 1)
    assert drilled("loss", *counts, "language_model.py", *options, launcher=changing_workers) < 2.8


def test_the_demo_learns_under_a_drill():
    assert drilled("accuracy", 0, 1, "digits.py") >= 96


def test_the_checkpoint_benchmark_reports_every_peer_and_cleans_up(tmp_path):
    sizes = ["--mib", 8, "--rounds", 1, "--tensors", 64]
    output = dlrt_command("bench", "checkpoint", "--dir", tmp_path, *sizes)
    for row in ("dlrt", "torch.save", "safetensors", "DCP save", "DCP async_save", "64 tensors"):
        assert re.search(rf"^{row} +\d", output, re.MULTILINE), output
    assert not any(tmp_path.iterdir())


def test_the_loader_benchmark_reports_every_target():
    output = dlrt_command("bench", "loader", "--seconds", 0.001, "--rounds", 1)
    assert len(re.findall(r" target [\d.]+x: (met|MISSED)", output)) == 9, output
