import json

import pytest
import torch
from torch import nn

import dlrt
from devices import ON_STAND_IN
from helpers import assert_same, python, restore, save, snapshot

DRAWS = """
    import sys, dlrt, torch
    torch.manual_seed(0)  # Which torch puts off until Python first uses CUDA.
    with dlrt.CheckpointManager(sys.argv[1], dict(count={"n": 1}), every_steps=1) as checkpoints:
        for _ in range(checkpoints.restore(*([1] if checkpoints.steps() else [])), 2):
            drawn = torch.rand(3, device="cuda").tolist()
            checkpoints.step()
    print(drawn)
"""


def test_the_generator_is_restored_before_cuda_has_started(rig, tmp_path):
    straight, resumed = (python(DRAWS, tmp_path) for _ in range(2))
    assert "resumed at step 1" in resumed.stderr and "Warning" not in resumed.stderr
    assert resumed.stdout == straight.stdout != ""


def test_a_job_that_resumes_on_the_cpu_beside_a_gpu_is_warned(rig, tmp_path):
    save(tmp_path, dict(weight=torch.zeros(3, device=rig.device)))
    code = """
        import sys, dlrt, torch
        with dlrt.CheckpointManager(sys.argv[1], dict(weight=torch.zeros(3))) as checkpoints:
            checkpoints.restore()
            checkpoints.step()
    """
    assert "saved on a GPU, and this job has used none" in python(code, tmp_path).stderr
    assert "Warning" not in python(code, tmp_path).stderr


@pytest.mark.skipif(ON_STAND_IN, reason="needs cuDNN's kernels")
def test_dropout_inside_an_rnn_resumes_to_the_same_bits(rig, tmp_path):
    def job(*step):
        torch.manual_seed(0)
        model = nn.LSTM(4, 8, num_layers=2, dropout=0.5).to(rig.device)
        state = dict(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
        with dlrt.CheckpointManager(tmp_path, state, every_steps=2) as checkpoints:
            for _ in range(checkpoints.restore(*step), 5):
                model.zero_grad()
                model(torch.randn(5, 3, 4, device=rig.device))[0].sum().backward()
                state["optimizer"].step()
                checkpoints.step()
        return snapshot(state)

    assert_same(job(), job(2))


def test_what_chooses_the_kernels_is_recorded_and_a_change_is_named(
    rig, tmp_path, monkeypatch, request
):
    state = dict(weight=torch.zeros(3, device=rig.device))
    recorded = json.loads((save(tmp_path, state) / "manifest.json").read_text())["checkpoint"][
        "environment"
    ]
    assert recorded["cuda"].startswith(torch.version.cuda.split(".")[0])
    assert recorded["nccl"] == ".".join(map(str, torch.cuda.nccl.version()))
    assert recorded["cudnn"].startswith(f"{torch.backends.cudnn.version() // 10000}.")
    assert any(map(str.isdigit, recorded["driver"]))
    restore(tmp_path, state)

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.warns(
        match=r"cudnn.benchmark was off and is now on.\s+tf32.matmul was off and is now on"
    ):
        restore(tmp_path, state)
