"""Random generators of torch, NumPy and Python."""

import array
import random
from typing import Any

import numpy as np
import torch

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_global(generator: object) -> bool:
    ambient = (torch.default_generator, np.random.mtrand._rand, vars(random)["_inst"])
    return any(generator is each for each in ambient)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gaussian = generator.getstate()
    return [version, np.asarray(array.array("I", words)), gaussian]


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, gaussian = state
        generator.setstate((version, tuple(words.tolist()), gaussian))


def kind_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return str(generator.device)
    return next(kind.__name__ for kind in KINDS[1:] if isinstance(generator, kind))


def made(kind: str, state: Any) -> Any:
    """A new generator of what `kind_of` said, in that state."""
    generator: Any
    if kind == "Random":
        generator = random.Random()
    elif kind in ("Generator", "RandomState"):
        bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        generator = getattr(np.random, kind)(bits[state["bit_generator"]](0))
    else:
        generator = torch.Generator(kind)
    set_state(generator, state)
    return generator


def in_state(state: Any) -> Any:
    """A new generator on the CPU, of whichever kind has such states."""
    if isinstance(state, dict):
        return made("RandomState" if "has_gauss" in state else "Generator", state)
    return made("cpu" if isinstance(state, torch.Tensor) else "Random", state)


def get_ambient() -> dict[str, Any]:
    """Of the generators behind `numpy.random.*` and `random.*`."""
    return {"numpy": get_state(np.random.mtrand._rand), "python": get_state(random)}


def set_ambient(state: dict[str, Any]) -> None:
    np.random.set_state(state["numpy"])
    set_state(random, state["python"])
