import pytest
import torch

import dlrt
from helpers import small_state


def error(wanted="2.00 GiB", free="300.00 MiB", used="21.00 GiB", idle="100.00 MiB", cap=""):
    """In the words of torch's CUDA allocator."""
    return torch.OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {wanted}. GPU 0 has a total capacity of 22.00 GiB "
        f"of which {free} is free. Process 41 has 21.70 GiB memory in use. {cap}Of the allocated "
        f"memory {used} is allocated by PyTorch, and {idle} is reserved by PyTorch but unallocated."
    )


def note_on(raised, run):
    state = small_state()
    amp = dlrt.MixedPrecision(state["model"], state["optimizer"])
    with (
        pytest.raises(torch.OutOfMemoryError) as caught,
        dlrt.CheckpointManager(run, state),
        amp.autocast(),
    ):
        raise raised
    assert caught.value is raised
    return str(raised).split("\ndlrt: ")[1:]


@pytest.mark.parametrize(
    ("figures", "setting", "words"),
    [
        ({}, "", "full, not fragmented: at least 1.61 GiB more is needed, so no allocator"),
        (dict(free="0 bytes"), "", "at least 1.90 GiB more is needed"),
        (dict(used="17.00 GiB", idle="4.00 GiB"), "", "ALLOC_CONF=expandable_segments:True"),
        (dict(used="17.00 GiB", idle="4.00 GiB"), "expandable_segments: True", "fewer shapes"),
        (dict(used="5.00 GiB"), "", "16.61 GiB is used by something other"),
        (
            dict(free="12.00 GiB", used="9.00 GiB", cap="10.00 GiB allowed; "),
            "",
            "1.00 GiB more is needed",
        ),
    ],
)
def test_the_note_tells_fragmentation_from_size(run, monkeypatch, figures, setting, words):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", setting)
    (note,) = note_on(error(**figures), run)
    assert words in note


def test_a_message_with_no_figures_is_left_alone(run):
    assert note_on(torch.OutOfMemoryError("Tried to allocate more than 1EB memory."), run) == []


def test_the_backward_pass_gets_the_note_too():
    model = torch.nn.Linear(2, 1)
    amp = dlrt.MixedPrecision(model, torch.optim.SGD(model.parameters()))

    def fail(_):
        raise error()

    model.weight.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError, match="dlrt: The GPU is full"):
        amp.backward(model(torch.ones(2)))
