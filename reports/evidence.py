"""What a finding shows: values with their bits, where the errors lie, and the code that ran."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import numpy as np

from accy.ir import Array, Format, as_format, require

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_LONGEST_LISTING = 40_000
_MOST_AXES = 64  # NumPy's own limit


@dataclass(frozen=True)
class Element:
    """One value, with every bit."""

    format: Format
    bits: int

    def __post_init__(self) -> None:
        fits = 0 <= self.bits < 256**self.format.nbytes
        require(fits, "bad_number", f"{self.bits:#x} does not fit in {self.format}")

    @staticmethod
    def at(array: Array, index: tuple[int, ...]) -> Element:
        format = as_format(array.dtype)
        return Element(format, int(array.view(format.unsigned.dtype)[index]))

    @property
    def value(self) -> str:
        """The exact value: a float in hexadecimal, anything else in decimal."""
        number = self._number()
        return re.sub(r"\.?0*p", "p", number.hex()) if isinstance(number, float) else str(number)

    @property
    def decimal(self) -> str:
        """Enough digits to tell it from its neighbours."""
        number = self._number()
        return f"{number:.9g}" if self.format.is_float and self.format.bits < 64 else str(number)

    @property
    def hex(self) -> str:
        return f"0x{self.bits:0{2 * self.format.nbytes}x}"

    @property
    def fields(self) -> tuple[str, ...]:
        """In binary: a float's sign, exponent and fraction, or an integer's bytes."""
        digits = f"{self.bits:0{8 * self.format.nbytes}b}"
        if self.format.is_float:
            point = -self.format.fraction_bits
            return digits[0], digits[1:point], digits[point:]
        return tuple(re.findall(".{8}", digits))

    def _number(self) -> int | float:
        scalar = np.array(self.bits, self.format.unsigned.dtype).view(self.format.dtype)
        with np.errstate(invalid="ignore"):
            return float(scalar.astype(np.float64)) if self.format.is_float else int(scalar)


@dataclass(frozen=True)
class Operand:
    """An input's element that a wrong element depends on, alone or `among_others`."""

    name: str
    index: tuple[int, ...]
    element: Element
    among_others: bool = False


@dataclass(frozen=True)
class Spread:
    """Where an output's wrong elements lie, and how far off they are.

    The output is seen as a table whose columns are its last axis. Each character of `map` stands
    for a `patch` of rows and columns: "." if all are right, else the ninths that are wrong, rounded
    up. `histogram[k]` counts those from 2^k to under 2^(k+1) ULP away, and `unordered` those with a
    NaN on one side.
    """

    shape: tuple[int, ...]
    patch: tuple[int, int]
    map: tuple[str, ...]
    histogram: tuple[int, ...]
    unordered: int

    def __post_init__(self) -> None:
        is_possible = len(self.shape) <= _MOST_AXES and self.total < 2**63
        require(is_possible, "bad_shape", "no array has its shape")

    @property
    def count(self) -> int:
        return sum(self.histogram) + self.unordered

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def of(failed: Array, distance: Array) -> Spread:
        table = failed.reshape(-1, failed.shape[-1] if failed.ndim else 1)
        height, width = table.shape
        patch = -(-height // _MAP_ROWS), -(-width // _MAP_COLUMNS)
        rows, columns = np.arange(0, height, patch[0]), np.arange(0, width, patch[1])
        wrong = np.add.reduceat(np.add.reduceat(table, columns, 1, np.int64), rows, 0)
        sizes = np.outer(np.diff(rows, append=height), np.diff(columns, append=width))
        marks = np.array(list(".123456789"))[-(-9 * wrong // sizes)]
        errors = np.asarray(distance)[failed]
        finite = errors[np.isfinite(errors)]
        histogram = np.bincount(np.frexp(np.maximum(finite, 1))[1] - 1).tolist()
        lines = tuple(map("".join, marks))
        return Spread(failed.shape, patch, lines, tuple(histogram), errors.size - finite.size)


@dataclass(frozen=True)
class Mismatch:
    """The first of an output's `count` wrong elements, out of `total`.

    `expected` is the least and the greatest value allowed, or None if only a NaN is. `ulps` is the
    distance to the nearer of them, and None if a NaN is on one side only. `spread` may be of
    the case as it was first found, since a reduced one has little to show.
    """

    output: str
    index: tuple[int, ...]
    operands: tuple[Operand, ...]
    expected: tuple[Element, Element] | None
    may_be_nan: bool
    observed: Element
    ulps: int | None
    count: int
    total: int
    spread: Spread | None = None


@dataclass(frozen=True)
class Answer:
    """One executor's result for a finding's case. `element` is at the mismatch's index."""

    executor: str
    verdict: str
    element: Element | None = None
    remark: str = ""


@dataclass(frozen=True)
class Listing:
    """A kernel's code at one stage of compiling."""

    title: str
    text: str

    @staticmethod
    def of(title: str, text: str) -> Listing:
        # PTX names its source files in full, and a case is passed on to other people.
        text = re.sub(r'(?m)^(\.file \d+ ").*/', r"\1", text)
        if (more := len(text) - _LONGEST_LISTING) > 0:
            text = f"{text[:_LONGEST_LISTING]}\n... and {more:,} more characters"
        return Listing(title, text)
