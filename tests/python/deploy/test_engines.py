"""Runs the commands in deploy/'s files for SLURM, Kubernetes and SkyPilot, without the engines."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from dlrt.testing import MetadataServer
from helpers import ROOT, assert_same, eventually
from launching import as_programs, environment, free_port
from made_up_aws import DLRT

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("two_nodes.py")
BATCH_SCRIPT = ROOT / "deploy/train.sbatch"
JOBS = ["job.yaml", "indexed-job.yaml"]

# Starts two tasks and, like srun, exits with the higher of their codes.
SRUN = """
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.1 SLURM_LOCALID=0
SLURM_PROCID=0 "$@" & first=$!
SLURM_PROCID=1 "$@" & echo $! >second-task
wait $first; a=$?
wait $!; b=$?
exit $((a > b ? a : b))
"""


def read(name):
    return list(yaml.safe_load_all((ROOT / "deploy" / name).read_text()))


def container(name):
    return read(name)[-1]["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    codes, logs = as_programs(2, "env", "-C", folder, sys.executable, SCRIPT, "--checkpoints=run")
    assert codes == [0, 0], logs
    return torch.load(folder / "result-0.pt")[1]


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives what starts a command in a folder that has train.py, with stand-ins for SLURM."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(SCRIPT, "train.py")
    for name, body in (("srun", SRUN), ("scontrol", 'echo "$@" >>scontrol.log')):
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    path = os.pathsep.join(map(str, [tmp_path, DLRT.parent, os.environ["PATH"]]))

    def kill(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    with contextlib.ExitStack() as stack:

        def start(*command, **variables):
            own = environment() | {"PATH": path} | variables
            process = subprocess.Popen(command, env=own, start_new_session=True)
            stack.callback(kill, process)
            return process

        yield start


def wait_for_training():
    eventually(Path("training").exists, seconds=60)


def exit_codes(processes):
    return [process.wait(60) for process in processes]


def assert_resumed_exactly(straight):
    for rank in range(2):
        first_step, weights = torch.load(f"result-{rank}.pt")
        assert 3 < first_step < 200
        assert_same(weights, straight)


def edit(text, replacements):
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


def sbatch(start, *command, **variables):
    """Returns what waits for the exit code, and says whether the job was queued again."""
    log = Path("scontrol.log")
    log.write_text("")
    job = start(BATCH_SCRIPT, *command, SLURM_JOB_ID="7", **variables)
    return lambda: (job.wait(60), {"": False, "requeue 7\n": True}[log.read_text()])


def test_slurm_resumes_two_nodes_after_a_signal_to_one(start, straight):
    command = "python", "train.py", "--checkpoints=run"
    ending = sbatch(start, *command, MASTER_PORT=str(free_port()), SLOW="1")
    wait_for_training()
    os.kill(int(Path("second-task").read_text()), signal.SIGUSR1)
    assert ending() == (75, True)
    assert sbatch(start, *command, MASTER_PORT=str(free_port()))() == (0, False)
    assert_resumed_exactly(straight)


def test_slurm_retries_three_hangs_or_failures_and_does_not_count_preemptions(start):
    for code in (124, 75, 1, 75, 137, 75):
        assert sbatch(start, "sh", "-c", f"exit {code}")() == (code, True)
    assert sbatch(start, "sh", "-c", "exit 124")() == (124, False)
    assert not list(Path().glob("slurm-*"))


def test_slurm_does_not_retry_a_failure_that_it_cannot_count(start):
    Path("slurm-7.failures").mkdir()
    assert sbatch(start, "false")() == (1, False)


def test_the_indexed_job_resumes_on_new_disks_after_one_pod_is_drained(start, straight):
    train = container("indexed-job.yaml")

    def pods(job, **variables):
        variables |= {entry["name"]: entry["value"] for entry in train["env"]}
        port = free_port()
        for index in range(2):
            replacements = {
                "$(JOB_COMPLETION_INDEX)": index,
                "--nproc-per-node=8": "--nproc-per-node=1",
                "train-0.train": "127.0.0.1",
                "29500": port,
                "/scratch/run": f"disk-{job}-{index}",
                "s3://BUCKET/runs/a": "mirror",
            }
            args = edit("\n".join(train["args"]), replacements).split("\n")
            yield start(*train["command"], *args, **variables)

    first = list(pods(1, SLOW="1"))
    wait_for_training()
    first[0].terminate()  # Its torchrun holds the store that the other pod uses.
    assert exit_codes(first) == [75, 75]
    assert exit_codes(list(pods(2))) == [0, 0]
    assert_resumed_exactly(straight)


def test_the_indexed_jobs_names_and_sizes_agree():
    service, job = read("indexed-job.yaml")
    spec, name = job["spec"], job["metadata"]["name"]
    subdomain = spec["template"]["spec"]["subdomain"]
    assert service["metadata"]["name"] == subdomain
    assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": name}
    assert spec["parallelism"] == spec["completions"]
    train = container("indexed-job.yaml")
    assert set(train["args"]) >= {
        f"--master-addr={name}-0.{subdomain}",
        f"--master-port={train['ports'][0]['containerPort']}",
        f"--nnodes={spec['completions']}",
        f"--nproc-per-node={train['resources']['limits']['nvidia.com/gpu']}",
    }


def uses_a_retry(name, code, disrupted):
    """Applies a Job's podFailurePolicy as the Job controller does."""
    for rule in read(name)[-1]["spec"]["podFailurePolicy"]["rules"]:
        if code in rule["onExitCodes"]["values"] if "onExitCodes" in rule else disrupted:
            return rule["action"] != "Ignore"
    return True


