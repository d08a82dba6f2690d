import contextlib
import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import example_data
from _dlrt_tools.arguments import Refusal
from _dlrt_tools.aws.jobs import Job
from helpers import ROOT, command, eventually
from made_up_aws import DLRT

pytestmark = pytest.mark.slow


class Stack:
    """deploy/queue.yaml as moto makes it, with two tries and a short visibility timeout."""

    def __init__(self, aws, folder, started):
        self.sqs, self.s3, self.name = aws("sqs"), aws("s3"), f"q{uuid.uuid4().hex}"
        self.folder, self.started = folder, started
        subnet, stacks = aws("ec2").describe_subnets()["Subnets"][0], aws("cloudformation")
        given = dict(
            ImageId="ami-00000008", VpcId=subnet["VpcId"], Subnets=subnet["SubnetId"], Tries="2"
        )
        stacks.create_stack(
            StackName=self.name,
            TemplateBody=(ROOT / "deploy/queue.yaml").read_text(),
            Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in given.items()],
            Capabilities=["CAPABILITY_IAM"],
        )
        (made,) = stacks.describe_stacks(StackName=self.name)["Stacks"]
        self.made = {each["OutputKey"]: each["OutputValue"] for each in made["Outputs"]}
        self.url, self.dead, self.bucket = map(self.made.get, ("Queue", "DeadLetters", "Bucket"))
        self.sqs.set_queue_attributes(QueueUrl=self.url, Attributes={"VisibilityTimeout": "8"})

    def submit(self, *words):
        code, out, errors = command("aws", "submit", "--queue", f"{self.name}.fifo", "--", *words)
        assert code == 0, errors
        return out.strip()

    def send(self, body, group):
        self.sqs.send_message(
            QueueUrl=self.url,
            MessageBody=body,
            MessageGroupId=group,
            MessageDeduplicationId=uuid.uuid4().hex,
        )

    def worker(self, *options, disk="disk", notices=None):
        (self.folder / disk).mkdir(exist_ok=True)
        words = [DLRT, "aws", "worker", "--queue", self.url, "--dir", self.folder / disk]
        words += ["--records", f"s3://{self.bucket}/jobs", *map(str, options)]
        variables = dict(os.environ)
        if notices:
            variables["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = notices.endpoint
            del variables["AWS_EC2_METADATA_DISABLED"]
        process = self.started.enter_context(
            subprocess.Popen(words, env=variables, stderr=subprocess.PIPE, text=True)
        )
        self.started.callback(process.terminate)
        return process

    def counts(self):
        """The messages in the queue, and in the dead-letter queue."""
        names = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
        replies = (
            self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=names)
            for url in (self.url, self.dead)
        )
        return tuple(sum(map(int, reply["Attributes"].values())) for reply in replies)

    def keys(self, prefix):
        return [
            each["Key"]
            for each in self.s3.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get(
                "Contents", []
            )
        ]

    def outputs(self, job):
        return [
            self.s3.get_object(Bucket=self.bucket, Key=key)["Body"].read()
            for key in self.keys(f"jobs/{job}/output")
        ]


@pytest.fixture
def stack(aws, tmp_path):
    with contextlib.ExitStack() as started:
        yield Stack(aws, tmp_path, started)


def ended(worker, code=0):
    said = worker.communicate(timeout=240)[1]
    assert worker.returncode == code, said
    return said


def test_mnist_survives_a_notice_and_a_lost_disk_on_the_same_bits(stack, server, tmp_path):
    train = sys.executable, ROOT / "examples/mnist.py", example_data.mnist(tmp_path)
    mirror = f"s3://{stack.bucket}/runs/a"
    job = stack.submit(*train, "--checkpoints", "run", "--mirror", mirror)
    first = stack.worker(notices=server)
    eventually(lambda: list(tmp_path.glob(f"disk/{job}/run/step-*")), 120)
    server.interrupt()
    assert "was returned to the queue" in ended(first, 75)
    stopped = json.loads((tmp_path / "disk" / job / "run/status.json").read_text())
    assert stopped["status"] == "preempted" and 0 < stopped["step"] < 750
    shutil.rmtree(tmp_path / "disk")

    second = stack.worker("--idle", 0, disk="new")
    subprocess.run([*train, "--checkpoints", tmp_path / "straight"], check=True)
    assert f"{job} finished" in ended(second)
    assert stack.counts() == (0, 0)
    assert command("diff", mirror, tmp_path / "straight")[0] == 0
    assert b"accuracy 9" in stack.outputs(job)[-1]
    # It went on from the mirror, and did not start again.
    log = (tmp_path / "new" / job / "run/meter.jsonl").read_text()
    assert [
        line["after_step"]
        for line in map(json.loads, log.splitlines())
        if line.get("event") == "start"
    ] == [0, stopped["step"]]


def test_jobs_that_always_fail_reach_the_dead_letter_queue_and_hold_up_no_other(stack, tmp_path):
    failing = stack.submit("sh", "-c", "echo it broke; exit 3")
    absent = stack.submit("no-such-program")
    stack.send("not a job", "x")
    good = stack.submit("true")
    said = ended(stack.worker("--idle", 2, "--discard"))
    assert said.count(f"{failing} failed with code 3") == 2 and f"{good} finished" in said
    assert "this message is not a job" in said
    assert stack.counts() == (0, 3) and not list((tmp_path / "disk").iterdir())
    assert stack.outputs(failing) == [b"it broke\n"] * 2
    assert b"cannot start no-such-program" in stack.outputs(absent)[0]


