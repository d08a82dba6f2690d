import io
import json
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest

from _dlrt_tools.aws.account import Account
from _dlrt_tools.aws.job_files import JobFiles
from _dlrt_tools.aws.jobs import Job
from _dlrt_tools.aws.records import Records
from helpers import command
from made_up_aws import DLRT
from made_up_cloud import Cloud

pytestmark = pytest.mark.slow


@pytest.fixture
def cloud(aws, tmp_path, monkeypatch):
    with Cloud(aws, tmp_path, monkeypatch) as made:
        yield made


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    shutil.copy(Path(__file__).with_name("unattended.py"), folder / "train.py")
    return folder


def logs(cloud, *words):
    words = [DLRT, "aws", "logs", "--stack", cloud.name, *words]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def alarms(cloud):
    stack = [{"Name": "Stack", "Value": cloud.name}]
    found = cloud.aws("cloudwatch").list_metrics(Namespace="dlrt", Dimensions=stack)
    return {each["MetricName"] for each in found["Metrics"]}


def test_a_job_outlasts_a_notice_a_vanished_worker_and_a_hang_on_the_same_bits(
    cloud, project, tmp_path, moto_folder
):
    cloud.up("--tries", 2)
    (plans := tmp_path / "plans").mkdir()
    for step, kind in ((10, "notice"), (22, "vanish"), (30, "hang")):
        (plans / str(step)).write_text(kind)
    (moto_folder / "calls.jsonl").write_text("")
    assert cloud.until(lambda: True) and not cloud.instances()
    job = cloud.submit("--code", project, "--hang-timeout", 3, "--", "python", "train.py", plans)

    cloud.until(lambda: not (plans / "10").exists())
    (first,) = cloud.instances()
    cloud.hosts[first].metadata.interrupt()
    assert cloud.hosts[first].worker.wait(60) == 75
    cloud.lose(first)
    cloud.until(lambda: not (plans / "22").exists() and cloud.job(job)["step"] == 22)
    cloud.lose(*cloud.instances())
    cloud.until(lambda: not cloud.instances() and cloud.job(job)["status"] == "finished")

    followed = logs(cloud, "--follow", job[-8:])
    assert followed.returncode == 0 and "--- attempt 4" in followed.stderr
    assert "Rank 0, after 30 step(s)" in followed.stdout and followed.stdout.endswith("all done\n")
    assert f"{job} was returned to the queue" in logs(cloud, first).stdout
    listed = cloud.job(job)
    assert listed["attempts"] == 4 and listed["on_demand_cost"] == pytest.approx(
        360 * listed["hours"]
    )
    assert not alarms(cloud)

    roles = {"worker": "Role", "controller": "ControllerRole"}
    calls = {tuple(json.loads(line)) for line in (moto_folder / "calls.jsonl").open()}
    made = [(roles[who], *call) for who, *call in calls if who in roles]
    assert len({action for _, action, _ in made}) > 12
    assert [each for each in made if not cloud.allows(*each)] == []

    cloud.must("down", "--yes")
    assert "no stack" in cloud.dlrt("submit", "--yes", "true")[2]
    assert cloud.job(job)["status"] == "finished"
    assert sorted(cloud.keys(f"jobs/{job}/files/")) == ["model.pt", "starts.txt"]
    assert cloud.read(f"jobs/{job}/files/starts.txt").split()[::2] == [b"0", b"28"]
    subprocess.run([sys.executable, "train.py", plans], cwd=project, check=True)
    assert command("diff", f"{listed['mirror']}/runs/a", project / "runs/a")[0] == 0


