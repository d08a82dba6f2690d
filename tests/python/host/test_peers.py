import json
import shutil
import subprocess

import pytest

from _dlrt_tools import host
from launching import environment
from namespaces import by_torchrun

pytestmark = pytest.mark.slow

ONLY_THE_MASTER_PORT = """
table inet group {
  chain input {
    type filter hook input priority 0; policy drop;
    iif lo accept
    tcp dport 29500 accept
    tcp flags & (syn | ack) != syn accept
  }
}
"""


def check(hosts):
    """The exit codes, and what the first node found."""
    started = [
        subprocess.Popen(each, env=environment(), stdout=subprocess.PIPE, text=True)
        for each in by_torchrun(hosts, ["-m", "dlrt", "doctor", "--peers", "--json"])
    ]
    outputs = [process.communicate(timeout=120)[0] for process in started]
    return [process.returncode for process in started], json.loads(outputs[0])["findings"]


@pytest.mark.skipif(not shutil.which("nft"), reason="nftables is not installed")
def test_a_firewall_that_passes_only_the_master_port_is_named(hosts):
    codes, (finding,) = check(hosts)
    assert codes == [0, 0] and "right sum, over 2 ranks on 2 node(s)" in finding["seen"]

    subprocess.run([*hosts[1], "nft", "-f", "-"], input=ONLY_THE_MASTER_PORT, text=True, check=True)
    codes, (finding,) = check(hosts)
    assert codes == [1, 1] and finding["check"] == "peers-ephemeral-port"
    source, target = finding["seen"].split(" cannot reach ")
    assert "192.0.2.1" in source and "192.0.2.2" in target
    assert "authorize-security-group-ingress" in finding["fix"]


def node(name, group, **torch):
    return {"name": name, "facts": {"torch": torch, "metadata": {"security_groups": [group]}}}


TWINS = [node("a", "sg-a", nccl="2.30"), node("b", "sg-b", nccl="2.30")]
CLOSED = {"from": 0, "to": 1, "port": 29500, "is_master_port": True, "error": "refused"}


@pytest.mark.parametrize(
    ("job", "level", "check", "part"),
    [
        (
            {"links": [CLOSED]},
            "warning",
            "peers-master-port",
            "ingress --group-id sg-b --protocol all --source-group sg-a",
        ),
        (
            {"nodes": [TWINS[0], node("b", "sg-a", nccl="2.27")]},
            "failure",
            "peers-versions",
            "2.27 on b, and 2.30 on a",
        ),
        (
            {"nodes": [node("a", "s", version="2.11"), node("b", "s")]},
            "warning",
            "peers-versions",
            "not installed on b",
        ),
        ({"start_error": "rank 1 did not join"}, "failure", "peers-start", "rank 1 did not join"),
        ({"backend": "nccl", "sum_error": "timed out"}, "failure", "peers-all-reduce", "timed out"),
    ],
)
def test_each_fault_of_a_job_gets_one_finding(job, level, check, part):
    assert host.ask("judge_peers", job={"nodes": TWINS}) == []
    (finding,) = host.ask("judge_peers", job={"nodes": TWINS} | job)
    assert (finding["level"], finding["check"]) == (level, check)
    assert part in finding["seen"] + finding["fix"]
