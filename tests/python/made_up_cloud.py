"""A stack on moto, on which the controller runs and each instance has a worker."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
import uuid
from fnmatch import fnmatch
from types import SimpleNamespace
from typing import NamedTuple

import boto3

import dlrt
from helpers import ROOT, command, eventually
from made_up_aws import DLRT
from stack_template import RESOURCES, controller


class Host(NamedTuple):
    worker: subprocess.Popen
    metadata: dlrt.testing.MetadataServer


class Cloud(contextlib.ExitStack):
    def __init__(self, aws, folder, monkeypatch):
        super().__init__()
        self.aws, self.folder, self.monkeypatch = aws, folder, monkeypatch
        self.name, self.scaling, self.hosts = f"s{uuid.uuid4().hex[:12]}", aws("autoscaling"), {}
        self._clients = SimpleNamespace(
            client=functools.cache(boto3.Session("controller", "dummy").client)
        )

    def dlrt(self, action, *words):
        return command("aws", action, "--stack", self.name, *words)

    def must(self, action, *words):
        code, out, errors = self.dlrt(action, *words)
        assert code == 0, errors
        return out

    def up(self, *options):
        self.must("up", "--yes", *options)
        (stack,) = self.aws("cloudformation").describe_stacks(StackName=self.name)["Stacks"]
        made = {each["OutputKey"]: each["OutputValue"] for each in stack["Outputs"]}
        self.queue, self.dead, self.bucket = map(made.get, ("Queue", "DeadLetters", "Bucket"))
        self.parameters = {e["ParameterKey"]: e["ParameterValue"] for e in stack["Parameters"]}
        hidden = {"VisibilityTimeout": "8"}
        self.aws("sqs").set_queue_attributes(QueueUrl=self.queue, Attributes=hidden)
        return self

    def submit(self, *words):
        return self.must("submit", "--yes", *words).strip()

    def job(self, name):
        return next(e for e in json.loads(self.must("jobs", "--json"))["jobs"] if e["id"] == name)

    def read(self, key):
        return self.aws("s3").get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def keys(self, prefix):
        found = self.aws("s3").list_objects_v2(Bucket=self.bucket, Prefix=prefix)
        return [each["Key"].removeprefix(prefix) for each in found.get("Contents", [])]

    def instances(self):
        groups = self.scaling.describe_auto_scaling_groups(AutoScalingGroupNames=[self.name])
        return [e["InstanceId"] for g in groups["AutoScalingGroups"] for e in g["Instances"]]

    def control(self):
        """One minute's call of the controller."""
        given = dict(STACK=self.name, QUEUE=self.queue, BUCKET=self.bucket, DEAD_LETTERS=self.dead)
        with self.monkeypatch.context() as patch:
            for name, value in (given | {"ON_DEMAND_AFTER": "0"}).items():
                patch.setenv(name, value)
            patch.setattr(controller, "boto3", self._clients)
            controller.handler(None, None)

    def until(self, condition, seconds=120):
        """Runs the cloud until the condition holds."""

        def tick():
            self.control()
            live = self.instances()
            for name in live:
                self.hosts[name] = self.hosts.get(name) or self.boot(name)
            for name in self.hosts.keys() - set(live):
                self.hosts[name].worker.terminate()
            time.sleep(0.3)
            return condition()

        return eventually(tick, seconds)

    def boot(self, name):
        """Starts the unit's own command, on a disk of its own."""
        (disk := self.folder / name).mkdir(exist_ok=True)
        unit = (ROOT / "deploy/dlrt-worker.service").read_text().replace("\\\n", "")
        line = re.search("(?m)^ExecStart=(.*)", unit)[1].replace("/opt/dlami/nvme/jobs", str(disk))
        urls = {"RECORDS": f"s3://{self.bucket}/jobs", "REPORTS": f"s3://{self.bucket}/workers"}
        settings = {"QUEUE": self.queue, "GROUP": self.name, "INSTANCE": name} | urls
        words = shlex.split(re.sub(r"\$\{(\w+)\}", lambda found: settings[found[1]], line))
        metadata = self.enter_context(dlrt.testing.MetadataServer())
        variables = os.environ | {
            "AWS_ACCESS_KEY_ID": "worker",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": metadata.endpoint,
            "PATH": f"{DLRT.parent}{os.pathsep}{os.environ['PATH']}",
        }
        del variables["AWS_EC2_METADATA_DISABLED"]
        worker = subprocess.Popen([DLRT, *words[1:]], env=variables, start_new_session=True)
        self.callback(self._kill, worker)
        return Host(worker, metadata)

    def _kill(self, worker):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()

    def lose(self, name):
        """The instance is gone, with its disk."""
        self._kill(self.hosts.pop(name).worker)
        shutil.rmtree(self.folder / name)
        self.scaling.terminate_instance_in_auto_scaling_group(
            InstanceId=name, ShouldDecrementDesiredCapacity=False
        )

    def allows(self, role, action, resource):
        """By the template's policy. Only S3's and SQS's resources are told apart."""
        policy = RESOURCES[role]["Properties"]["Policies"][0]["PolicyDocument"]
        queues = {"Queue.Arn": self.queue, "DeadLetters.Arn": self.dead}

        def covers(given):
            if action.startswith("s3:"):
                arn = given["Sub"][0].replace("${Name}", self.bucket)
                return fnmatch(resource, arn.partition(":::")[2])
            return not action.startswith("sqs:") or queues[given["GetAtt"]] == resource

        def listed(value):
            return value if isinstance(value, list) else [value]

        return any(
            action in listed(each["Action"]) and any(map(covers, listed(each["Resource"])))
            for each in policy["Statement"]
        )
