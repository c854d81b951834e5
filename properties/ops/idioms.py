"""Short integer expressions that an assembler has been seen to fold wrongly.

Each comes as a program, where a choice is a `select`, and as a kernel, where it is a branch. The
numbers in the comments name reproducers in https://github.com/SemiAnalysisAI/FuzzX.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator

import accy
from accy import kernel as k
from accy.ir import Format, Program, Type, i16, i32, i64, u32, u64
from accy.tracing import apply
from properties import values
from properties.cases import Case, InputSet
from properties.launches import Launch

FORMATS = (i16, i32, i64)
_IN_A_CASE = 7
_FLOAT_ONE = 0x3F800000


@dataclass(frozen=True)
class Setting:
    """The drawn constants of a case, and whether it is a kernel."""

    format: Format
    small: int
    shift: int
    negative: int
    is_kernel: bool = False

    def choose(self, test: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
        if self.is_kernel:
            return k.cond(test, first, second)
        return accy.select(test, first(), second())

    def repeat(self, count: int, start: Any, step: Callable[[Any], Any]) -> Any:
        if self.is_kernel:
            return k.for_loop(k.constant(i32, 0), count, 1, start, lambda _, carry: step(carry))
        for _ in range(count):
            start = step(start)
        return start

    def count_down(self, count: int, start: Any, step: Callable[[Any], Any]) -> Any:
        """As `repeat`, in a loop that tests its counter first."""
        if not self.is_kernel:
            return self.repeat(count, start, step)
        carry = k.constant(u32, count), start
        return k.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, step(c[1])), carry)[1]

    def constant(self, like: Any, number: int) -> Any:
        return k.constant(self.format, number) if self.is_kernel else like * 0 + number


Idiom: TypeAlias = Callable[[Setting, Any, Any], Any]


def _unsigned(x: Any) -> Any:
    return x.astype(x.format.unsigned)


def _square(x: Any) -> Any:
    return x * x


def _both_orders(s: Setting, x: Any, y: Any) -> Any:
    def inner() -> Any:
        return s.choose(_unsigned(x) > _unsigned(y), lambda: y | 45, lambda: x * 8)

    return s.choose(x > y, lambda: x << 3, inner)


def _late_negation(s: Setting, x: Any, y: Any) -> Any:
    first = s.count_down(1, x, lambda c: c)
    return first ^ s.count_down(1, s.constant(x, int(s.format.max)), lambda c: -c)


def _negated_low_product(s: Setting, x: Any, y: Any) -> Any:
    low = _square(_unsigned(x).astype(u64)).astype(s.format.unsigned)
    return ((0 - low) >> s.shift) + 1


def _one_or_all_ones(s: Setting, x: Any, y: Any) -> Any:
    one = _FLOAT_ONE & int(s.format.max)
    return s.choose(x == s.small, lambda: s.constant(x, one), lambda: s.constant(x, -1))


IDIOMS: dict[str, Idiom] = {
    # The absolute value of the least integer is negative (m026).
    "abs is negative": lambda s, x, y: abs(x) < 0,
    "modulo of abs": lambda s, x, y: abs(x) % 7,
    "signed quotient": lambda s, x, y: apply("div", x, s.small),
    "negated abs": lambda s, x, y: _unsigned(0 - abs(x)) > 0,
    # m020
    "clamp in two orders": lambda s, x, y: accy.minimum(
        accy.maximum(_unsigned(x), 0).astype(s.format), 0
    ),
    "clamp by selection": lambda s, x, y: accy.minimum(
        accy.select(_unsigned(x) > 0, _unsigned(x), 0).astype(s.format), 0
    ),
    "clamp the other way": lambda s, x, y: accy.maximum(
        _unsigned(accy.minimum(x, s.small)), s.small
    ),
    # m010
    "shifted sign, unsigned": lambda s, x, y: (
        _unsigned((x | s.negative) >> s.shift) <= 3 << (s.format.bits - 2)
    ),
    "shifted sign": lambda s, x, y: (x | s.negative) >> s.shift < 0,
    # m003
    "maximum of a negation": lambda s, x, y: accy.maximum(accy.maximum(y, -x), x ^ y),
    "minimum of a negation": lambda s, x, y: accy.minimum(accy.minimum(y, (y - x) - y), x ^ y),
    # m025, m041 and m044
    "low bits of a square": lambda s, x, y: _square((8 ^ (x << 8)) << 14) & 7,
    "high bits of a square": lambda s, x, y: _square((4 * x + 2) << 16) << 29,
    # m032, m038, m046 and m047
    "mask against zero": lambda s, x, y: (
        _unsigned(accy.select(x != s.small, s.constant(x, -1), 0)) >= 0
    ),
    # m006, m030, m033, m035 and m039
    "complement of a known value": lambda s, x, y: s.choose(
        x != s.small, lambda: y, lambda: ~x ^ 77
    ),
    "sum of high products": lambda s, x, y: s.repeat(  # m004
        31, x, lambda total: total + apply("umulhi", y, s.negative)
    ),
    "signed, then unsigned": _both_orders,  # m007
    "late negation": _late_negation,  # m009
    "negated low product": _negated_low_product,  # m040
    "one or all ones": _one_or_all_ones,  # m085
}


def _program(name: str, setting: Setting, idioms: Sequence[Idiom], length: int) -> Program:
    """Each idiom has its own operands, since a value that is used twice is folded less."""
    builder = accy.Builder(name)
    pairs = [[builder.input(setting.format, (length,)) for _ in "xy"] for _ in idioms]
    results = [idiom(setting, *pair) for idiom, pair in zip(idioms, pairs, strict=True)]
    return builder.finish(tuple(each.astype(setting.format) for each in results))


def _launch(setting: Setting, idioms: Sequence[Idiom], reference: Program, length: int) -> Launch:
    format, count = setting.format, len(idioms)

    @k.define(*[k.buffer(format)] * (3 * count), name=f"{reference.name}_in_branches")
    def kernel(*buffers: k.Buffer) -> None:
        i = k.thread_id()
        for n, idiom in enumerate(idioms):
            x, y, out = buffers[2 * n], buffers[2 * n + 1], buffers[2 * count + n]
            out[i] = idiom(setting, x[i], y[i]).astype(format)

    inputs = [Type(format, (length,))] * (2 * count)
    return Launch(
        kernel,
        grid=1,
        block=length,
        args=[*inputs, *(np.zeros(length, format.dtype) for _ in idioms)],
        outputs=list(range(2 * count, 3 * count)),
        reference=reference,
    )


def cases(rng: Generator, format: Format) -> Iterator[Case]:
    """Every idiom, on all pairs of the values that tell a right fold from a wrong one."""
    ranges = (3, 64), (2, 8), (int(format.min), int(format.min) // 2)
    small, shift, negative = (int(rng.integers(*each)) for each in ranges)
    setting = Setting(format, small, shift, negative)
    telling = [0, 1, -1, -7, format.min, format.min + 1, format.max, small]
    column = np.concatenate([values.cast(format, telling), values.any_bits(rng, format, 3)])
    operands = values.cross([column, column])
    length, idioms = operands[0].size, list(IDIOMS.values())
    for start in range(0, len(idioms), _IN_A_CASE):
        chosen, name = idioms[start : start + _IN_A_CASE], f"idioms_{format}_{start}"
        program = _program(name, setting, chosen, length)
        launch = _launch(replace(setting, is_kernel=True), chosen, program, length)
        inputs = (InputSet("edges", tuple(operands) * len(chosen)),)
        yield Case(name, program, inputs)
        yield Case(launch.name, launch, inputs)
