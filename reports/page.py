"""report.html: one page that needs no network, and can be read without its script."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from accy.ir import FORMATS
from reports import wording
from reports.evidence import Spread
from reports.model import Cell, FindingStatus, Results, Tally

if TYPE_CHECKING:
    from jinja2 import Template

# The findings share this many characters of code. Their cases hold the rest.
_CODE_CHARACTERS = 3_000_000
_SHORTEST_LISTING = 1_500
_MOST_BARS = 10


class _Bar(NamedTuple):
    label: str
    elements: int


def as_page(report: Results) -> bytes:
    entries = report.entries
    listings = sum(1 + len(entry.finding.code) for entry in entries)
    coverage = report.coverage
    page = _template().render(
        report=report,
        entries=entries,
        statuses=Counter(entry.status for entry in entries),
        longest=max(_SHORTEST_LISTING, _CODE_CHARACTERS // max(listings, 1)),
        formats=_formats(coverage),
        matrix=_matrix(coverage),
        why=report.reasons_by_cell,
        written=datetime.now(UTC),
    )
    return page.encode()


@functools.cache
def _template() -> Template:
    import jinja2  # which a worker never needs
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else _legible(str(value)),
    )
    environment.filters["grouped"] = "{:,}".format
    environment.globals |= {
        "wording": wording,
        "FindingStatus": FindingStatus,
        "flattened": _flattened,
        "shades": _shades,
        "bars": _bars,
    }
    return environment.get_template("report.html")


def _legible(text: str) -> str:
    """Escape control characters and bidirectional marks, but keep newlines and tabs."""
    return re.sub(r"[^\n\t -~]+", lambda match: wording.printable(match[0]), text)


def _flattened(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, (*path, key))
    elif isinstance(value, list | tuple):
        yield from _flattened(", ".join(map(str, value)), path)
    elif value is not None and value != "":
        yield " ".join(path), str(value)


def _formats(coverage: Mapping[Cell, object]) -> list[str]:
    met = dict.fromkeys(cell.format for cell in coverage)
    return [format for format in dict.fromkeys([*FORMATS, *met]) if format in met]


def _matrix(coverage: Mapping[Cell, dict[str, Tally]]) -> dict[str, dict[str, Any]]:
    """By row and format, the cell and its tallies."""
    rows: dict[str, dict[str, Any]] = {}
    for cell, tallies in coverage.items():
        rows.setdefault(str(cell._replace(format="")).strip(), {})[cell.format] = cell, tallies
    return dict(sorted(rows.items()))


def _shades(spread: Spread) -> dict[int, str]:
    """For each number of ninths that are wrong, an SVG path over its patches."""
    paths: dict[int, str] = {}
    for y, row in enumerate(spread.map):
        for run in re.finditer(r"([1-9])\1*", row):
            ninths, width = int(run[1]), len(run[0])
            paths[ninths] = f"{paths.get(ninths, '')}M{run.start()} {y}h{width}v1h-{width}z"
    return paths


def _bars(spread: Spread) -> list[_Bar]:
    """The histogram from its first error to its last, with bins joined until it is short."""
    histogram = spread.histogram
    first = next((power for power, count in enumerate(histogram) if count), len(histogram))
    step = max(1, -(-(len(histogram) - first) // _MOST_BARS))
    bars = [
        _Bar(_span(power, power + step), sum(histogram[power : power + step]))
        for power in range(first, len(histogram), step)
    ]
    return [*bars, _Bar("NaN", spread.unordered)] if spread.unordered else bars


def _span(low: int, high: int) -> str:
    if high > 10:
        return f"2^{low} to 2^{high}"
    return "1" if high == 1 else f"{2**low:,} to {2**high - 1:,}"
