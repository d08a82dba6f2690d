import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import status
from installing import attempt
from launching import NO_DNS, torchrun
from made_up_aws import DLRT

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("script.py")


def dlrt_run(*command):
    return attempt(DLRT, "run", "--", *command, **NO_DNS)


@pytest.mark.parametrize(
    ("script", "code"), [("exit 0", 0), ("exit 3", 3), ("exit 75", 75), ("kill -9 $$", 137)]
)
def test_the_commands_own_code_is_passed_on(script, code):
    assert dlrt_run("sh", "-c", script).returncode == code


def test_arguments_arrive_as_typed():
    words = ["a b", "'", '"', "$(echo no)", "", "--", "-h", "*"]
    assert dlrt_run("printf", "%s\\n", *words).stdout.split("\n") == [*words, ""]


def test_a_command_that_does_not_exist_is_named():
    result = dlrt_run("no-such")
    assert result.returncode == 2 and "cannot start no-such: No such file" in result.stdout


@pytest.mark.parametrize(
    "words",
    [
        ["--", "TOKEN=hush", "true"],
        ["--", "train --token hush"],
        ["--", "no-such", "hush"],
        ["true", "--token=hush"],
        ["true", "--token", "hush"],
        ["true", "-phush"],
        ["true", "--help=hush"],
    ],
    ids=" ".join,
)
def test_an_error_shows_no_value(words):
    result = attempt(DLRT, "run", *words)
    assert result.returncode == 2 and "hush" not in result.stdout


def test_a_preemption_shows_through_torchrun(run):
    result = dlrt_run(*torchrun(2), SCRIPT, run, "trigger")
    assert (result.returncode, status(run)) == (75, "preempted"), result.stdout


def test_a_failure_after_torchrun_has_restarted_a_preempted_run_is_a_failure(run):
    result = dlrt_run(*torchrun(1, "--max-restarts=1"), SCRIPT, run, "restarted")
    assert (result.returncode, status(run)) == (1, "preempted"), result.stdout


def test_a_preemption_shows_when_a_script_with_only_a_watcher_hides_it():
    code = "import dlrt\ntry: dlrt.SpotWatcher().exit()\nexcept dlrt.Preempted: pass"
    assert dlrt_run(sys.executable, "-c", code).returncode == 75


def signalled(number, *command):
    with subprocess.Popen([DLRT, "run", "--", *command], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"training\n"
        process.send_signal(number)
        return process.wait(60)


def test_a_signal_reaches_a_script_behind_a_shell_and_spares_its_workers(run):
    script = shlex.join(map(str, [sys.executable, SCRIPT, run, "wait"]))
    assert signalled(signal.SIGTERM, "sh", "-c", f"{script}; echo never") == 75
    assert status(run) == "preempted"


def test_a_command_that_is_stopped_before_it_has_a_watcher_was_preempted_too():
    assert signalled(signal.SIGUSR1, "sh", "-c", "echo training; exec sleep 100") == 75


def test_nothing_that_the_command_started_outlives_it():
    result = dlrt_run("sh", "-c", "setsid sleep 1000 & echo $!")
    assert result.returncode == 0 and not Path("/proc", result.stdout.strip()).exists()
