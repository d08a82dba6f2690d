import math

import pytest
import torch
from torch import nn

import dlrt
from helpers import assert_same, restore, save, snapshot

OPTIMIZERS = {
    "adamw": lambda parameters, **how: torch.optim.AdamW(parameters, **how),
    "sgd": lambda parameters, **how: torch.optim.SGD(parameters, 0.01, momentum=0.9, **how),
}

pytestmark = pytest.mark.filterwarnings("ignore:an optimizer update was skipped")


class Run:
    def __init__(self, device, dtype, kind="adamw", fused=True, width=8, **options):
        torch.manual_seed(0)
        layers = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, width)
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = OPTIMIZERS[kind](self.model.parameters(), fused=fused)
        self.amp = dlrt.MixedPrecision(self.model, self.optimizer, dtype=dtype, **options)
        self.batch = torch.randn(6, 4).to(device)
        self.state = dict(model=self.model, optimizer=self.optimizer, amp=self.amp)

    def loss(self, factor=1.0):
        with self.amp.autocast():
            return self.model(self.batch).float().square().mean() * (factor / 100)

    def step(self, factor=1.0, **options):
        self.amp.backward(self.loss(factor), **options)


@pytest.mark.parametrize(
    ("dtype", "fused"),
    [
        (torch.float32, False),
        (torch.bfloat16, False),
        (torch.bfloat16, True),
        (torch.float16, True),
    ],
    ids=str,
)
def test_an_ordinary_step_does_not_wait_for_the_device(rig, dtype, fused):
    run = Run(rig.device, dtype, fused=fused, accumulate=2, clip_norm=1.0)
    tokens = torch.tensor(5).to(rig.device)
    for _ in range(2):
        run.step()
    with rig.no_waits():
        for weight in (None, None, 3, 4, tokens, 2, None):
            run.step(weight=weight)
        run.amp.flush()
        run.step(math.inf if fused else 1)
        run.step()


def test_fp16_with_a_plain_optimizer_has_to_wait(rig):
    run = Run(rig.device, torch.float16, fused=False)
    run.step()
    with pytest.raises(RuntimeError, match="synchronizing"), rig.no_waits():
        run.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_updates_that_the_device_skips_give_the_bits_of_those_that_the_host_skips(rig, kind):
    class Idle:
        def step(self):
            pass

    runs = [
        Run(rig.device, torch.float16, kind, clip_norm=1.0, scheduler=s) for s in (None, Idle())
    ]
    for factor in (math.inf, 1, 1, math.inf, math.nan, 1, math.inf):
        for run in runs:
            run.step(factor)
        assert_same(*(snapshot(run.state) for run in runs))
    assert runs[0].amp.state_dict()["skips"] == 1
    assert all(parameter.isfinite().all() for parameter in runs[0].model.parameters())


class Counter:
    steps = 0

    def step(self):
        self.steps += 1


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_fused_optimizer_skips_the_same_updates_with_and_without_a_restart(rig, dtype, kind):
    schedulers = Counter(), Counter()
    straight, restarted = (Run(rig.device, dtype, kind, scheduler=each) for each in schedulers)
    factors = (math.nan, 1, 1, math.inf, math.nan, 1)
    for factor in factors:
        straight.step(factor)
        restarted.amp.load_state_dict(restarted.amp.state_dict())
        restarted.step(factor)
        assert_same(snapshot(straight.state), snapshot(restarted.state))
    assert [each.steps for each in schedulers] == [len(factors)] * 2
    with rig.no_waits():
        straight.step(math.nan)
    assert straight.amp.skipped_steps == 4
    assert all(parameter.isfinite().all() for parameter in straight.model.parameters())


def test_a_fused_optimizer_that_has_loaded_plain_settings_still_skips(rig):
    run = Run(rig.device, torch.bfloat16)
    run.optimizer.load_state_dict(Run(rig.device, None, fused=False).optimizer.state_dict())
    for factor in (1, 1, math.nan, 1):
        run.step(factor)
    assert run.amp.skipped_steps == 1
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_nan_that_nothing_can_skip_is_never_saved_and_ends_the_run(rig, dtype, tmp_path):
    run = Run(rig.device, dtype, fused=False)
    run.step()
    save(tmp_path, run.state)
    checkpoints = dlrt.CheckpointManager(tmp_path, run.state)
    checkpoints.restore()
    with rig.no_waits():
        run.step(math.nan)
    with pytest.raises(RuntimeError, match="fused=True"):
        checkpoints.save()
    with pytest.raises(RuntimeError, match="corrupted the weights"):
        for _ in range(3):
            rig.reset()
            run.step()
    checkpoints.step()
    assert checkpoints.restore(1) == 1
    run.step()
    assert all(value.isfinite().all() for value in snapshot(run.state)["model"].values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_loss_that_stays_nan_is_an_error_though_the_host_does_not_wait(rig, dtype):
    run = Run(rig.device, dtype)
    run.step()
    with pytest.raises(RuntimeError, match=r"50 updates in a row .* 0\.weight"):
        for _ in range(60):
            run.step(math.nan)
            rig.reset()


def test_an_open_window_resumes_with_no_second_copy(rig, tmp_path):
    runs = [Run(rig.device, torch.float16, width=512, accumulate=3) for _ in range(2)]
    for _ in range(4):
        runs[0].step(weight=2)
    save(tmp_path, runs[0].state)
    parameters = sum(parameter.nbytes for parameter in runs[0].model.parameters())
    growth = rig.peak_growth(lambda: restore(tmp_path, runs[1].state))
    assert growth <= 3 * parameters + 2**16  # Two moments and a gradient.
    for run in runs:
        for _ in range(5):
            run.step(weight=2)
    assert_same(*(snapshot(run.state) for run in runs))


def test_skips_that_only_the_device_saw_are_counted(rig):
    run = Run(rig.device, torch.float16)
    for factor in (1, math.inf, 1, math.inf, math.inf, 1):
        run.step(factor)
    assert run.amp.skipped_steps == 3


def test_a_meter_waits_for_the_device_only_once_a_line(rig, tmp_path):
    losses = [torch.tensor(float(step)).to(rig.device) for step in range(4)]
    with dlrt.Meter(tmp_path, every_steps=9, progress=False) as meter, rig.no_waits():
        for step, loss in enumerate(losses, 1):
            meter.record(loss=loss)
            meter.step(step)
    assert '"loss":1.5,' in (tmp_path / "meter.jsonl").read_text()


def test_running_out_of_memory_is_explained_and_a_batch_size_is_found(rig):
    torch.cuda.empty_cache()
    run, quarter = Run("cuda", None), torch.cuda.mem_get_info()[0] // 4 + (1 << 28)

    def step(size):
        with run.amp.autocast():
            torch.empty(size, quarter, dtype=torch.uint8, device="cuda")

    with pytest.raises(torch.OutOfMemoryError, match="dlrt: The GPU is full"):
        step(9)
    assert dlrt.find_batch_size(step) == (3, 1)
