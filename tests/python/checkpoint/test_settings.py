"""What the user changes between two jobs applies, and what the run has changed is restored."""

import argparse
import functools
import shutil

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import dlrt
from helpers import ROOT, assert_same, restore, save, small_state, snapshot, train

pytestmark = pytest.mark.slow


def falling(step, steps):
    return 1 - step / steps


def falling_by(optimizer, args):
    return lr_scheduler.LambdaLR(optimizer, lambda step: falling(step, args.steps))


SCHEDULES = {
    "cosine": lambda o, n: lr_scheduler.CosineAnnealingLR(o, n, 1e-4),
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, o.defaults["lr"], total_steps=n),
    "milestones": lambda o, n: lr_scheduler.MultiStepLR(o, [n // 2]),
    "partial": lambda o, n: lr_scheduler.LambdaLR(o, functools.partial(falling, steps=n)),
    "closure": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: falling(step, n)),
    "namespace": lambda o, n: falling_by(o, argparse.Namespace(steps=n)),
    "sequential": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=2), lr_scheduler.CosineAnnealingLR(o, n)], [2]
    ),
    "chained": lambda o, n: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o, 0.1, total_iters=n), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "warm-up": lambda o, n: dlrt.Warmup(lr_scheduler.CosineAnnealingLR(o, n), n - 1),
}


