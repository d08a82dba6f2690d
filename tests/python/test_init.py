import os

import pytest
import torch

import dlrt
from helpers import python

pytestmark = pytest.mark.slow


def test_one_process_is_rank_zero_on_the_best_device():
    world = dlrt.init()
    assert (world.rank, world.size, world.local_rank) == (0, 1, 0)
    assert world.device.type == ("cuda" if torch.cuda.is_available() else "cpu")


def test_threads_follow_the_affinity_unless_the_variable_is_set():
    result = python(
        """
        import os, torch, dlrt
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        torch.set_num_threads(3)
        dlrt.init()
        print(torch.get_num_threads())
        del os.environ["OMP_NUM_THREADS"]
        dlrt.init()
        print(torch.get_num_threads())
        """,
        env=os.environ | {"OMP_NUM_THREADS": "3"},
    )
    assert result.stdout.split() == ["3", "1"], result.stderr


def test_a_trace_with_fake_tensors_makes_no_gpu_appear():
    before = dlrt.init()
    with torch._subclasses.FakeTensorMode():
        assert dlrt.init() == before


def test_a_process_with_no_rank_is_refused_rather_than_taken_for_rank_zero(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="WORLD_SIZE is 2"):
        dlrt.init()


def test_deterministic_sets_what_repeatable_kernels_and_reductions_need(tmp_path):
    code = """
        import os, subprocess, sys, warnings, dlrt, torch
        state = dict(weight=torch.zeros(3))
        with dlrt.CheckpointManager(sys.argv[1], state) as checkpoints:
            checkpoints.save(1)
        torch.backends.cudnn.benchmark = True
        os.environ.update(NCCL_NVLS_ENABLE="1", CUBLAS_WORKSPACE_CONFIG=":0:0")
        dlrt.init(deterministic=True)
        cudnn = torch.backends.cudnn
        print(torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.benchmark)
        print(os.environ["NCCL_NVLS_ENABLE"], os.environ["CUBLAS_WORKSPACE_CONFIG"])
        dlrt.CheckpointManager(sys.argv[1], state).restore()
    """
    result = python(code, tmp_path)
    assert result.stdout.split() == ["True", "True", "False", "0", ":4096:8"], result.stderr
    assert "deterministic was off and is now on" in result.stderr


def test_the_timeout_may_come_from_the_environment():
    code = """
        import dlrt, torch
        dlrt.init(backend="gloo")
        print(torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout)
    """
    assert python(code, env=os.environ | {"DLRT_TIMEOUT": "60"}).stdout == "0:01:00\n"
    refusal = python(code, env=os.environ | {"DLRT_TIMEOUT": "1m"}).stderr
    assert 'DLRT_TIMEOUT must be a number of seconds, not "1m"' in refusal
