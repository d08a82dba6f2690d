"""Gloo stands in for NCCL here, whose destroy_process_group() waits for the other ranks."""

import sys
import textwrap

import pytest

from launching import as_programs

pytestmark = pytest.mark.slow

PRELUDE = """
    import os, signal, sys, time
    import dlrt, torch, torch.distributed as dist

    def destroy(original=dist.destroy_process_group):
        print("destroying", flush=True)
        time.sleep(float(os.environ["DESTROY_SECONDS"]))
        original()

    dist.destroy_process_group = destroy
    rank = dlrt.init().rank
    watcher, state = dlrt.SpotWatcher(), dict(weight=torch.zeros(3))
    checkpoints = dlrt.CheckpointManager(sys.argv[1], state, watcher=watcher)
"""


def run(body, directory, destroy_seconds=1000):
    code = textwrap.dedent(PRELUDE) + textwrap.dedent(body)
    variables = {"DESTROY_SECONDS": str(destroy_seconds)}
    codes, outputs = as_programs(
        2, sys.executable, "-c", code, directory, variables=lambda _: variables
    )
    return codes, ["destroying" in each for each in outputs], "".join(outputs)


@pytest.mark.parametrize("seconds", [0, 1000], ids=["prompt", "stuck"])
def test_ranks_that_finish_together_destroy_the_group_within_a_time_limit(tmp_path, seconds):
    codes, destroyed, output = run("checkpoints.step(); checkpoints.close()", tmp_path, seconds)
    assert (codes, destroyed) == ([0, 0], [True, True]), output
    assert ("did not shut down within 10 s" in output) == bool(seconds)


ENDINGS = {
    "a notice": (
        """
        os.kill(os.getpid(), signal.SIGTERM)
        while True:
            checkpoints.step()
        """,
        [75, 75],
    ),
    "one rank's exit": ("checkpoints.close(); sys.exit(1) if rank else time.sleep(4)", [0, 1]),
    "every rank's exit": ("with checkpoints: sys.exit(1)", [1, 1]),
    "one rank's error": ("checkpoints.close(); 1 / rank", [1, 0]),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_other_ending_waits_for_the_peers(tmp_path, ending):
    body, expected = ENDINGS[ending]
    codes, destroyed, output = run(body, tmp_path)
    assert (codes, destroyed) == (expected, [False, False]), output
    assert "process group" not in output


def test_a_collective_that_fails_after_a_peer_has_stopped_in_poll_is_a_stop_too(tmp_path):
    body = """
        with checkpoints, checkpoints.evaluating():
            os.kill(os.getpid(), signal.SIGTERM)
            while True:
                dist.all_reduce(torch.ones(1))
                if rank == 0:
                    checkpoints.poll()
    """
    codes, _, output = run(body, tmp_path)
    assert codes == [75, 75], output
