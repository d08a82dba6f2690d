"""Values of a script's own classes, modules that load themselves, and what is refused."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import gc
import pathlib
import random
import sys
import types
import typing
import uuid
import zoneinfo

import numpy as np
import pytest
import torch
from torch import nn

import dlrt
from helpers import assert_same, command, restore, save, small_state, train


@dataclasses.dataclass
class Progress:
    best: float = 9.0
    losses: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


class Point(typing.NamedTuple):
    x: int
    y: object = None


class Phase(enum.Enum):
    WARM = (1, 2)
    MAIN = (3, 4)


class Part(enum.IntFlag):
    A = 1
    B = 2


class Meter:
    def __init__(self, total=0):
        self.total = total

    def __eq__(self, other):
        return vars(self) == vars(other)


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


EVERYDAY = [
    Progress(1.0, [Frozen(2)]),
    {Point(1): Phase.MAIN, Phase.WARM: Part.A | Part.B, pathlib.Path("a"): Point(2, Point(3))},
    argparse.Namespace(out=pathlib.Path("/a/\udcff"), share=pathlib.PureWindowsPath("C:/a")),
    types.SimpleNamespace(window=collections.deque([1.5, 2], maxlen=3)),
    collections.defaultdict(list, a=[1]),
    [range(1, 9, 2), slice(None, 3), bytearray(b"ab"), np.dtype("<f2"), torch.channels_last],
    [datetime.date(2020, 2, 29), datetime.time(1, 2), datetime.timedelta(-1, 2, 3)],
    datetime.datetime(2020, 10, 25, 2, 30, tzinfo=datetime.timezone.utc),
    [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5)],
]


@pytest.mark.parametrize("value", EVERYDAY, ids=lambda value: type(value).__name__)
def test_an_everyday_value_that_appears_in_mid_run_comes_back_as_it_was(run, value):
    extra, loaded = {}, {}
    with dlrt.CheckpointManager(run, dict(extra=extra)) as checkpoints:
        extra["value"] = value
        checkpoints.step()
    restore(run, dict(extra=loaded))
    assert repr(loaded) == repr(extra) == repr(dlrt.load(run)["extra"])


def test_a_time_keeps_its_zone_and_its_fold(run):
    if "Europe/Paris" not in zoneinfo.available_timezones():
        pytest.skip("needs the time zone database")
    moment = datetime.datetime(
        2020, 10, 25, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")
    )
    assert repr(dlrt.load(save(run, dict(extra=[moment])))["extra"]) == repr([moment])


def test_containers_and_objects_are_restored_in_place(run):
    def build(n):
        inner = dict(
            meter=Meter(n), options=Attributes(a=n), counts=collections.defaultdict(lambda: 7, a=n)
        )
        window, array = collections.deque([n], 3), np.full(2, n)
        return dict(
            progress=Progress(n, [n]),
            window=window,
            seen={n},
            array=array,
            inner=inner,
            meter=Meter(n),
        )

    loaded = build(0)
    held = [loaded["progress"].losses, *loaded["inner"].values()]
    save(run, build(1))
    restore(run, loaded)
    assert_same(loaded, build(1))
    assert all(
        a is b
        for a, b in zip(held, [loaded["progress"].losses, *loaded["inner"].values()], strict=True)
    )
    assert (loaded["inner"]["options"].a, loaded["inner"]["counts"]["b"]) == (1, 7)


def test_generators_models_and_functions_inside_an_entry_are_restored(run):
    def build(seed):
        draws = [
            random.Random(seed),
            np.random.default_rng(seed),
            torch.Generator().manual_seed(seed),
        ]
        return dict(
            draws=draws,
            layers=[nn.Linear(2, 2)],
            activation=[nn.ReLU, torch.tanh][seed % 2],
            tanh=torch.tanh,
        )

    saved, loaded = build(1), build(2)
    layer = loaded["layers"][0]
    save(run, dict(extra=saved))
    restore(run, dict(extra=loaded))
    assert loaded["layers"][0] is layer and loaded["activation"] is torch.tanh
    assert_same(layer.state_dict(), saved["layers"][0].state_dict())
    assert_same(
        *([a.random(), b.random(), c.get_state()] for a, b, c in (saved["draws"], loaded["draws"]))
    )


def test_a_field_of_a_newer_dataclass_keeps_its_value(run):
    old = dataclasses.make_dataclass("Counts", ["steps"])
    new = dataclasses.make_dataclass("Counts", ["steps", "tokens"])(0, 5)
    save(run, dict(counts=old(3)))
    restore(run, dict(counts=new))
    assert (new.steps, new.tokens) == (3, 5)


class Halves(torch.Tensor):
    made: typing.ClassVar = []

    def __new__(cls, low, high):
        made = cls._make_wrapper_subclass(cls, low.shape)
        made.low, made.high = low, high
        cls.made.append(1)
        return made

    def __tensor_flatten__(self):
        return ["low", "high"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(**inner)

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_a_checkpoint_runs_no_code_that_the_program_has_not_offered(run):
    save(run, dict(extra=dict(a=Halves(torch.ones(2), torch.zeros(2)))))
    Halves.made.clear()
    with pytest.raises(
        dlrt.CheckpointError, match=r"(?s)holds a Halves.*add_safe_globals.*Nothing was"
    ):
        restore(run, dict(extra={}))
    assert dlrt.load(run)["extra"]["a"]["low"].tolist() == [1, 1] and not Halves.made
    with torch.serialization.safe_globals([Halves]):
        restore(run, dict(extra=(loaded := {})))
    assert type(loaded["a"]) is Halves and loaded["a"].low.tolist() == [1, 1]


def test_a_restore_imports_nothing_and_load_gives_plain_values_for_what_it_lacks(run):
    kind = dataclasses.make_dataclass("Gone", ["size"])
    kind.__module__ = "this"
    save(run, dict(extra=[kind(3)]))
    del kind
    gc.collect()
    gc.collect()
    assert dlrt.load(run)["extra"] == [{"size": 3}]
    with pytest.raises(dlrt.CheckpointError, match="holds a Gone from the module this"):
        restore(run, dict(extra=[]))
    assert "this" not in sys.modules


@pytest.mark.filterwarnings("ignore:.*(Sparse|quantize)")
def test_sparse_and_quantized_tensors_come_back(run):
    dense = torch.eye(4) * torch.arange(4.0)
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4]), torch.arange(4)
    values = [
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr(2),
        dense.to_sparse_bsc(2),
    ]
    values += [
        torch.quantize_per_tensor(dense, 0.1, 3, kind) for kind in (torch.qint8, torch.quint4x2)
    ]
    values += [torch.quantize_per_channel(dense, *scales, 1, torch.quint8)]
    save(run, dict(extra=values))
    restore(run, dict(extra=(loaded := [])))
    assert list(map(repr, loaded)) == list(map(repr, values))


class Renaming(nn.Linear):
    """Its loader takes an older layer's keys, and a table of any length."""

    def __init__(self, rows=0):
        super().__init__(2, 2)
        self.register_buffer("table", torch.ones(rows))

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").T
        self.table = torch.empty_like(state[prefix + "table"])
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_module_is_asked_before_a_key_or_a_shape_is_refused(run):
    old = nn.ParameterDict(
        dict(kernel=torch.randn(2, 2), bias=torch.randn(2), table=torch.randn(5))
    )
    save(run, dict(model=nn.Sequential(old)))
    restore(run, dict(model=torch.compile(model := nn.Sequential(Renaming()), backend="eager")))
    assert torch.equal(model[0].weight, old.kernel.T) and torch.equal(model[0].table, old.table)


