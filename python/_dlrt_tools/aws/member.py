"""A worker's instance in an Auto Scaling group, which the stack's controller watches."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from _dlrt_tools.aws import journal
from _dlrt_tools.aws.account import Account
from _dlrt_tools.aws.journal import or_warn
from _dlrt_tools.aws.prefix import Prefix
from _dlrt_tools.aws.prices import spot_prices

_USE_EVERY_GPU = """
import torch
assert torch.cuda.device_count() == {0}, f"torch sees {{torch.cuda.device_count()}} of {0} GPUs"
for index in range({0}):
    torch.ones(1, device=index).add(1).item()
"""
_SECONDS_TO_CHECK = 240


def find_fault(folder: Path, root: Path = Path("/")) -> str | None:
    """Why no job could run on this host, if so."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return f"cannot write in {folder}: {error.strerror}"
    gpus = sum(
        (each / "vendor").read_text().strip() == "0x10de"
        and (each / "class").read_text().startswith("0x03")
        for each in root.glob("sys/bus/pci/devices/*")
    )
    if gpus == 0:
        return None
    # It is not waited for after a time-out, since a process in a stuck driver never ends.
    command = [sys.executable, "-c", _USE_EVERY_GPU.format(gpus)]
    check = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace")
    try:
        errors = check.communicate(timeout=_SECONDS_TO_CHECK)[1]
    except subprocess.TimeoutExpired:
        check.kill()
        return f"a GPU has not answered in {_SECONDS_TO_CHECK} s"
    return f"a GPU does not work: {errors.strip()[-1000:]}" if check.returncode else None


class Member:
    """Thread safe. AWS's errors are only logged."""

    def __init__(self, account: Account, group: str, instance: str, reports: str | None) -> None:
        self._group, self._instance = group, instance
        self._scaling, self._ec2 = account.client("autoscaling"), account.client("ec2")
        self._reports = Prefix(account, f"{reports.rstrip('/')}/{instance}") if reports else None
        self._lock = threading.Lock()
        self._is_protected: bool | None = None
        self._state = "idle"
        self._worked_at = time.time()  # Until now, it was booting and installing.
        self._last_line: str | None = None

    def update(self, state: str | None = None, *, is_at_risk: bool = False) -> None:
        """Auto Scaling replaces an instance that is at risk only if it is not protected."""
        with self._lock:
            if "busy" in (self._state, state):
                self._worked_at = time.time()
            self._state = state or self._state
            self._protect(self._state == "busy" and not is_at_risk)
            self._report()

    def _protect(self, wanted: bool) -> None:
        if self._is_protected == wanted:
            return
        with or_warn("cannot set scale-in protection, and will try again"):
            self._scaling.set_instance_protection(
                AutoScalingGroupName=self._group,
                InstanceIds=[self._instance],
                ProtectedFromScaleIn=wanted,
            )
            self._is_protected = wanted

    def _report(self) -> None:
        if self._reports is None:
            return
        with or_warn("cannot report to the stack"):
            status = {"state": self._state, "worked_at": self._worked_at}
            self._reports.put("status", json.dumps(status))
            if (lines := list(journal.lines)) and lines[-1] is not self._last_line:
                self._reports.put("worker.log", "".join(lines).encode(errors="replace"))
                self._last_line = lines[-1]

    def resign(self, why: str) -> None:
        journal.say(f"this instance cannot work, and marks itself unhealthy: {why}")
        self.update("broken")
        with or_warn("cannot mark the instance unhealthy"):
            self._scaling.set_instance_health(
                InstanceId=self._instance, HealthStatus="Unhealthy", ShouldRespectGracePeriod=False
            )

    def facts(self) -> dict[str, Any]:
        """For an `AttemptRecord`."""
        facts: dict[str, Any] = {"instance": self._instance}
        with or_warn("cannot look up the instance's price"):
            reply = self._ec2.describe_instances(InstanceIds=[self._instance])
            (found,) = reply["Reservations"][0]["Instances"]
            kind, zone = found["InstanceType"], found["Placement"]["AvailabilityZone"]
            facts |= {"instance_type": kind, "is_spot": found.get("InstanceLifecycle") == "spot"}
            if facts["is_spot"]:
                facts["spot_price"] = spot_prices(self._ec2, [kind]).get((kind, zone))
        return facts
