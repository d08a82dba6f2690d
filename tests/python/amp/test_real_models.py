"""MixedPrecision with compiled, checkpointed, sparse and sensitive layers."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dlrt
from helpers import assert_same, restore, save, small_model


def trained(model, forward=None, steps=6, whole_step=lambda step: step, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    amp = dlrt.MixedPrecision(model, optimizer, **{"dtype": torch.half} | options)

    @whole_step
    def step(x):
        with amp.autocast():
            loss = (forward or model)(x).float().square().mean()
        return amp.backward(loss)

    torch.manual_seed(1)
    for _ in range(steps):
        step(torch.randn(6, 4))
    return amp


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")  # The others round differently.


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks, and hides the warning.
@pytest.mark.parametrize("what", ["model", "step"])
def test_compiling_changes_no_bit(what):
    plain = small_model()
    dlrt.keep_fp32(plain[3])
    other = copy.deepcopy(plain)
    trained(plain, accumulate=2, clip_norm=1.0)
    how = dict(forward=compiled(other)) if what == "model" else dict(whole_step=compiled)
    trained(other, accumulate=2, clip_norm=1.0, **how)
    assert_same(other.state_dict(), plain.state_dict())


def test_autocast_and_keep_fp32_break_no_graph():
    model = nn.Sequential(nn.Linear(4, 4), dlrt.keep_fp32(nn.Linear(4, 4)))
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters()), dtype=torch.half)

    @torch.compile(backend="eager", fullgraph=True)
    def forward(x):
        with amp.autocast():
            return model[0](x), model(x)

    assert [y.dtype for y in forward(torch.ones(4))] == [torch.half, torch.float]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(reentrant):
    plain = nn.Sequential(
        nn.Linear(4, 8), nn.Linear(8, 8), nn.Dropout(0.3), dlrt.keep_fp32(nn.Linear(8, 2))
    )
    other = copy.deepcopy(plain)
    trained(plain, accumulate=2)
    trained(
        other, lambda x: checkpoint(other[1:], other[0](x), use_reentrant=reentrant), accumulate=2
    )
    assert_same(other.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_sparse_gradients_give_the_norm_and_the_update_of_dense_ones(dtype):
    def run(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4, sparse=sparse), nn.Linear(4, 2))
        amp = dlrt.MixedPrecision(
            model,
            torch.optim.SGD(model.parameters(), 0.1),
            dtype=dtype,
            accumulate=2,
            clip_norm=0.1,
        )
        for _ in range(12):
            with amp.autocast():
                loss = model(torch.randint(5, (9,))).float().square().mean()
            amp.backward(loss)
        return model.state_dict(), amp.grad_norm

    torch.testing.assert_close(run(True), run(False))


def test_the_norm_is_tracked_on_request_and_changes_nothing():
    plain = small_model()
    other = copy.deepcopy(plain)
    assert trained(plain).grad_norm is None
    norm = trained(other, track_norm=True).grad_norm
    assert norm == torch.nn.utils.get_total_norm([p.grad for p in other.parameters()])
    assert_same(other.state_dict(), plain.state_dict())


def test_skipped_steps_count_the_whole_run(run):
    model, factors = nn.Linear(4, 2), iter([1e-3, torch.inf, torch.inf, 1e-3, torch.inf, 1e-3])
    amp = trained(model, lambda x: model(x) * next(factors))
    assert amp.skipped_steps == 3
    save(run, dict(amp=amp))
    restore(run, dict(amp=(resumed := trained(model, steps=0))))
    assert resumed.skipped_steps == 3

    older = {key: value for key, value in amp.state_dict().items() if key != "skipped_steps"}
    resumed.load_state_dict(older)
    assert resumed.skipped_steps == 0


def overflowing():
    """The result of "big" is past fp16's range, and "norm" brings it back."""
    model = nn.Sequential()
    for name, layer in dict(
        first=nn.Linear(4, 4), big=nn.Linear(4, 4), norm=nn.LayerNorm(4), last=nn.Linear(4, 2)
    ).items():
        model.add_module(name, layer)
    model.big.weight.data *= 1e6
    return model


def test_repeated_overflows_name_the_layer_and_keep_fp32_cures_them():
    model = overflowing()
    with pytest.warns(UserWarning, match=r"comes from big \(Linear\).*keep_fp32") as caught:
        assert trained(model, steps=30).skipped_steps == 30
    assert len(caught) == 1
    assert not any(module._forward_hooks for module in model.modules())

    dlrt.keep_fp32(model.big)
    dlrt.keep_fp32(model.norm)
    assert trained(model, steps=30).skipped_steps < 5


def test_overflows_with_good_steps_between_them_name_the_layer_too():
    model = overflowing()
    model.big.weight.data /= 1e3
    factors = iter([1, 1e3] * 20)
    with pytest.warns(UserWarning, match=r"comes from big \(Linear\)"):
        trained(model, lambda x: model(x * next(factors)), steps=40)


def test_bad_data_is_not_blamed_on_a_layer():
    model = overflowing()
    with pytest.warns(UserWarning, match=r"comes from the input of first \(Linear\)"):
        trained(model, lambda x: model(x * torch.nan), steps=20)


def test_the_last_error_names_the_layer_of_a_compiled_model():
    model = compiled(overflowing())
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match=r"50 .* from big \(Linear\)"):
        warnings.simplefilter("ignore")
        trained(model, steps=50)
    assert compiled(lambda x: x + torch.compiler.is_compiling())(torch.zeros(())) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_layer_in_fp32_uses_its_own_weights(clone):
    layer = dlrt.keep_fp32(nn.Linear(4, 2))
    other, x = clone(layer), torch.randn(3, 4).bfloat16()
    nn.init.zeros_(layer.weight)
    with torch.autocast("cpu"):
        found = other(input=x)
    assert_same(found, nn.functional.linear(x.float(), other.weight, other.bias))
    assert list(other.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(2, 2).half(), r"module\.float\(\)"),
        (nn.ModuleList(), "each module"),
        (nn.Linear, "takes an nn.Module"),
    ],
)
def test_keep_fp32_refuses_what_it_cannot_keep(module, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dlrt.keep_fp32(module)