def test_the_log_shows_no_arguments_value(stack):
    good = stack.submit("env", "TOKEN=hush", "true", "--token=hush", "hush")
    absent = stack.submit("TOKEN=hush", "true")
    stack.send('{"command": ["hush"]}', "x")
    said = ended(stack.worker("--idle", 2))
    assert f"{good} starts: env, with 4 argument(s)" in said and "not a job" in said
    assert "hush" not in said and b"hush" not in b"".join(stack.outputs(absent))


def test_preemptions_use_up_no_tries_and_arguments_arrive_as_typed(stack):
    words = [
        "a b",
        "'",
        '"',
        "$(touch no)",
        "`x`",
        "",
        "--",
        "--queue",
        "é\n",
        os.fsdecode(b"\xff"),
    ]
    script = 'echo >>lives; [ "$(wc -l <lives)" -gt 3 ] || exit 75; printf "%s|" "$@"'
    job = stack.submit("sh", "-c", script, "sh", *words)
    said = ended(stack.worker("--idle", 0))
    assert said.count("was returned to the queue") == 3 and stack.counts() == (0, 0)
    assert stack.outputs(job)[-1] == os.fsencode("|".join([*words, ""]))


def test_a_job_that_only_ever_says_it_was_preempted_fails_in_the_end(stack):
    stack.send(
        json.dumps({"dlrt_job": 1, "id": "a", "command": ["sh", "-c", "exit 75"], "own_stops": 19}),
        "a",
    )
    assert ended(stack.worker("--idle", 2)).count("was returned to the queue") == 1
    assert stack.counts() == (0, 1)


def test_a_message_delivered_twice_runs_once_even_past_the_visibility_timeout(stack, tmp_path):
    words = ["sh", "-c", 'echo ran >>"$0"; sleep 10', str(tmp_path / "runs")]
    for _ in range(2):
        stack.send(json.dumps({"dlrt_job": 1, "id": "twice", "command": words}), "twice")
    workers = [stack.worker(disk=disk) for disk in "ab"]
    eventually(lambda: stack.counts() == (0, 0), 120)
    for worker in workers:
        worker.terminate()
    assert "twice has finished already" in "".join(ended(worker, 75) for worker in workers)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_an_instance_is_protected_during_a_job_and_a_signal_hands_the_job_back(
    stack, aws, tmp_path
):
    scaling, name = aws("autoscaling"), stack.name
    scaling.set_desired_capacity(AutoScalingGroupName=name, DesiredCapacity=1)

    def instance():
        return scaling.describe_auto_scaling_groups(AutoScalingGroupNames=[name])[
            "AutoScalingGroups"
        ][0]["Instances"][0]

    worker = stack.worker("--protect", name, instance()["InstanceId"])
    stack.submit("sh", "-c", 'until [ -e "$0" ]; do sleep 0.1; done', tmp_path / "go")
    eventually(lambda: instance()["ProtectedFromScaleIn"], 60)
    (tmp_path / "go").touch()
    eventually(lambda: not instance()["ProtectedFromScaleIn"])

    stack.submit("sh", "-c", 'touch "$0"; sleep 1000', tmp_path / "began")
    eventually((tmp_path / "began").exists)
    worker.terminate()
    assert "was returned to the queue" in ended(worker, 75)
    (message,) = stack.sqs.receive_message(QueueUrl=stack.url, MessageSystemAttributeNames=["All"])[
        "Messages"
    ]
    assert message["Attributes"]["ApproximateReceiveCount"] == "1" and stack.counts() == (1, 0)


def test_a_job_is_stopped_when_its_message_cannot_be_kept_hidden(stack, tmp_path):
    stack.submit("sh", "-c", 'touch "$0"; sleep 1000', tmp_path / "began")
    worker = stack.worker()
    eventually((tmp_path / "began").exists, 60)
    stack.sqs.delete_queue(QueueUrl=stack.url)
    said = ended(worker, 2)
    assert "was stopped, because its message's visibility timeout could not be extended" in said
    assert said.endswith("which is the CloudFormation stack's name followed by .fifo.\n")


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ('touch "$DLRT_STOP_MARK"; sleep 1000', "was returned to the queue"),
        ("sleep 1000", "having saved nothing"),
    ],
)
def test_a_job_takes_a_new_turn_before_sqs_ends_its_first_only_if_it_saves(stack, script, outcome):
    stack.submit("sh", "-c", script)
    code = "from _dlrt_tools import aws, main; aws.worker._LONGEST_TURN = 1; main.main()"
    words = [
        sys.executable,
        "-c",
        code,
        "aws",
        "worker",
        "--queue",
        stack.url,
        "--dir",
        stack.folder,
    ]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as worker:
        said = [worker.stderr.readline() for _ in range(2)]
        worker.terminate()
    assert outcome in said[1]


def test_a_command_that_is_too_long_is_refused(stack):
    code, _, errors = command("aws", "submit", "--queue", stack.url, "--", "x" * 300_000)
    assert code == 2 and "Put it in a script" in errors and stack.counts() == (0, 0)


JSON = st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4)


@given(
    id=JSON | st.sampled_from(["a", "../a", "a/b", "."]), words=JSON | st.just(["x"]), stops=JSON
)
def test_any_message_is_a_job_that_stays_in_its_folder_or_is_refused(id, words, stops):
    with contextlib.suppress(Refusal):
        job = Job.parse(json.dumps({"dlrt_job": 1, "id": id, "command": words, "own_stops": stops}))
        assert Path("/a", job.id).resolve().parent == Path("/a")
        assert job.command and all(type(word) is str for word in job.command)
