"""The API reference is generated from docstrings, so each must match its signature."""

import functools
import importlib
import inspect
import re

import pytest

MODULES = ["dlrt", "dlrt.data", "dlrt.testing", "dlrt.lightning", "dlrt.transformers"]
OPTIONAL = {"dlrt.lightning": "lightning", "dlrt.transformers": "transformers"}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "dlrt"


def documented_arguments(docstring, sections=("Args",)):
    pattern = rf"^(?:{'|'.join(sections)}):\n((?:    .*\n|\n)*)"
    text = "".join(re.findall(pattern, inspect.cleandoc(docstring) + "\n", re.MULTILINE))
    return set(re.findall(r"^    (\*{0,2}\w+)(?: \(.*?\))?: +\S", text, re.MULTILINE))


def arguments(function):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(function).parameters.values()
    return {stars.get(each.kind, "") + each.name for each in parameters} - {"self", "cls"}


def problems_of_function(name, function):
    if not function.__doc__:
        return [f"{name} has no docstring"]
    real, documented = arguments(function), documented_arguments(function.__doc__)
    return [f"{name} does not document {each}" for each in sorted(real - documented)] + [
        f"{name} documents {each}, which it does not take" for each in sorted(documented - real)
    ]


def problems_of_constructor(name, kind):
    # A dataclass with no docstring is given its signature as one.
    if not kind.__doc__ or kind.__doc__.startswith(f"{kind.__name__}("):
        return [f"{name} has no docstring"]
    real = arguments(kind.__init__) if is_ours(kind.__init__) else set()
    documented = documented_arguments(kind.__doc__)
    # A record that dlrt returns describes its fields as attributes.
    missing = real - documented - documented_arguments(kind.__doc__, ["Attributes"])
    if "native" in real:  # A handle to a C++ object, which users never construct.
        missing = set()
    return [f"{name} does not document {each}" for each in sorted(missing)] + [
        f"{name} documents {each}, which it does not take" for each in sorted(documented - real)
    ]


def problems_of_class(name, kind):
    problems = problems_of_constructor(name, kind)
    foreign = [base for base in kind.__mro__ if not is_ours(base)]
    for attribute in dir(kind):
        member = inspect.getattr_static(kind, attribute, None)
        if attribute.startswith("_"):
            continue
        if isinstance(member, property | functools.cached_property):
            if not member.__doc__:
                problems.append(f"{name}.{attribute} has no docstring")
            continue
        function = getattr(member, "__func__", member)
        if not inspect.isfunction(function) or not is_ours(function):
            continue
        # A hook that a trainer calls is documented by that trainer.
        is_hook = not function.__doc__ and any(hasattr(base, attribute) for base in foreign)
        if not is_hook:
            problems += problems_of_function(f"{name}.{attribute}", function)
    return problems


@pytest.mark.parametrize(
    "module_name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in OPTIONAL)) for name in MODULES],
)
def test_every_public_callable_documents_its_arguments(module_name):
    if module_name in OPTIONAL:
        pytest.importorskip(OPTIONAL[module_name])
    module = importlib.import_module(module_name)
    problems = []
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            problems += problems_of_class(name, thing)
        elif callable(thing):
            problems += problems_of_function(name, thing)
    assert not problems, "\n".join(problems)


def test_a_missing_or_misspelled_argument_is_found():
    def function(first, *rest, second=0):
        """Does nothing.

        Args:
            first: Documented, on
                two: lines.
            *rest: Documented.
            sekond: Misspelled.

        Returns:
            second: Not an argument here.
        """

    assert problems_of_function("f", function) == [
        "f does not document second",
        "f documents sekond, which it does not take",
    ]
