"""Jobs under `torchrun --nnodes=MIN:MAX`."""

import contextlib
import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import dlrt
from helpers import assert_same, eventually
from launching import TORCHRUN, environment, free_port, launch
from namespaces import hosts_on_a_switch, kill_all_in

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("elastic.py")


def test_an_agent_that_could_take_in_no_node_is_refused_with_the_remedy(tmp_path):
    command = [*TORCHRUN, "--nnodes", "1:2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1"]
    with pytest.raises(AssertionError, match="Start it as: TORCH_DISABLE_SHARE"):
        launch(*command, SCRIPT, tmp_path, "node")


def test_a_job_loses_a_node_to_a_notice_and_one_to_a_kill_gains_one_and_keeps_its_bits(tmp_path):
    (alone := tmp_path / "alone").mkdir()
    (alone / "hurry").touch()
    launch(sys.executable, SCRIPT, alone, "node")
    (log := tmp_path / "steps").touch()

    def steps():
        return [tuple(map(int, line.split())) for line in log.read_text().split("\n")[:-1]]

    def outputs():
        return "\n".join(each.read_text() for each in sorted(tmp_path.glob("*.log")))

    def train_on(size, count):
        before = len(steps())
        try:
            eventually(lambda: sum(n == size for _, n in steps()[before:]) >= count, 120)
        except AssertionError:
            pytest.fail(outputs())

    with hosts_on_a_switch(4) as hosts, contextlib.ExitStack() as stack:

        def start(node):
            settings = f"is_host={int(node == 0)},last_call_timeout=6,keep_alive_interval=2"
            command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *TORCHRUN]
            command += ["--nnodes=1:3", "--max-restarts=9", "--rdzv-backend=c10d"]
            command += ["--rdzv-endpoint=192.0.2.1:29400", f"--rdzv-conf={settings}"]
            command += [f"--local-addr=192.0.2.{node + 1}", SCRIPT, tmp_path, str(node)]
            output = stack.enter_context((tmp_path / f"{node}.log").open("w"))
            return subprocess.Popen(
                [*hosts[node], *command], env=environment(), stdout=output, stderr=output
            )

        agents = list(map(start, range(3)))
        train_on(3, 3)
        (tmp_path / "notice-1").touch()
        agents[1].wait(60)
        train_on(2, 14)
        kill_all_in(hosts[2])
        agents[2].wait(10)
        train_on(1, 3)
        agents.append(start(3))
        train_on(2, 3)
        (tmp_path / "hurry").touch()
        assert [agents[node].wait(120) for node in (0, 3)] == [0, 0], outputs()

    repeats = {
        (a[1], b[1]): a[0] + 1 - b[0] for a, b in itertools.pairwise(steps()) if a[1] != b[1]
    }
    assert repeats[3, 2] == repeats[1, 2] == 0 <= repeats[2, 1] <= 12
    assert_same(dlrt.load(tmp_path / "mirror"), dlrt.load(alone / "mirror"))