def test_nothing_is_made_spent_or_deleted_without_a_yes(cloud, project, monkeypatch):
    def declined(*words, answer=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        code, _, errors = cloud.dlrt(*words)
        assert code == 2 and "nothing was changed" in errors
        return errors

    assert "on demand $360.000 an hour" in declined("up", answer="n\n")
    assert not any(cloud.name in each["Name"] for each in cloud.aws("s3").list_buckets()["Buckets"])
    cloud.up()
    assert "1 file(s)" in declined("submit", "--code", project, "true")
    assert not cloud.keys("jobs/")
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    job = cloud.must("submit", "true").strip()
    assert job in declined("cancel", job) and job in declined("down")
    assert cloud.job(job)["status"] == "waiting"


def test_up_uses_the_newest_dlami_several_types_and_every_zone_that_offers_them(cloud):
    given = cloud.up("--email", "a@example.com").parameters
    assert (given["ImageId"], given["InstanceType3"], given["Threads"]) == (
        "ami-00000004",
        "g6.4xlarge",
        "2",
    )
    assert given["Subnets"].count(",") > 1 and cloud.keys("sources/") == [
        f"{given['Source']}.tar.gz"
    ]
    code, _, plan = cloud.dlrt("up", "--max-workers", 16)
    assert code == 2 and "Update" in plan and "up to 16" in plan and "a@example.com" in plan


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["--type", "g6.xlarge,g5.xlarge"], "only on the same hardware"),
        (["--type", "g6.xlarge,g6.12xlarge"], "g6.12xlarge has 4 x L4"),
        (["--email", "nobody"], "--email takes one address"),
        (["--disk-gb", "1"], "the root volume is too small"),
        (["--max-workers", "33"], "the limits are"),
    ],
)
def test_up_refuses_what_could_not_work(cloud, options, error):
    code, _, errors = cloud.dlrt("up", "--yes", *options)
    assert code == 2 and error in errors


def test_a_cancelled_job_starts_no_worker_and_a_running_one_saves_and_can_be_resumed(
    cloud, project, tmp_path
):
    cloud.up("--max-workers", 1)
    waiting = cloud.submit("true")
    cloud.must("cancel", "--yes", waiting)
    cloud.control()
    assert not cloud.instances() and cloud.job(waiting)["status"] == "cancelled"

    (tmp_path / "10").write_text("notice")
    words = "--code", project, "python", "train.py", tmp_path
    job = cloud.submit(*words)
    cloud.until(lambda: not (tmp_path / "10").exists())
    assert "has not ended" in cloud.dlrt("submit", "--yes", "--resume", job, *words)[2]
    cloud.must("cancel", "--yes", job)
    assert logs(cloud, "--follow").returncode == 1 and cloud.job(job)["status"] == "cancelled"
    again = cloud.submit("--resume", job, *words)
    cloud.until(lambda: cloud.job(again)["status"] == "finished")
    assert cloud.read(f"jobs/{job}/files/starts.txt") == b"0\n11\n" and not alarms(cloud)


def test_a_job_is_stopped_at_its_limit_and_one_that_fails_keeps_its_files_and_both_raise_the_alarm(
    cloud,
):
    cloud.up("--max-workers", 1, "--tries", 2)
    endless = cloud.submit("--max-hours", 0.0001, "sleep", 1000)
    failing = cloud.submit(
        "--", "sh", "-c", 'echo x >>"a b"; echo y >"$(printf \'\\377\')"; exit 3'
    )
    cloud.until(lambda: cloud.job(failing)["status"] == "failed" and not cloud.instances())
    assert (cloud.job(endless)["status"], cloud.job(endless)["attempts"]) == ("out of time", 1)
    assert cloud.read(f"jobs/{failing}/files/a b") == b"x\nx\n"
    assert cloud.read(f"jobs/{failing}/files/\\xff") == b"y\n"
    assert alarms(cloud) == {"Failed"}


def test_a_later_attempt_finds_the_folder_as_the_last_one_left_it(cloud, project):
    first = """
        mkdir -p empty run/.hydra; echo a >run/.hydra/c; echo b >run/.mirror-1; ln -s run link
        echo true >made.sh; chmod +x made.sh; touch -d 2011-01-01 made.sh "$(printf '\\377')"
        rm train.py; echo 1 >>results; exit 1"""
    second = """
        test -d empty && test -f link/.hydra/c && ./made.sh && test -e "$(printf '\\377')" &&
        test "$(date -r made.sh +%Y)" = 2011 && ! test -e train.py -o -e run/.mirror-1 &&
        echo own >config"""
    for name in ("results", "config"):
        (project / name).write_text("0\n")
    cloud.up("--max-workers", 1, "--tries", 2)
    script = f"if test -e made.sh; then {second}; else {first}; fi"
    job = cloud.submit("--code", project, "--", "sh", "-c", script)
    cloud.until(lambda: cloud.job(job)["status"] in ("finished", "failed"))
    assert cloud.job(job)["status"] == "finished"

    (project / "config").write_text("edited\n")
    again = cloud.submit(
        "--code", project, "--resume", job, "--", "sh", "-c", "cat config train.py >>results"
    )
    cloud.until(lambda: cloud.job(again)["status"] == "finished")
    assert cloud.read(f"jobs/{job}/files/results").startswith(b'0\n1\nedited\n"""An ordinary')
    assert cloud.read(f"jobs/{job}/files/config.{job}") == b"own\n"
    assert f"{again} continues {job}" in cloud.must("jobs")


