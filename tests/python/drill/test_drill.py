import itertools
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlrt._cli import main
from dlrt._drill import report
from dlrt._drill.plan import plan

pytestmark = pytest.mark.slow


@pytest.fixture
def drill(tmp_path, capsys):
    work = tmp_path / "a $(dir) with 'quotes'"
    work.mkdir()
    handler = signal.getsignal(signal.SIGTERM)

    def run(fault, kills=0, notices=1, command=None, options=()):
        command = command or [sys.executable, str(Path(__file__).with_name("script.py"))]
        counts = [f"--kills={kills}", f"--notices={notices}", "--seed=1", f"--dir={work}"]
        code = main(["drill", *counts, *options, "--", *command, "{dir}", fault])
        assert any(work.iterdir()) == (code == 1), "only a failure leaves its evidence"
        return code, "".join(capsys.readouterr())

    yield run
    signal.signal(signal.SIGTERM, handler)


def test_a_sound_script_passes_and_the_costs_are_printed(drill):
    code, output = drill("none", kills=1, notices=1)
    assert code == 0 and "Compared: nested/weight, nested/momentum (2 tensors)" in output
    assert re.search(r"kill +at step +\d+, resumed from +\d+: \d+ step\(s\) lost\n", output)
    assert re.search(r"notice .*: 0 step\(s\) lost; [\d.]+ s from notice to commit", output)
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"


def test_a_script_with_only_the_watcher_and_torch_save_passes(drill):
    code, output = drill("torch.save")
    assert code == 0 and "Compared: final.pt (1 tensors)" in output


@pytest.mark.parametrize(
    ("fault", "counts", "message"),
    [
        (
            "forgetful",
            (0, 1),
            r"does not resume exactly.*weight: 3 of 3 elements differ.*missing from",
        ),
        ("unseeded", (0, 1), r"not repeatable.*not seeded"),
        ("deaf", (0, 1), "only 0 of 1 interruptions happened"),
        ("no watcher", (0, 1), "would not receive a preemption notice"),
        ("never saves", (1, 0), "no resume was tested"),
        ("no model", (0, 1), "holds no model's weights, only nested/count"),
        ("arguments last", (0, 1), r"does not resume exactly.*model\.safetensors"),
        ("none", (40, 0), "do not fit in a run of 40 steps"),
    ],
)
def test_a_fault_fails_with_its_own_diagnosis(drill, fault, counts, message):
    code, output = drill(fault, *counts)
    assert code == 1 and re.search(message, output, re.DOTALL), output


def test_a_script_that_needs_its_disk_fails_when_that_is_lost(drill):
    code, output = drill("{mirror}", options=["--lose-disk"])
    assert code == 1 and "does not resume exactly" in output and "also loses the disk" in output


def test_a_command_that_fails_does_nothing_or_is_missing_is_reported(drill):
    assert drill("", command=["no-such-program"])[0] == 2
    assert (
        "code 3 in the uninterrupted run:\n  | oops"
        in drill("", command=["sh", "-c", "echo oops; exit 3"])[1]
    )
    assert "did not report any steps" in drill("", command=["true"])[1]


def test_a_command_with_no_place_for_the_directory_is_refused(drill, capsys):
    with pytest.raises(SystemExit):
        main(["drill", "--", "true"])
    assert "put {dir} in the command" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["drill", "--lose-disk", "--", "true", "{dir}"])
    assert "put {mirror} in the command" in capsys.readouterr().err


@given(
    kills=st.integers(0, 9), notices=st.integers(1, 9), spare=st.integers(1, 50), seed=st.integers()
)
def test_a_plan_leaves_each_life_a_step_of_its_own(kills, notices, spare, seed):
    steps = kills + notices + spare
    moments = plan(steps, kills, notices, seed)
    assert sorted(moment.kind for moment in moments) == ["kill"] * kills + ["notice"] * notices
    assert all(1 <= moment.step <= moment.ceiling < steps for moment in moments)
    assert all(a.ceiling < b.step for a, b in itertools.pairwise(moments))


def test_the_usual_causes_name_a_batch_fetched_ahead_and_enumerate():
    said = str(report.difference(["state/model/weight differs"], []))
    assert "fetched ahead" in said and "enumerate(loader)" in said
