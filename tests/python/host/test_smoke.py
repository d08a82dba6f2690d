import os
import sys

import pytest
import torch

from dlrt._smoke import _train
from dlrt._smoke.problem import Failed, Problem
from helpers import command

pytestmark = pytest.mark.slow


def outcomes(out):
    return {line[8:29].strip(): line.split()[0] for line in out.splitlines() if " s  " in line}


def test_a_sound_host_passes_and_nothing_is_left(tmp_path):
    code, out, _ = command("smoke", "--dir", tmp_path)
    assert code == 0, out
    assert list(outcomes(out).items())[-3:] == [
        ("mixed precision", "ok"),
        ("loader", "ok"),
        ("checkpoint", "ok"),
    ]
    assert "the loss fell" in out and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scale", "message"),
    [(1.02, "from the CPU's"), (0, "should have fallen"), (float("nan"), "should have fallen")],
)
def test_a_wrong_gradient_fails(monkeypatch, scale, message):
    backward = torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: backward(loss * scale))
    with pytest.raises(Failed, match=message):
        _train(Problem(), torch.device("cpu"))


def test_a_python_with_no_tensorflow_fails_just_those_checks(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('not here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code, out, _ = command("smoke", "--tensorflow", sys.executable)
    failed = [name for name, outcome in outcomes(out).items() if outcome == "FAILED"]
    assert (code, failed) == (1, ["TensorFlow", "TensorFlow with XLA"])
    assert "ImportError: not here" in out


@pytest.mark.skipif(
    "DLRT_TENSORFLOW" not in os.environ, reason="DLRT_TENSORFLOW names no Python that has it"
)
def test_tensorflow_gives_the_same_losses_with_and_without_xla():
    code, out, _ = command("smoke", "--tensorflow", os.environ["DLRT_TENSORFLOW"])
    assert code == 0 and outcomes(out)["TensorFlow with XLA"] == "ok", out
