"""The stack's controller and the worker's rules, in a made-up AWS that advances a minute at a time.

Auto Scaling and SQS behave here as their documentation says: a group replaces what it loses, is
suspended after a day of failed launches, and holds an ending instance for its lifecycle hook; a
message is hidden while it is worked on, has a count of deliveries, and expires after 14 days.
"""

import dataclasses
import itertools
import random

from _dlrt_tools.aws.history import AttemptRecord, Circumstances, History, Outcome, judge
from _dlrt_tools.aws.jobs import Job
from _dlrt_tools.supervisor import HUNG, Ending
from stack_template import RESOURCES, controller

DAY = 24 * 60
_QUEUE = RESOURCES["Queue"]["Properties"]
HIDDEN, RETENTION = (_QUEUE[key] // 60 for key in ("VisibilityTimeout", "MessageRetentionPeriod"))
HOOK = (
    RESOURCES["Workers"]["Properties"]["LifecycleHookSpecificationList"][0]["HeartbeatTimeout"]
    // 60
)
TURN = 690
FAULTS = (
    "no network",
    "fails to install",
    "hangs installing",
    "resigns",
    "freezes",
    "loses its GPU",
)


@dataclasses.dataclass(eq=False)
class Work:
    job: Job
    minutes: int
    always_fails: bool
    saved: int = 0
    history: History = dataclasses.field(default_factory=History)


@dataclasses.dataclass(eq=False)
class Message:
    work: Work
    sent: int
    hidden_until: int = 0
    deliveries: int = 0


@dataclasses.dataclass(eq=False)
class Instance:
    id: str
    is_spot: bool
    ready_at: int
    fault: str | None
    launched: int
    last_work: int
    state: str = "booting"
    worked_at: int = 0
    message: Message | None = None
    began: int = 0
    ends_at: int | None = None
    is_live: bool = True
    was_reclaimed: bool = False
    is_frozen: bool = False


class Simulation:
    def __init__(self, seed, decide=controller.decide):
        self.random, self.decide = random.Random(seed), decide
        self.max_workers = self.random.choice([1, 2, 4])
        self.on_demand_after = self.random.choice([0, 30])
        self.now, self.numbers = 0, itertools.count()
        self.jobs, self.queue, self.dead, self.instances, self.gone = [], [], [], [], {}
        self.memory, self.desired = controller.Memory(), {True: 0, False: 0}
        self.drought_until = self.bad_image_until = 0
        self.failing_since = self.halted_since = None
        self.is_suspended = self.has_wheel = False
        self.longest_idle = self.failure_alarms = self.launches_of_bad_image = 0
        self.most_launches_of_bad_image = self.unserved = self.longest_unserved_without_alarm = 0
        self.events = dict.fromkeys(["notice", "vanished", "hang", "on demand", "suspended"], 0)
        self.events |= dict.fromkeys(["halted", "long drought", *FAULTS], 0)

    def happens(self, once_in_minutes):
        return self.random.random() * once_in_minutes < 1

    def run(self, days):
        """Jobs and trouble start for so many days, and then the queue is left to empty."""
        while (is_open := self.now < days * DAY) or self.queue or self.instances:
            assert self.now < (days + 100) * DAY, "the queue never emptied"
            self.now += 1
            if is_open:
                self.start_things()
            if not (self.queue or self.instances or self.memory.first_seen or self.desired[True]):
                continue
            self.queue = [each for each in self.queue if self.now - each.sent < RETENTION]
            for each in list(self.instances):
                self.live(each)
            self.control()
            self.scale()
        return self

    def start_things(self):
        if self.happens(DAY / self.max_workers):
            job = Job(f"job{next(self.numbers)}", ["true"])
            minutes = self.random.choice([1, 20, 300, 2000])
            self.jobs.append(Work(job, minutes, always_fails=self.happens(10)))
            self.queue.append(Message(self.jobs[-1], self.now))
        if self.happens(6 * DAY) and self.now > self.drought_until:
            minutes = self.random.choices([60, 600, 2 * DAY, 16 * DAY], [10, 6, 3, 1])[0]
            self.drought_until = self.now + minutes
            self.events["long drought"] += minutes > RETENTION
        if self.happens(25 * DAY):
            self.bad_image_until = self.now + 2 * DAY

    def launch(self, is_spot):
        is_bad = self.now < self.bad_image_until
        fault = self.random.choice(FAULTS) if is_bad or self.happens(10) else None
        self.launches_of_bad_image = (self.launches_of_bad_image + 1) * is_bad
        self.most_launches_of_bad_image = max(
            self.most_launches_of_bad_image, self.launches_of_bad_image
        )
        for event in filter(None, [fault, None if is_spot else "on demand"]):
            self.events[event] += 1
        # The first worker also builds dlrt.
        ready_at = self.now + self.random.randint(4, 8) + 20 * (not self.has_wheel)
        self.instances.append(
            Instance(f"i-{next(self.numbers)}", is_spot, ready_at, fault, self.now, self.now)
        )

    def scale(self):
        for is_spot, desired in self.desired.items():
            group = [each for each in self.instances if each.is_live and each.is_spot == is_spot]
            unprotected = [each for each in group if each.state != "busy"]
            for each in unprotected[: max(len(group) - desired, 0)]:
                self.terminate(each)
            if len(group) >= desired or (is_spot and self.is_suspended):
                continue
            if is_spot and self.now < self.drought_until:
                self.failing_since = self.failing_since or self.now
                if self.now - self.failing_since > DAY:
                    self.is_suspended, self.failing_since = True, None
                    self.events["suspended"] += 1
                continue
            self.failing_since = None if is_spot else self.failing_since
            for _ in range(desired - len(group)):
                self.launch(is_spot)

    def terminate(self, instance):
        instance.is_live = False
        instance.ends_at = instance.ends_at or self.now + HOOK

    def control(self):
        known = [
            each for each in self.instances if each.is_live or each.id in self.memory.first_seen
        ]
        known += [self.gone[name] for name in self.memory.first_seen if name in self.gone]
        workers = [
            controller.Worker(
                e.id, e.is_live, e.is_spot, e.state, 60 * e.worked_at, e.was_reclaimed
            )
            for e in known
        ]
        waiting = sum(each.hidden_until <= self.now for each in self.queue)
        view = controller.View(
            60 * self.now,
            waiting,
            len(self.queue) - waiting,
            len(self.dead),
            workers,
            self.max_workers,
            60 * self.on_demand_after,
        )
        plan = self.decide(view, self.memory)
        self.desired, self.is_suspended = {True: plan.spot, False: plan.on_demand}, False
        for each in self.instances:
            if each.id in plan.terminate:
                self.terminate(each)
        self.failure_alarms += plan.newly_failed
        while plan.renews and (old := self.receive(lambda each: each.sent < self.now)):
            self.hand_back(old)

        is_unserved = self.queue and not any(each.message for each in self.instances)
        self.unserved = self.unserved + 1 if is_unserved and not plan.is_stuck else 0
        self.longest_unserved_without_alarm = max(
            self.longest_unserved_without_alarm, self.unserved
        )
        self.halted_since = (self.halted_since or self.now) if self.memory.is_halted else None
        if self.halted_since and self.now - self.halted_since > DAY // 2 and plan.is_stuck:
            # The user has seen the alarm, mends the cause and runs `dlrt aws up`.
            self.events["halted"] += 1
            self.bad_image_until = self.launches_of_bad_image = 0
            self.memory.failures.clear()

    def receive(self, condition=lambda _: True):
        for each in [e for e in self.queue if e.hidden_until <= self.now and condition(e)]:
            each.deliveries += 1
            if each.deliveries <= 3:
                each.hidden_until = self.now + HIDDEN
                return each
            self.queue.remove(each)
            self.dead.append(each.work)
        return None

    def hand_back(self, message):
        self.queue.remove(message)
        self.queue.append(Message(message.work, self.now))

    def live(self, instance):
        self.longest_idle = max(self.longest_idle, self.now - instance.last_work)
        if instance.is_spot and instance.is_live:
            is_dry = self.now < self.drought_until
            if self.happens(20 if is_dry else 8 * 60) and instance.ends_at is None:
                instance.ends_at, instance.was_reclaimed = self.now + 2, True
                self.events["notice"] += 1
        vanishes = self.happens(5 * DAY)
        if vanishes or self.now == instance.ends_at:
            self.events["vanished"] += vanishes
            instance.is_live, self.gone[instance.id] = False, instance
            self.instances.remove(instance)
        elif instance.is_frozen or instance.state == "broken" or instance.fault == "no network":
            pass
        elif self.now < instance.ready_at:
            if self.now >= instance.launched + 3:  # Until then it boots, which counts as idle.
                instance.state = "installing"
                instance.last_work = instance.worked_at = self.now
        elif instance.fault == "hangs installing":
            pass
        elif instance.fault in ("fails to install", "resigns"):
            self.resign(instance)
        elif instance.message:
            self.work(instance)
        elif instance.ends_at is None:
            instance.state, self.has_wheel = "idle", True
            self.take(instance)

    def resign(self, instance):
        instance.state = "broken"
        self.terminate(instance)

    def take(self, instance):
        if (message := self.receive()) is None:
            return
        history = message.work.history
        if message.deliveries > 1 and history.has_earned_new_tries():
            history.attempts[-1].outcome = Outcome.RETURNED
            self.hand_back(message)
            return self.take(instance)
        history.attempts.append(AttemptRecord("", self.now, self.now))
        instance.message, instance.began, instance.state = message, self.now, "busy"
        instance.last_work = instance.worked_at = self.now

    def work(self, instance):
        message, work = instance.message, instance.message.work
        instance.last_work = instance.worked_at = self.now
        message.hidden_until = self.now + HIDDEN
        now = Circumstances(
            has_notice=instance.ends_at is not None, is_turn_over=self.now - instance.began >= TURN
        )
        if not work.always_fails:
            work.history.attempts[-1].step = work.saved = work.saved + 1
        if instance.fault == "freezes" and self.happens(10):
            instance.is_frozen, instance.message = True, None
        elif instance.fault == "loses its GPU" and self.happens(10):
            self.settle(instance, Ending(1), dataclasses.replace(now, is_host_broken=True))
            self.resign(instance)
        elif work.always_fails or work.saved >= work.minutes:
            self.settle(instance, Ending(int(work.always_fails)), now)
        elif now.has_notice or now.is_turn_over:
            self.settle(instance, Ending(75, saved=True), now)
        elif self.happens(5 * DAY):
            self.events["hang"] += 1
            self.settle(instance, Ending(HUNG, hung=True), now)

    def settle(self, instance, ending, now):
        message, work = instance.message, instance.message.work
        outcome, own_stops = judge(work.job, ending, now)
        work.history.attempts[-1].outcome = outcome
        work.job = dataclasses.replace(work.job, own_stops=own_stops)
        if outcome == Outcome.FINISHED:
            work.history.is_finished = True
            self.queue.remove(message)
        elif outcome == Outcome.RETURNED:
            self.hand_back(message)
        else:
            message.hidden_until = self.now
        instance.message, instance.state = None, "idle"
