"""Tensor subclasses and metrics on several ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dlrt
from helpers import assert_same
from launching import on_ranks

pytestmark = pytest.mark.slow


def sharded(kind, seed):
    import torchmetrics
    from torchao import float8, optim

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 16))
    if kind == "float8":
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        float8.convert_to_float8_training(model, config=config)
    model[1].mean = torchmetrics.MeanMetric(sync_on_compute=False)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    make = optim.AdamW8bit if kind == "8-bit" else torch.optim.AdamW
    return dict(model=model, optimizer=make(model.parameters()))


def job(run, kind, seed, stop):
    """The gradients are made up, since Gloo cannot gather float8."""
    state = sharded(kind, seed)
    model = state["model"]
    with dlrt.CheckpointManager(run, state) as checkpoints:
        for step in range(checkpoints.restore(), stop):
            for parameter in model.parameters():
                parameter.grad = parameter.detach() * (step + 1)
            state["optimizer"].step()
            model[1].mean.update(step + 10.0 * dist.get_rank())
            checkpoints.step()
    shards = [each.detach().to_local() for each in model.parameters()]
    return [getattr(each, "_tensor", each) for each in shards], model[1].mean.compute()


def resume(run, kind):
    warnings.simplefilter("ignore")
    with torch.compiler.set_stance("force_eager"):
        job(run / "resumed", kind, 0, 2)
        assert_same(job(run / "resumed", kind, 1, 4), straight := job(run / "straight", kind, 0, 4))
    return straight[0][0]


def reshard(run, kind):
    warnings.simplefilter("ignore")
    try:
        return job(run / "resumed", kind, 2, 4)[0][0]
    except dlrt.CheckpointError as error:
        return str(error)


@pytest.mark.parametrize("kind", ["float8", "8-bit"])
def test_a_subclass_inside_a_dtensor_resumes_and_is_cut_afresh_if_it_can_be(run, kind):
    halves = on_ranks(2, resume, run, kind)
    outcome = on_ranks(4, reshard, run, kind)
    if kind == "float8":
        assert torch.equal(torch.cat(outcome), torch.cat(halves))
    else:
        assert all("quantized shards, which cannot be resharded" in each for each in outcome)
