"""Every way to apply a scalar op: its format and attributes, and the cell that it fills."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from accy.ir import FLOATS, FORMATS, ROUNDINGS, SCALAR_OPS, Format, Var, i1
from accy.tracing import Trace
from properties.cases import Cell

# Two ops that `contract` may fuse, and that nothing else may. A product with two uses is never
# fused, so each leaves a different operand out of its own: (op, that operand, the product's side).
_AFTER_MUL = {
    "mul then add": ("add", 2, 1),
    "mul then sub": ("sub", 0, 0),
    "mul then sub from": ("sub", 1, 1),
}


@dataclass(frozen=True)
class Variant:
    """An op with the formats of its operands, and its attributes."""

    op: str
    formats: tuple[Format, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def format(self) -> Format:
        return self.formats[-1]

    @property
    def rounding(self) -> str:
        return str(self.attrs.get("rounding", "nearest_even"))

    @property
    def is_elementary(self) -> bool:
        return self.op in SCALAR_OPS and SCALAR_OPS[self.op].elementary

    @property
    def is_kernel_only(self) -> bool:
        return self.op in SCALAR_OPS and SCALAR_OPS[self.op].kernel_only

    @property
    def cost(self) -> int:
        """Roughly the work to expand, compile and judge it, where a native op is 1."""
        if self.is_elementary or (self.op == "rem" and self.format.is_float):
            return 12
        is_narrow = self.format.is_narrow or self.attrs.get("to", self.format).is_narrow
        return 1 + is_narrow + 2 * (self.rounding != "nearest_even")

    def cell(self, freedom: str = "strict") -> Cell:
        words = [self.op]
        words += [f"to {self.attrs['to']}"] if "to" in self.attrs else []
        words += ["saturating"] if self.attrs.get("saturate") else []
        words += [f"under {freedom}"] if freedom != "strict" else []
        return Cell(" ".join(words), self.format.name, self.rounding)

    def emit(self, trace: Trace, operands: Sequence[Var]) -> Var:
        if self.op in _AFTER_MUL:
            (name, left_out, side), factors = _AFTER_MUL[self.op], list(operands)
            terms = [factors.pop(left_out)]
            terms.insert(side, trace.emit("mul", *factors, **self.attrs)[0])
            return trace.emit(name, *terms, **self.attrs)[0]
        return trace.emit(self.op, *operands, **self.attrs)[0]


def _variants(format: Format) -> Iterator[Variant]:
    modes = [{"rounding": rounding} for rounding in ROUNDINGS]
    for row in SCALAR_OPS.values():
        if format in row.formats:
            for attrs in modes if row.rounds and format.is_float else [{}]:
                yield Variant(row.name, (format,) * row.arity, attrs)
    for to in FORMATS.values():
        if to.is_float:
            for mode, saturate in itertools.product(modes, (False, True)):
                yield Variant("convert", (format,), {"to": to, **mode, "saturate": saturate})
        else:
            yield Variant("convert", (format,), {"to": to})
        if to.bits == format.bits:
            yield Variant("bitcast", (format,), {"to": to})
    yield Variant("select", (i1, format, format))
    if format in FLOATS:
        yield from (Variant(name, (format,) * 3) for name in _AFTER_MUL)
        yield Variant("mul then add", (format,) * 3, {"rounding": "down"})


VARIANTS = tuple(variant for format in FORMATS.values() for variant in _variants(format))
