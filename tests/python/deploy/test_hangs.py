import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from _dlrt_tools import hangs
from helpers import command
from installing import attempt
from launching import NO_DNS, as_programs, environment, torchrun
from made_up_aws import DLRT

SCRIPT = Path(__file__).with_name("hanging.py")
slow = pytest.mark.slow


def watched(*command, restarts=0, timeout=2):
    return DLRT, "run", "--hang-timeout", timeout, "--restarts", restarts, "--", *command


@slow
def test_a_stuck_rank_is_named_with_every_stack_and_the_job_ends_on_the_same_bits(tmp_path):
    hung, straight = tmp_path / "hung", tmp_path / "straight"
    job = watched(*torchrun(2), SCRIPT, hung, "stuck_holding_the_gil", restarts=1)
    result = attempt(*job, **NO_DNS)
    assert result.returncode == 0, result.stdout
    first, second = result.stdout.split("Rank 0, after 4 step(s)")[1].split("Rank 1, after 4")
    assert "in backward" in first and "in stuck_holding_the_gil" in second
    assert "The job waits for rank 1" in second and "starting the job again (1 of 1)" in second
    assert as_programs(2, sys.executable, SCRIPT, straight, "none")[0] == [0, 0]
    assert command("diff", hung, straight)[0] == 0


@slow
def test_with_no_restart_left_a_hang_has_its_own_code_and_shows_a_loaders_worker(run):
    result = attempt(*watched(sys.executable, SCRIPT, run, "stuck_in_loader"))
    assert result.returncode == 124
    assert "in __getitem__" in result.stdout.split("Its child")[1]


@slow
def test_evaluation_compilation_and_a_slow_save_are_no_hangs(run):
    result = attempt(*watched(sys.executable, SCRIPT, run, "long_work"))
    assert result.returncode == 0 and "now" in result.stdout, result.stdout


@slow
def test_a_node_that_waits_for_another_nodes_evaluation_has_not_hung(run):
    codes, said = as_programs(2, *watched(sys.executable, SCRIPT, run, "plain_evaluation"))
    assert codes == [0, 0], said


@slow
def test_every_node_ends_as_hung_and_names_a_frozen_rank_elsewhere(run):
    codes, said = as_programs(2, *watched(sys.executable, SCRIPT, run, "stopped", timeout=6))
    assert codes == [124, 124], said
    assert "The job waits for rank 1" in said[0] and "is stopped by a signal" in said[1]


@slow
def test_a_hang_that_a_collective_times_out_on_first_is_still_a_hang(run):
    job = watched(*torchrun(2), SCRIPT, run, "stuck_in_sleep", timeout=9)
    result = attempt(*job, PATIENCE=6, TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1, **NO_DNS)
    assert result.returncode == 124 and "in stuck_in_sleep" in result.stdout, result.stdout


@slow
def test_a_stuck_job_that_was_told_to_stop_is_killed_and_not_started_again(run):
    code = "from _dlrt_tools import main, supervisor as s; s.SECONDS_TO_SAVE = 1; exit(main.main())"
    words = [sys.executable, "-c", code, "run", "--", sys.executable, SCRIPT, run, "stuck_in_sleep"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"now\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 75


@slow
def test_a_steadily_slower_rank_is_named(run):
    words = list(map(str, [DLRT, "run", "--", *torchrun(2), SCRIPT, run, "straggle"]))
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            lines = (line for _, line in zip(range(5000), process.stderr, strict=False))
            assert "rank 1" in next(line for line in lines if "steadily slower" in line)
        finally:
            process.terminate()
            process.stderr.read()


def test_a_command_that_does_not_use_dlrt_is_not_watched():
    assert attempt(*watched("sleep", "0.6", timeout=0.1)).returncode == 0


@pytest.mark.parametrize(
    ("timeout", "is_long_work", "limit"),
    [(1800, False, 1800), (1800, True, 7200), (5, True, 120), (0, False, None)],
)
def test_long_work_has_a_longer_limit(tmp_path, monkeypatch, timeout, is_long_work, limit):
    now = 0
    monkeypatch.setattr(hangs.time, "monotonic", lambda: now)
    status = dict(rank=0, size=1, step=1, collectives=0, beats=1, behind="", long_work=is_long_work)
    (tmp_path / f"{os.getpid()}.json").write_text(json.dumps(status))
    detector = hangs.HangDetector(tmp_path, timeout)
    while now < 8000 and not detector.check():
        now += 2
    assert now == (limit + 2 if limit else 8000)


def test_time_for_which_the_supervisor_was_suspended_is_no_silence(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(hangs.time, "monotonic", lambda: now)
    status = dict(rank=0, size=1, step=1, collectives=0, beats=1, behind="", long_work=False)
    (tmp_path / f"{os.getpid()}.json").write_text(json.dumps(status))
    detector = hangs.HangDetector(tmp_path, 1800)
    assert detector.check() is None
    now = 10_000
    assert detector.check() is None
