import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT


def dlrt_command(*args):
    command = [sys.executable, "-m", "dlrt", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def drilled_accuracy(kills, notices, script, *args):
    counts = ["--kills", kills, "--notices", notices, "--seed", 0]
    command = [sys.executable, ROOT / "examples" / script, *args, "--checkpoints", "{dir}"]
    output = dlrt_command("drill", *counts, "--", *command)
    straight, interrupted = re.findall(r"accuracy ([\d.]+)%", output)
    assert straight == interrupted
    return float(straight)


@pytest.mark.parametrize(
    "options", ["--dtype fp32", "--dtype bf16", "--dtype fp16 --accumulate 3"], ids=str
)
def test_mnist_reaches_96_percent_under_a_drill(options):
    """DLRT_FULL_DRILL=1 asks for the long form, which takes minutes for each precision."""
    mnist = Path(os.environ.get("DLRT_TEST_DATA", "unset")) / "mnist"
    if not mnist.is_dir():
        pytest.skip("needs MNIST's idx files in $DLRT_TEST_DATA/mnist")
    counts = (10, 5) if os.environ.get("DLRT_FULL_DRILL") else (1, 1)
    assert drilled_accuracy(*counts, "mnist.py", mnist.resolve(), *options.split()) >= 96


def test_the_demo_learns_under_a_drill():
    assert drilled_accuracy(0, 1, "digits.py") >= 96


def test_the_checkpoint_benchmark_reports_every_peer_and_cleans_up(tmp_path):
    sizes = ["--mib", 8, "--rounds", 1, "--tensors", 64]
    output = dlrt_command("bench", "checkpoint", "--dir", tmp_path, *sizes)
    for row in ("dlrt", "torch.save", "safetensors", "DCP save", "DCP async_save", "64 tensors"):
        assert re.search(rf"^{row} +\d", output, re.MULTILINE), output
    assert not any(tmp_path.iterdir())
