"""A finding: one thing that went wrong, with the case that shows it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from accy.ir import Array, Format, Kernel, Program, as_format


class Cause(StrEnum):
    """Why a value is wrong."""

    FLUSH = "subnormal flushed to zero"
    CONTRACTION = "contraction"
    DOUBLE_ROUNDING = "double rounding"
    ROUNDING = "wrong rounding mode"
    EXCESS = "excess precision"
    MISSING_WRAP = "missing wrap"
    UNWRITTEN = "unwritten output"
    TAIL = "tail only"
    LOST_NAN = "lost NaN"
    UNEXPECTED_NAN = "unexpected NaN"
    NAN_BITS = "NaN's bits changed"
    SIGN_OF_ZERO = "sign of zero"
    UNKNOWN = "wrong value"

    @classmethod
    def incidental(cls) -> tuple[Cause, ...]:
        """Those that almost any fault can look like, on some inputs."""
        return cls.LOST_NAN, cls.UNEXPECTED_NAN, cls.NAN_BITS, cls.SIGN_OF_ZERO


class Size(NamedTuple):
    """Of a case: its ops but for constants, and the elements of its inputs."""

    ops: int
    elements: int


@dataclass(frozen=True)
class Element:
    """One value, with every bit."""

    format: Format
    bits: int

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
class Mismatch:
    """The first of an output's `count` wrong elements, out of `total`.

    `expected` is the least and the greatest value allowed, or None if only a NaN is. `ulps` is the
    distance to the nearer of them, and None if a NaN is on one side only.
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


@dataclass(frozen=True, eq=False)
class Finding:
    """`what` is the op or kind of kernel at fault, and `origin` where the case came from.

    `inputs` has an array for each of the program's inputs, or for each of a kernel's parameters;
    `settings` has the rest: the target, a kernel's grid. `agreeing` executors got it right, and
    it was seen `also_on` others. `site` tells it from other faults of its stage. The freedoms in
    `allowed_by` would together have allowed it. `reduced` is its case's size before and after.
    """

    kind: str
    executor: str
    stage: str
    cause: str
    what: str
    program: Program | Kernel
    inputs: tuple[Array, ...] = field(repr=False)
    origin: str = ""
    detail: str = ""
    mismatch: Mismatch | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    agreeing: tuple[str, ...] = ()
    occurrences: int = 1
    site: str = ""
    allowed_by: tuple[str, ...] = ()
    also_on: frozenset[str] = frozenset()
    is_generated: bool = False
    reduced: tuple[Size, Size] | None = None

    @property
    def executors(self) -> tuple[str, ...]:
        """All that it was seen on, the case's own first."""
        return self.executor, *sorted(self.also_on - {self.executor})

    @property
    def signature(self) -> str:
        """A name that is safe as a folder's, and is the same for any case and machine."""
        identity = f"{self.stage}\n{self.site}"
        words = re.findall("[a-z0-9]+", identity.lower())
        digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()
        return f"{'-'.join(words)[:48].strip('-')}-{digest[:8]}"

    @property
    def named_inputs(self) -> dict[str, Array]:
        program = self.program
        names = (
            program.param_names
            if isinstance(program, Kernel)
            else [port.name for port in program.inputs]
        )
        return dict(zip(names, self.inputs, strict=True))
