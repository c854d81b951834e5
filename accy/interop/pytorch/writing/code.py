"""The text of a function while it is written: names, literals, sizes and statements."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from accy.ir import Constant, Format, Number, Op, Region, Type, Var, i1

# It takes the code, the op and the names of its operands. It returns an expression for the last
# result, or None if its statements have assigned them all.
Rule: TypeAlias = Callable[..., str | None]

_RENAMED = {"i1": "bool", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}
_NAME = re.compile(r"\bv\d+\b")


@dataclass(frozen=True)
class Style:
    """Choices between ways to write one program. None changes its result.

    `in_place` builds results by writes through views. `traced` has `torch.cond` and
    `torch.while_loop` for Python's own. Each of the `dynamic` extents is read from an argument.
    """

    in_place: bool = False
    traced: bool = False
    dynamic: tuple[int, ...] = ()


def dtype(format: Format) -> str:
    return f"torch.{_RENAMED.get(format.name, format.dtype.name)}"


def is_storage_only(format: Format) -> bool:
    """PyTorch calls these shell dtypes: it can view and convert them, and promises little else."""
    return format.bits == 8 if format.is_float else format.kind == "unsigned" and format.bits > 8


def literal(number: Number) -> str:
    if math.isfinite(number):
        return repr(number)
    return "torch.nan" if math.isnan(number) else f"{'-' * (number < 0)}torch.inf"


def number_of(value: Constant) -> Number | None:
    """The Python number for every element, if there is one that keeps their bits."""
    format = value.type.format
    if not value.is_uniform:
        return None
    with np.errstate(invalid="ignore"):
        number: Number = np.frombuffer(value.data, format.dtype).item()
    return None if math.isnan(number) and value.bits != format.encode(math.nan) else number


def listed(items: Iterable[object]) -> str:
    """A tuple."""
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def permuted(x: str, order: Sequence[int]) -> str:
    return x if list(order) == sorted(order) else f"{x}.permute{listed(order)}"


def indexed(x: str, slices: Sequence[str]) -> str:
    needed = list(itertools.dropwhile(":".__eq__, reversed(slices)))
    return f"{x}[{', '.join(reversed(needed))}]" if needed else x


class Code:
    """All names are made here, so none of the user's reaches the text."""

    def __init__(self, rules: Mapping[str, Sequence[Rule]], style: Style) -> None:
        self.style = style
        self.constants: list[str] = []
        self._rules = rules
        self._names: dict[Var, str] = {}
        self._producers: dict[Var, Op] = {}
        self._counter = itertools.count()
        self._lines: list[str] = []

    def __getitem__(self, var: Var) -> str:
        if var not in self._names:
            self._names[var] = self.fresh()
        return self._names[var]

    def fresh(self) -> str:
        return f"v{next(self._counter)}"

    def add(self, *lines: str) -> None:
        self._lines += lines

    def let(self, expression: str) -> str:
        if _NAME.fullmatch(expression):
            return expression
        name = self.fresh()
        self.add(f"{name} = {expression}")
        return name

    def size(self, extent: int) -> str:
        return f"n{extent}" if extent in self.style.dynamic else str(extent)

    def shape(self, extents: Iterable[int]) -> str:
        return listed(map(self.size, extents))

    def producer(self, var: Var, *names: str) -> Op | None:
        op = self._producers.get(var)
        return op if op and op.name in names else None

    def number(self, var: Var) -> Number | None:
        """The Python number in every element of `var`, if it is plainly a constant."""
        while view := self.producer(var, "broadcast", "reshape", "transpose"):
            var = view.operands[0]
        op = self.producer(var, "constant")
        return number_of(op.attrs["value"]) if op else None

    def scalar(self, var: Var) -> str:
        """A literal for `var` if there is one, for a place where the dtype comes from another."""
        number = self.number(var)
        return self[var] if number is None or var.format is i1 else literal(number)

    def full(self, type: Type | Var, number: Number) -> str:
        return (
            f"torch.full({self.shape(type.shape)}, {literal(number)}, dtype={dtype(type.format)})"
        )

    def expression(self, op: Op) -> str | None:
        """What the first rule that applies makes of `op`. The last one always applies."""
        *idioms, plain = self._rules[op.name]
        operands = [self[var] for var in op.operands]
        found = (idiom(self, op, *operands) for idiom in idioms)
        return next(filter(None, found), None) or plain(self, op, *operands)

    def body(self, region: Region, yields: Callable[[list[str]], Iterable[str]]) -> list[str]:
        """The indented statements of `region`, and then those that `yields` makes of its results.

        A rule may read past its operands, so ops that nothing uses in the end are left out.
        """
        outer, blocks = self._lines, []
        for op in region.ops:
            self._lines = []
            if not any(var.size for var in op.results):
                self.add(*(f"{self[var]} = {self._empty(var)}" for var in op.results))
            elif (expression := self.expression(op)) and expression != self[op.results[-1]]:
                self.add(f"{self[op.results[-1]]} = {expression}")
            self._producers.update(dict.fromkeys(op.results, op))
            blocks.append(({self[var] for var in op.results}, self._lines))
        self._lines = outer
        kept = [list(yields([self[var] for var in region.yields]))]
        used = set(_NAME.findall(" ".join(kept[0])))
        for results, lines in reversed(blocks):
            if results & used:
                kept.append(lines)
                used.update(_NAME.findall(" ".join(lines)))
        return [f"    {line}" for lines in reversed(kept) for line in lines]

    def _empty(self, var: Var) -> str:
        return f"torch.empty({self.shape(var.shape)}, dtype={dtype(var.format)})"