def rates(directory, schedule, lr, steps, stop, order="before"):
    """`order` says where the scheduler steps: before step(), or after it."""
    state, used = small_state(lr=lr), []
    optimizer = state["optimizer"]
    scheduler = state["scheduler"] = SCHEDULES[schedule](optimizer, steps)
    with dlrt.CheckpointManager(directory, state, every_steps=1) as checkpoints:
        for _ in range(checkpoints.restore(), stop):
            train(state)
            used.append(
                (float(optimizer.param_groups[0]["lr"]), optimizer.param_groups[0]["betas"])
            )
            if order == "before":
                scheduler.step()
            checkpoints.step()
            if order == "after":
                scheduler.step()
    return used


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("change", [(0.1, 12), (0.03, 6), (0.03, 12)], ids=["steps", "lr", "both"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_goes_on_as_one_that_began_with_the_new_settings(run, schedule, change, order):
    lr, steps = change
    rates(run / "changed", schedule, 0.1, 6, 4, order)
    later = [
        each
        for stop in (5, steps)
        for each in rates(run / "changed", schedule, lr, steps, stop, order)
    ]
    assert later == rates(run / "new", schedule, lr, steps, steps, order)[4:]


def test_new_settings_outlast_a_note_that_was_written_under_the_old(run):
    def job(directory, steps, dies_at=None):
        state, used = small_state(lr=0.1), []
        scheduler = state["scheduler"] = SCHEDULES["cosine"](state["optimizer"], steps)
        with dlrt.CheckpointManager(directory, state, every_steps=2) as checkpoints:
            for step in range(checkpoints.restore(), steps):
                train(state)
                if step == dies_at:
                    raise KeyError
                used.append(state["optimizer"].param_groups[0]["lr"])
                checkpoints.step()
                scheduler.step()
        return used

    with pytest.raises(KeyError):
        job(run / "changed", 6, dies_at=4)
    assert job(run / "changed", 12) == job(run / "new", 12)[4:]


def test_one_line_says_what_has_changed_and_only_once(run, caplog):
    for lr, steps, stop in ((0.1, 6, 3), (0.05, 12, 4), (0.05, 12, 5)):
        rates(run, "cosine", lr, steps, stop)
    (line,) = (line for line in caplog.messages if "settings" in line)
    assert line.endswith("scheduler's T_max is 12 (was 6); optimizer's lr is 0.05 (was 0.1)")


@pytest.mark.parametrize("as_given", [float, torch.tensor])
def test_a_rate_that_the_run_has_lowered_stays_lower_and_other_options_apply(run, as_given):
    def job(lr, decay):
        state = small_state(lr=as_given(lr), weight_decay=decay)
        plateau = state["plateau"] = lr_scheduler.ReduceLROnPlateau(
            state["optimizer"], factor=0.25, patience=0
        )
        with dlrt.CheckpointManager(run, state) as checkpoints:
            for _ in range(checkpoints.restore(), 2):
                train(state)
                plateau.step(1.0)
                checkpoints.step()
        return [float(state["optimizer"].param_groups[0][key]) for key in ("lr", "weight_decay")]

    assert job(0.5, 0.5) == job(0.5, 0.5) == [0.125, 0.5]
    assert job(2.0, 0.25) == [0.5, 0.25]


def test_a_schedule_that_ends_before_the_run_does_is_refused(run):
    rates(run, "one cycle", 0.1, 12, 8)
    with pytest.raises(
        dlrt.CheckpointError, match=r'settings of "scheduler" cannot be applied.* step 8'
    ):
        rates(run, "one cycle", 0.1, 4, 8)


def test_what_had_trained_before_its_manager_was_made_is_restored_whole(run):
    def build():
        state = small_state()
        return state | dict(scheduler=SCHEDULES["one cycle"](state["optimizer"], 9))

    state, fresh = build(), build()
    for _ in range(3):
        train(state)
        state["scheduler"].step()
    save(run, state)
    restore(run, fresh)
    assert_same(snapshot(fresh), snapshot(state))


def test_a_released_checkpoint_keeps_its_rate_and_says_so(run, caplog):
    shutil.copytree(ROOT / "tests/formats/1", run)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=7.0, momentum=0.5)
    restore(run, dict(model=model, optimizer=optimizer), only=["optimizer"])
    assert (
        optimizer.param_groups[0]["lr"] == dlrt.load(run)["optimizer"]["param_groups"][0]["lr"] != 7
    )
    assert "instead of the script's 7," in caplog.text


def thawing(directory, stop, when, adds, frozen=True):
    """Thaws its first layer at step 2, at the top of that step or after the one before."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(not frozen), nn.Linear(4, 2))
    optimizer = torch.optim.AdamW((model[1] if adds else model).parameters())
    state = dict(model=model, optimizer=optimizer)

    def thaw():
        model.requires_grad_()
        if adds == "group":
            optimizer.add_param_group(dict(params=model[0].parameters(), lr=0.1))
        elif adds == "members":
            optimizer.param_groups[0]["params"].extend(model[0].parameters())

    with dlrt.CheckpointManager(directory, state, every_steps=1) as checkpoints:
        for step in range(checkpoints.restore(), stop):
            if when == "top" and step == 2:
                thaw()
            train(state)
            checkpoints.step()
            if when == "after" and step == 1:
                thaw()
    return state


@pytest.mark.parametrize("adds", ["", "group", "members"])
@pytest.mark.parametrize("when", ["top", "after"])
def test_layers_that_the_run_has_thawed_go_on_training(run, when, adds):
    for stop in range(1, 6):
        resumed = thawing(run / "resumed", stop, when, adds)
    assert_same(snapshot(resumed), snapshot(thawing(run / "straight", 5, when, adds)))


def test_a_group_that_is_added_again_at_the_top_of_a_resumed_epoch_is_there_once(run):
    thawing(run, 4, "top", "group")
    state = thawing(run, 4, "top", "group")
    before = snapshot(state)
    state["optimizer"].add_param_group(dict(params=state["model"][0].parameters(), lr=0.5))
    assert_same(snapshot(state), before)
    with pytest.raises(ValueError, match="more than one parameter group"):
        state["optimizer"].add_param_group(dict(params=state["model"][1].parameters()))


def test_going_back_before_a_thaw_takes_it_back(run):
    state = thawing(run, 0, "top", "group")
    with dlrt.CheckpointManager(run, state) as checkpoints:
        train(state)
        checkpoints.save(1)
        train(state)
        state["optimizer"].add_param_group(
            dict(params=state["model"][0].requires_grad_().parameters())
        )
        train(state)
        checkpoints.save(2)
        checkpoints.restore(1)
    assert len(state["optimizer"].param_groups) == 1 and not state["model"][0].weight.requires_grad


def test_what_the_user_has_thawed_or_left_out_of_the_optimizer_is_not_undone(run):
    thawing(run / "a", 1, "top", "")
    assert thawing(run / "a", 1, "top", "", frozen=False)["model"][0].weight.requires_grad
    thawing(run / "b", 1, "top", "")
    with pytest.raises(
        dlrt.CheckpointError, match=r"0\.weight is in the checkpoint but not the optimizer"
    ):
        thawing(run / "b", 1, "top", "group")


def test_a_key_of_a_newer_script_is_kept_and_one_that_the_run_took_out_is_not(run):
    old = {"best": 9.0, "warming": True, "sums": {"a": 0}}
    with dlrt.CheckpointManager(run, dict(extra=old)) as checkpoints:
        old.update(best=1.0, sums={"a": 5})
        del old["warming"]
        checkpoints.step()
    new = {"best": 9.0, "warming": True, "sums": {"a": 0, "b": 0}, "patience": 3}
    with dlrt.CheckpointManager(run, dict(extra=new)) as checkpoints:
        checkpoints.restore()
        assert new == {"best": 1.0, "sums": {"a": 5, "b": 0}, "patience": 3}
        new["later"] = 1
        checkpoints.step()
        checkpoints.restore(1)
    assert new == {"best": 1.0, "sums": {"a": 5, "b": 0}, "patience": 3}


def test_another_class_of_scheduler_goes_on_as_if_it_had_been_there(run):
    rates(run / "changed", "milestones", 0.1, 6, 4)
    assert (
        rates(run / "changed", "cosine", 0.1, 9, 9) == rates(run / "new", "cosine", 0.1, 9, 9)[4:]
    )


@pytest.mark.parametrize(("lr", "steps", "job_id"), [(0.1, 9, 2), (0.1, 18, 1), (0.2, 9, 1)])
def test_a_drop_that_the_script_made_by_hand_outlasts_new_settings(run, lr, steps, job_id):
    def job(directory, lr, steps, job_id, stop):
        state = small_state(lr=lr)
        scheduler = state["scheduler"] = lr_scheduler.CosineAnnealingLR(state["optimizer"], steps)
        scheduler.job_id, (group,) = job_id, state["optimizer"].param_groups
        with dlrt.CheckpointManager(directory, state) as checkpoints:
            for step in range(checkpoints.restore(), stop):
                train(state)
                scheduler.step()
                group["lr"] *= 0.1 if step == 1 else 1
                checkpoints.step()
        return group["lr"]

    job(run / "changed", 0.1, 9, 1, 4)
    expected = job(run / "new", lr, steps, job_id, 6)
    assert job(run / "changed", lr, steps, job_id, 6) == pytest.approx(
        expected, rel=1e-12 * (job_id == 1), abs=0
    )


def test_a_group_that_is_extended_again_has_each_parameter_once(run):
    thawing(run, 4, "top", "members")
    state = thawing(run, 4, "top", "members")
    (group,) = state["optimizer"].param_groups
    group["params"] += state["model"][0].parameters()
    assert len(group["params"]) == 4


def test_an_added_group_gets_its_schedules_function_back(run):
    def job(directory, stop):
        model = nn.Linear(4, 2)
        optimizer = torch.optim.SGD([model.bias], 0.1)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
        with dlrt.CheckpointManager(directory, state) as checkpoints:
            for step in range(checkpoints.restore(), stop):
                if step == 1:
                    optimizer.add_param_group(dict(params=model.weight, lr=0.5, initial_lr=0.5))
                    scheduler.base_lrs.append(0.5)
                    scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])
                train(state)
                scheduler.step()
                checkpoints.step()
        return scheduler.get_last_lr()

    job(run / "resumed", 3)
    assert job(run / "resumed", 5) == job(run / "straight", 5)


@pytest.mark.parametrize("in_place", [False, True], ids=["replaced", "written to"])
def test_a_rate_that_is_a_tensor_of_the_scripts_own_resumes(tmp_path, in_place):
    def job(*step):
        torch.manual_seed(0)
        model, base = torch.nn.Linear(4, 1), torch.tensor(0.1)
        state = dict(model=model, optimizer=torch.optim.AdamW(model.parameters(), base))
        with dlrt.CheckpointManager(tmp_path, state, every_steps=1, keep_last=9) as checkpoints:
            for at in range(checkpoints.restore(*step), 6):
                if in_place:
                    base.mul_(0.5)
                else:
                    state["optimizer"].param_groups[0]["lr"] = base * 0.5**at
                model(torch.ones(4)).sum().backward()
                state["optimizer"].step()
                model.zero_grad()
                checkpoints.step()
        return base.item(), model.bias.item()

    assert job() == job(3)
