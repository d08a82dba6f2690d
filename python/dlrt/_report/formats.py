"""Numbers, times and tables as a report shows them."""

import time
from collections.abc import Iterable
from html import escape

_YEAR_10000 = 253402300800


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def moment(unix_time: float | None) -> str:
    """In UTC, since a run's hosts and the page's readers may be anywhere."""
    if unix_time is None or not 0 <= unix_time < _YEAR_10000:
        return ""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(unix_time))


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def table(head: Iterable[str], rows: Iterable[Iterable[str]], kind: str = "numbers") -> str:
    """Every cell is text. `kind` is a class of the style sheet, which aligns them."""

    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="wide {kind}"><table>{row(head, "th")}{body}</table></div>'
