import collections
import contextlib
import dataclasses
from unittest import mock

import pytest

from queue_simulation import Simulation
from stack_template import RESOURCES, controller

Worker = controller.Worker


@pytest.mark.slow
def test_a_thousand_days_of_trouble_lose_no_job_and_leave_no_instance_idle():
    events, jobs = collections.Counter(), 0
    for seed in range(40):
        world = Simulation(seed).run(days=25)
        events.update(world.events)
        jobs += len(world.jobs)
        for work in world.jobs:
            assert work in world.dead if work.always_fails else work.history.is_finished, seed
        assert world.failure_alarms == len(world.dead), seed
        assert world.longest_idle <= 15, seed
        assert world.longest_unserved_without_alarm <= 60, seed
        assert world.most_launches_of_bad_image <= 20, seed
    assert jobs > 1000 and min(events.values()) > 0, events


@pytest.mark.parametrize(
    ("without", "harm"),
    [
        ({"terminate": []}, lambda world: world.longest_idle > 15),
        ({"renews": False}, lambda world: not world.jobs[0].history.attempts),
    ],
)
def test_the_simulation_shows_the_harm_of_a_missing_rule(without, harm):
    world = Simulation(1, lambda *args: dataclasses.replace(controller.decide(*args), **without))
    world.on_demand_after = 0
    world.drought_until = 20 * 24 * 60 * ("renews" in without)
    world.bad_image_until = 10 * 24 * 60 * ("terminate" in without)
    with contextlib.suppress(AssertionError):  # A broken worker stays for ever.
        world.run(days=10)
    assert harm(world)


def plan_at(minute, memory, *workers, waiting=1, running=0, on_demand_after=0):
    view = controller.View(60 * minute, waiting, running, 0, list(workers), 2, 60 * on_demand_after)
    return controller.decide(view, memory)


def test_five_broken_workers_in_a_row_stop_all_launches_and_raise_the_alarm():
    memory = controller.Memory()
    for number in range(5):
        assert plan_at(number, memory).spot == 1
        plan = plan_at(number, memory, Worker(f"i-{number}", state="broken"))
        assert plan.terminate == [f"i-{number}"]
    assert (plan.spot, plan.on_demand, plan.is_stuck) == (0, 0, True)
    assert plan_at(10_000, memory).spot == 0


def test_instances_that_are_reclaimed_as_they_boot_are_no_failures():
    memory = controller.Memory()
    for number in range(20):
        plan = plan_at(number, memory, Worker(f"i-{number}", is_live=False, was_reclaimed=True))
    assert plan.spot == 1 and not memory.failures


def test_workers_whose_jobs_are_cancelled_as_they_boot_are_no_failures():
    memory = controller.Memory()
    for number in range(20):
        busy = Worker("i-busy", state="busy", worked_at=60 * number)
        plan_at(number, memory, busy, Worker(f"i-{number}"), waiting=0, running=1)
        plan_at(number, memory, busy, Worker(f"i-{number}", is_live=False), waiting=0, running=1)
    assert not memory.failures


def test_on_demand_comes_only_if_asked_for_and_goes_once_a_spot_worker_is_ready():
    for after, expected in ((0, [0, 0, 0]), (30, [0, 0, 1])):
        memory = controller.Memory()
        plans = [plan_at(minute, memory, on_demand_after=after) for minute in (0, 29, 30)]
        assert [each.on_demand for each in plans] == expected
    costly = Worker("i-1", is_spot=False, state="busy", worked_at=60 * 40)
    for state, on_demand, ended in (("installing", 1, []), ("idle", 0, ["i-1"])):
        spot = Worker("i-2", state=state)
        plan = plan_at(40, memory, costly, spot, waiting=0, running=1, on_demand_after=30)
        assert (plan.spot, plan.on_demand, plan.terminate) == (1, on_demand, ended)


def test_jobs_that_only_wait_their_turn_raise_no_alarm():
    memory = controller.Memory()
    for minute in range(0, 600, 5):
        busy = (Worker(name, state="busy", worked_at=60 * minute) for name in "ab")
        plan = plan_at(minute, memory, *busy, waiting=7, running=2)
        assert plan.spot == 2 and not plan.is_stuck and not plan.terminate


@pytest.mark.parametrize(
    ("reason", "calls"), [("User suspended at 2026", 0), ("Administrative", 1)]
)
def test_a_group_is_resumed_unless_a_user_has_suspended_it(reason, calls):
    stack, suspended = mock.Mock(), [{"ProcessName": "Launch", "SuspensionReason": reason}]
    group = dict(
        AutoScalingGroupName="a", DesiredCapacity=1, Instances=[], SuspendedProcesses=suspended
    )
    controller.Stack.resize(stack, group, 1, [])
    resumed = mock.call.resume_processes(AutoScalingGroupName="a", ScalingProcesses=["Launch"])
    assert stack.scaling.mock_calls == [resumed] * calls


def test_the_way_out_is_a_rule_of_its_own_that_comes_after_every_other():
    rules = {k: v for k, v in RESOURCES.items() if v["Type"] == "AWS::EC2::SecurityGroupEgress"}
    way_out = rules.pop("ToAnywhere")
    assert way_out["Properties"]["CidrIp"] == "0.0.0.0/0" and [way_out["DependsOn"]] == list(rules)
    assert "SecurityGroupEgress" not in RESOURCES["SecurityGroup"]["Properties"]