def test_of_a_runs_file_the_newer_copy_comes_back(cloud, tmp_path):
    cloud.up()
    s3, never = cloud.aws("s3"), threading.Event()
    s3.put_object(Bucket=cloud.bucket, Key="jobs/j/files/run/best.pt", Body=b"old")
    time.sleep(1.1)  # S3's times are in seconds.
    s3.put_object(Bucket=cloud.bucket, Key="runs/j/run/dlrt-files/best.pt", Body=b"new")
    job = Job("j", ["true"], mirror=f"s3://{cloud.bucket}/runs/j")
    files = JobFiles(Records(Account(None), f"s3://{cloud.bucket}/jobs"), job, tmp_path, set())
    files.restore(False, never)
    files.upload(never)
    assert (
        (tmp_path / "run/best.pt").read_bytes() == cloud.read("jobs/j/files/run/best.pt") == b"new"
    )


def test_a_jobs_requirements_are_installed_for_it_alone(cloud, project, monkeypatch):
    with zipfile.ZipFile(project / "made_up-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("made_up.py", "import torch, dlrt")
        wheel.writestr(
            "made_up-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: made_up\nVersion: 1\n"
        )
        wheel.writestr("made_up-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("made_up-1.dist-info/RECORD", "")
    (project / "requirements.txt").write_text("--no-index\n--find-links .\ntorch\nmade_up\n")
    cloud.up("--max-workers", 1, "--tries", 1)
    # torchrun is the worker's own program, and starts the worker's own Python.
    good = cloud.submit("--code", project, "--", sys.executable, "-c", "import made_up")
    other = cloud.submit("--", "python", "-c", "import made_up")
    (project / "requirements.txt").write_text("--no-index\ntorch==1.13\n")
    clashing = cloud.submit("--code", project, "true")
    cloud.until(lambda: cloud.job(clashing)["status"] == "failed")
    assert [cloud.job(each)["status"] for each in (good, other)] == ["finished", "failed"]
    assert cloud.read(f"jobs/{good}/installed.txt") == b"made_up==1\n"
    assert "must accept the worker's torch==" in logs(cloud, clashing).stdout


def test_a_worker_whose_disk_fails_hands_its_job_back_and_is_replaced(cloud, tmp_path):
    cloud.up("--tries", 1)
    script = 'test -e "$0" || { touch "$0"; rm -r "$(dirname "$PWD")"; exit 1; }'
    job = cloud.submit("--", "sh", "-c", script, tmp_path / "once")
    (first,) = cloud.until(cloud.instances)
    assert cloud.hosts[first].worker.wait(60) == 2
    assert "marks itself unhealthy: cannot write in" in logs(cloud, first).stdout
    cloud.until(lambda: cloud.job(job)["status"] == "finished")


def test_after_five_broken_workers_none_is_started_until_up_is_run_again(cloud):
    cloud.up()
    job, broken = cloud.submit("true"), set()
    for _ in range(10):
        cloud.control()
        for name in cloud.instances():
            broken.add(name)
            cloud.aws("s3").put_object(
                Bucket=cloud.bucket, Key=f"workers/{name}/status", Body='{"state": "broken"}'
            )
    assert len(broken) == 5 and not cloud.instances() and alarms(cloud) == {"Stuck"}
    assert "5 in a row could not work" in cloud.must("jobs")
    cloud.up().control()
    assert cloud.instances() and cloud.job(job)["status"] == "waiting"


def test_a_job_that_has_waited_a_day_becomes_a_new_message(cloud):
    cloud.up()
    jobs = {cloud.submit("true") for _ in range(3)}
    sqs, memory = cloud.aws("sqs"), json.dumps({"since": {"waiting": 0}})
    old = sqs.receive_message(QueueUrl=cloud.queue, VisibilityTimeout=0)["Messages"][0]
    cloud.aws("s3").put_object(Bucket=cloud.bucket, Key="controller.json", Body=memory)
    cloud.control()
    now = sqs.receive_message(QueueUrl=cloud.queue, MaxNumberOfMessages=10)["Messages"]
    assert sorted(json.loads(each["Body"])["id"] for each in now) == sorted(jobs)
    assert old["MessageId"] not in {each["MessageId"] for each in now}
