"""What a compiler may be allowed to change, and by how much. Compiler and judge both read this."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from accy.errors import AccyError

Freedoms: TypeAlias = frozenset[str]
Math: TypeAlias = str | Iterable[str]

FREEDOMS = ("contract", "reciprocal", "approx", "rescale", "flush", "excess", "tf32")
_PRESETS = {"strict": (), "fast": FREEDOMS[:4]}


def as_freedoms(math: Math) -> Freedoms:
    """The freedoms in a preset, a comma-separated string or a collection of names."""
    names = math.split(",") if isinstance(math, str) else math
    if not isinstance(names, Iterable):
        names = [names]
    words = [str(name).strip() for name in names]
    granted = {each for word in words for each in _PRESETS.get(word, (word,))}
    if unknown := sorted(granted.difference(FREEDOMS)):
        raise AccyError(
            "unknown_freedom",
            f"{unknown[0]!r} is not a freedom. Use strict, fast, or any of: {', '.join(FREEDOMS)}.",
        )
    return frozenset(granted)


@dataclass(frozen=True)
class Bound:
    """How far an approximate f32 op may be from the true result `y`, at first operand `x`:

        (relative + relative_growth·|x|)·|y| + absolute + absolute_growth·|x|

    before a final rounding in either direction. NaN, infinite and zero operands, and operands
    outside the op's domain, give what they give without `approx`.
    """

    relative: float = 0.0
    absolute: float = 0.0
    relative_growth: float = 0.0
    absolute_growth: float = 0.0


_TWO_SUBNORMALS = 2.0**-148

APPROX_BOUNDS = {
    "div": Bound(relative=2.0**-22, absolute=_TWO_SUBNORMALS),
    "sqrt": Bound(relative=2.0**-23),
    "rsqrt": Bound(relative=2.0**-22),
    "exp2": Bound(relative=2.0**-22, absolute=_TWO_SUBNORMALS),
    "exp": Bound(relative=2.0**-22, absolute=_TWO_SUBNORMALS, relative_growth=2.0**-23),
    "log2": Bound(relative=2.0**-22, absolute=2.0**-22),
    "log": Bound(relative=2.0**-21, absolute=2.0**-22),
    "sin": Bound(absolute=2.0**-20, absolute_growth=2.0**-22),
    "cos": Bound(absolute=2.0**-20, absolute_growth=2.0**-22),
    "tanh": Bound(relative=2.0**-11),
}