def test_what_a_module_refuses_leaves_the_other_weights_alone_or_is_skipped(run):
    saved, model = (nn.Sequential(nn.Linear(2, 2), Renaming()) for _ in range(2))
    saved[1].bias = nn.Parameter(torch.ones(3))
    save(run, dict(model=saved))
    before = model[0].weight.clone()
    with pytest.raises(
        dlrt.CheckpointError,
        match=r"(?s)1\.bias is \[3\] in the checkpoint.*load_state_dict refused",
    ):
        restore(run, dict(model=model))
    assert torch.equal(model[0].weight, before)
    with pytest.warns(UserWarning, match=r"1\.bias is \[3\]"):
        restore(run, dict(model=model), strict=False)
    assert torch.equal(model[1].weight, saved[1].weight)


class Queue(nn.Module):
    def __init__(self, rows=0):
        super().__init__()
        self.register_buffer("queue", torch.ones(rows))
        self.register_buffer("mean", None)


def test_a_buffer_that_the_run_has_grown_or_made_comes_back_but_not_into_another_model(run):
    saved, loaded = Queue(), Queue()
    with dlrt.CheckpointManager(run, dict(model=saved)) as checkpoints:
        saved.queue, saved.mean = torch.arange(3.0), torch.ones(2)
        checkpoints.step()
    restore(run, dict(model=loaded))
    assert_same(loaded.state_dict(), saved.state_dict())
    with pytest.raises(dlrt.CheckpointError, match=r"queue is \[3\] in the checkpoint and \[7\]"):
        restore(run, dict(model=Queue(7)))


def test_a_lazy_layer_that_has_never_been_used_stays_lazy(run):
    def build():
        model = nn.ModuleList([nn.LazyLinear(2), nn.LazyLinear(2)])
        return dict(model=model, optimizer=torch.optim.Adam(model.parameters()))

    saved, loaded = build(), build()
    with dlrt.CheckpointManager(run, saved) as checkpoints:
        saved["model"][0](torch.ones(3)).sum().backward()
        saved["optimizer"].step()
        checkpoints.step()
    restore(run, loaded)
    assert torch.equal(loaded["model"][0].weight, saved["model"][0].weight)
    assert loaded["model"][1].has_uninitialized_params()