@pytest.mark.parametrize("name", JOBS)
def test_a_job_counts_all_but_a_preemption_and_a_lost_node(name):
    assert not uses_a_retry(name, 75, disrupted=False)
    assert not uses_a_retry(name, 75, disrupted=True)
    assert not uses_a_retry(name, None, disrupted=True)
    assert uses_a_retry(name, 137, disrupted=True)
    assert all(uses_a_retry(name, code, disrupted=False) for code in (1, 124, 137))
    resources = container(name)["resources"]
    assert resources["requests"] == resources["limits"]
    assert {"cpu", "memory", "ephemeral-storage"} < set(resources["requests"])


@pytest.mark.parametrize("name", JOBS)
def test_a_pod_passes_on_a_failure_but_does_not_exit_before_an_evictions_kill(start, name):
    command = container(name)["command"]
    assert start(*command, "sh", "-c", "exit 3").wait(60) == 3
    pod = start(*command, "sh", "-c", "touch training; exec sleep 100")
    wait_for_training()
    pod.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        pod.wait(2)


def test_skypilot_resumes_on_new_disks_after_a_spot_notice_to_one_node(start, straight):
    (task,) = read("skypilot.yaml")

    def nodes(job, variables):
        replacements = {
            "/opt/pytorch/bin": DLRT.parent,
            "29500": free_port(),
            "s3://BUCKET/runs/a": "mirror",
        }
        for rank in range(task["num_nodes"]):
            yield start(
                "bash",
                "-c",
                edit(task["run"], replacements | {"$HOME": f"disk-{job}-{rank}"}),
                SKYPILOT_NUM_NODES=str(task["num_nodes"]),
                SKYPILOT_NUM_GPUS_PER_NODE="1",
                SKYPILOT_NODE_RANK=str(rank),
                SKYPILOT_NODE_IPS="127.0.0.1\n127.0.0.2",
                **variables[rank],
            )

    with MetadataServer() as server:
        first = list(nodes(1, [{"SLOW": "1", "MOCK_METADATA": server.endpoint}, {"SLOW": "1"}]))
        wait_for_training()
        server.interrupt()
        assert exit_codes(first) == [75, 75]
    assert task["resources"]["job_recovery"]["recover_on_exit_codes"] == [75]
    assert exit_codes(list(nodes(2, [{}, {}]))) == [0, 0]
    assert_resumed_exactly(straight)
