"""Requires that C++ includes point only to earlier layers, and Python imports form no cycle."""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_BASE = ("support", "host")
_ENGINE = (
    *_BASE,
    "distributed",
    "storage",
    *(f"checkpoint/{each}" for each in ("format", "state", "save", "load", "run", "mirror")),
    "checkpoint/restore",
    "checkpoint/inspect",
    "checkpoint",
    "checkpoint/manager",
)

MAY_INCLUDE: dict[str, tuple[str, ...]] = {
    **{folder: _ENGINE[:index] for index, folder in enumerate(_ENGINE)},
    **dict.fromkeys(("amp", "meter", "tuning"), _BASE),
    "streaming": (*_BASE, "storage"),
    "data": (*_BASE, "streaming"),
    "spot": (*_BASE, "distributed"),
    "c10d": (*_BASE, "distributed"),
    "images": (*_BASE, "streaming", "data"),
    "images/ops": (*_BASE, "images"),
    "frontend": (*_BASE, "amp"),
}
"""By folder of cpp/src. Any may also include itself, and the public headers."""


def wrong_includes(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*.*")):
        folder = path.parent.relative_to(root).as_posix()
        if folder not in MAY_INCLUDE:
            yield f"{path}: {folder} is no layer. Add it to {Path(__file__).name}."
            continue
        for other in re.findall(r'^#include "(.*)/[^/]*"', path.read_text(), re.MULTILINE):
            if other not in (folder, "dlrt", *MAY_INCLUDE[folder]):
                yield f"{path}: {folder} may not include {other}."


def _imports(path: Path, modules: dict[str, Path]) -> Iterator[str]:
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in modules else str(node.module)


def import_cycles(root: Path) -> Iterator[str]:
    modules = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for pattern in ("*.py", "*.pyi")
        for path in root.rglob(pattern)
    }
    graph = {name: set(_imports(path, modules)) & modules.keys() for name, path in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield "These modules import one another: " + " → ".join(reversed(error.args[1]))


if __name__ == "__main__":
    project = Path(sys.argv[1])
    problems = [*wrong_includes(project / "cpp/src"), *import_cycles(project / "python")]
    sys.exit("\n".join(problems) or None)
