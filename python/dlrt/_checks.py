"""Checks of argument types, so that a wrong one is named. Ranges are checked in C++."""

import numbers
import operator
from typing import Any, overload


@overload
def as_int(name: str, value: int) -> int: ...
@overload
def as_int(name: str, value: int | None) -> int | None: ...
def as_int(name: str, value: Any) -> int | None:
    """`value` as a 64-bit int. A float such as 1e4 passes."""
    if value is None:
        return None
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        result = operator.index(number)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not -(2**63) <= result < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, but is {result}")
    return result


@overload
def as_float(name: str, value: float) -> float: ...
@overload
def as_float(name: str, value: float | None) -> float | None: ...
def as_float(name: str, value: Any) -> float | None:
    """`value` as a float. A tensor or an array of one element passes."""
    if value is None:
        return None
    try:
        number = value.item() if hasattr(value, "item") else value
    except (RuntimeError, ValueError):
        number = None
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a single number, not {value!r}")
    return float(number)