class Forgetful:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Unloadable(nn.Linear):
    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "count"] = torch.tensor(1)


@pytest.mark.parametrize(
    ("entry", "change", "said"),
    [
        (nn.ReLU, None, "this ReLU is empty"),
        (Forgetful, None, "this Forgetful is empty"),
        (lambda: Unloadable(2, 2), None, r"has count, which load_state_dict\(\) does not accept"),
        (lambda: dict(f=lambda: 1), lambda extra: extra.update(f=lambda: 2), "could not restore"),
        (dict, lambda extra: extra.update(a=Meter()), "a resumed job could not restore Meter"),
        (dict, lambda extra: extra.update(a=nn.Linear(2, 2)), "would have no Linear there"),
        (dict, lambda extra: extra.update(a=iter([])), "entry/a: a .* cannot be stored"),
        (
            nn.PReLU,
            lambda model: model.add_module("head", nn.PReLU()),
            "head.weight has been added",
        ),
        (lambda: [dlrt.DataLoader(range(3))], None, "must be a top-level entry of the state"),
    ],
)
def test_what_could_not_be_restored_is_refused_by_the_first_step(run, entry, change, said):
    state = small_state() | dict(entry=entry())
    with (
        pytest.raises(dlrt.CheckpointError, match=said),
        dlrt.CheckpointManager(run, state) as checkpoints,
    ):
        checkpoints.restore()
        train(state)
        (change or id)(state["entry"])
        checkpoints.step()
        pytest.fail("the step was taken")


def test_a_scaler_that_is_off_and_a_dict_that_is_still_empty_are_no_error(run):
    save(run, dict(scaler=torch.amp.GradScaler("cpu", enabled=False), extra={}))
    assert dlrt.load(run) == {"scaler": {}, "extra": {}}


class Descent:
    """An optimizer as a tutorial writes it."""

    def __init__(self, model):
        self.parameters, self.momentum = tuple(model.parameters()), {}

    def step(self):
        for each in self.parameters:
            self.momentum[each] = self.momentum.get(each, 0) / 2 + each.grad
            each.data -= self.momentum[each]
            each.grad = None


def test_a_plain_object_keeps_its_hold_on_the_models_parameters(run):
    def job(directory, stop):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        with dlrt.CheckpointManager(
            directory, dict(model=model, descent=(descent := Descent(model)))
        ) as checkpoints:
            for _ in range(checkpoints.restore(), stop):
                model(torch.randn(2)).sum().backward()
                descent.step()
                checkpoints.step()
        return model.state_dict()

    job(run / "resumed", 2)
    assert_same(job(run / "resumed", 4), job(run / "straight", 4))


class History(list):
    best = None


class Table(dict):
    def __init__(self):
        self.best = 0


def test_metrics_partials_factories_and_a_containers_attributes_come_back(run):
    from torchmetrics import MeanMetric
    from torchmetrics.aggregation import RunningMean

    def build():
        inner = dict(mean=MeanMetric(), scale=functools.partial(pow, 2), history=History())
        return dict(
            inner=inner,
            running=RunningMean(3),
            table=Table(),
            meters=collections.defaultdict(Meter),
        )

    def measure(state, values):
        metrics = state["inner"]["mean"], state["running"]
        return [[each.update(value), each.compute()] for value in values for each in metrics]

    saved, loaded = build(), build()
    with dlrt.CheckpointManager(run, saved) as checkpoints:
        measure(saved, [1.0, 2.0])
        saved["inner"]["scale"] = functools.partial(pow, 3)
        saved["inner"]["history"].best = saved["table"].best = saved["meters"]["a"].total = 5
        checkpoints.step()
    restore(run, loaded)
    assert_same(measure(loaded, [4.0, 8.0]), measure(saved, [4.0, 8.0]))
    assert (
        loaded["inner"]["history"].best == loaded["table"].best == loaded["meters"]["a"].total == 5
    )
    assert loaded["inner"]["scale"](2) == 9


def test_a_model_whose_state_dict_leaves_keys_out_is_restored(run):
    class Trainable(nn.Linear):
        def state_dict(self):
            return {"bias": super().state_dict()["bias"]}

    save(run, dict(model=(saved := Trainable(2, 2))))
    restore(run, dict(model=(loaded := Trainable(2, 2))))
    assert torch.equal(loaded.bias, saved.bias)


def test_export_refuses_tensors_that_it_cannot_make(run, tmp_path):
    save(run, dict(extra=dict(a=Halves(torch.ones(2), torch.zeros(2)))))
    code, _, said = command("export", run, tmp_path / "a.pt")
    assert code != 0 and "Halves, which only that library can make" in said
