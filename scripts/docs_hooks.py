"""MkDocs hooks that give the site the same layout as the repository.

Each page has its file's path in the repository, so one relative link works both on GitHub and in
the site, and MkDocs checks it. A file outside docs/ becomes a page if the nav or another page
links to it. Public Python modules and C++ headers are shown as API reference, and any other file
as a listing. Links to directories are not supported.
"""

import posixpath
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel
from pygments.lexers import find_lexer_class_for_filename

ROOT = Path(__file__).resolve().parent.parent
LINK = re.compile(r"\]\(([^)#\s]+)")
PUBLIC_MODULE = re.compile(r"python/(dlrt(?:/[a-z]\w*)*)(?:/__init__)?\.py")
PUBLIC_HEADER = re.compile(r"cpp/include/(dlrt/\w+\.h)")
# The name that a C++ declaration introduces: that of a type, a function or a constant.
DECLARED_NAME = re.compile(
    r"^(?:class|struct|enum class|enum|using|concept) (\w+)|(operator\W+?|\w+)(?:\(| =)", re.M
)


class SourcePage(File):  # type: ignore[misc, unused-ignore]  # Any, where MkDocs is not installed.
    """A page that keeps the name of the file that it shows, such as examples/mnist.py."""

    def is_documentation_page(self) -> bool:
        return True


def on_config(config: MkDocsConfig) -> None:
    config.nav = list(_expand_globs(config.nav or []))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = files.documentation_pages()
    for page in pages:
        files.remove(page)
    # Whatever is not in the repository is left out, and MkDocs then reports the link to it.
    unused = _repository_files()
    wanted = [*_paths_in(config.nav), *(f"docs/{page.src_uri}" for page in pages)]
    while wanted:
        path = wanted.pop()
        if path not in unused:
            continue
        unused.remove(path)
        text = (ROOT / path).read_text(encoding="utf-8")
        if path.endswith(".md"):
            files.append(File.generated(config, path, content=text))
            folder = posixpath.dirname(path)
            wanted += [posixpath.normpath(posixpath.join(folder, to)) for to in LINK.findall(text)]
        else:
            page = SourcePage.generated(
                config, path, content=_render(path, text), inclusion=InclusionLevel.NOT_IN_NAV
            )
            page.dest_uri = f"{path}.html"
            files.append(page)
    return files


def _repository_files() -> set[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return {path for path in paths if (ROOT / path).is_file()}


def _expand_globs(nav: list[Any]) -> Iterator[Any]:
    for item in nav:
        if isinstance(item, dict):
            yield {
                title: list(_expand_globs(entry)) if isinstance(entry, list) else entry
                for title, entry in item.items()
            }
        elif "*" in item:
            yield from sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(item))
        else:
            yield item


def _paths_in(nav: Any) -> Iterator[str]:
    if isinstance(nav, str):
        yield nav
    else:
        for entry in nav.values() if isinstance(nav, dict) else nav:
            yield from _paths_in(entry)


def _render(path: str, text: str) -> str:
    if module := PUBLIC_MODULE.fullmatch(path):
        name = module[1].replace("/", ".")
        return f"# {name}\n\n::: {name}\n"
    if header := PUBLIC_HEADER.fullmatch(path):
        sections = map(_render_declaration, _declarations(text))
        return "\n".join([f"# {header[1]}\n", _code(f"#include <{header[1]}>", "cpp"), *sections])
    lexer = find_lexer_class_for_filename(path)
    return f"# {path}\n\n{_code(text, lexer.aliases[0] if lexer else 'text')}"


def _declarations(header: str) -> Iterator[list[str]]:
    """Yields each top-level declaration's lines, with its comment and without private members.

    It relies on clang-format's layout, in which only top-level lines start in the first column.
    """
    lines: list[str] = []
    is_private = False
    for line in header.splitlines():
        if re.match(r"#|namespace |(class|struct) \w+;$", line) or (line[:1] == "}" and not lines):
            continue
        if re.match(r" (public|protected|private):|}", line):
            is_private = line.startswith(" private:")
        if is_private or not (line or lines):
            continue
        if line.startswith("}") and lines and not lines[-1]:
            lines.pop()
        lines.append(line)
        code = [each.split("//")[0].rstrip() for each in lines]
        is_closed = sum(each.count("{") - each.count("}") for each in code) == 0
        if is_closed and code[-1].endswith((";", "}")):
            yield lines
            lines = []
    if any(line and not line.startswith("//") for line in lines):
        raise PluginError("Cannot find the end of this C++ declaration:\n" + "\n".join(lines[:10]))


def _render_declaration(lines: list[str]) -> str:
    comment = "\n".join(line[4:] for line in lines if line.startswith("///"))
    code = "\n".join(line for line in lines if not line.startswith("//")).strip()
    name = DECLARED_NAME.search(re.sub(r"^template <.*>$", "", code, flags=re.M))
    heading = f"## `{name[1] or name[2]}`\n\n" if name else ""
    return f"{heading}{comment}\n\n{_code(code, 'cpp')}"


def _code(text: str, language: str) -> str:
    return f"``````{language}\n{text.rstrip()}\n``````\n"
