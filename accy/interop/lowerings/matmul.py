"""Matmuls whose operands and result may each have a different format."""

from accy.interop.lowerings.elementwise import convert
from accy.ir import Format, f32, f64, i1, i64
from accy.tensor.positional import Ints, Node
from accy.tensor.reductions import product


def contract(
    a: Node,
    b: Node,
    contracting: tuple[Ints, Ints],
    batch: tuple[Ints, Ints],
    to: Format,
    accumulate: Format | None = None,
) -> Node:
    a, b, accumulate = factors(a, b, to, accumulate)
    return convert(product(a, b, contracting, batch, accumulate), to)


def factors(
    a: Node, b: Node, to: Format, accumulate: Format | None = None
) -> tuple[Node, Node, Format]:
    """The operands in one format, and the format of their sums.

    Floats are summed in f32, or in f64 if any of the three is one. Integers wrap in `to`.
    """
    formats = a.format, b.format, to
    if accumulate is None and any(format.is_float for format in formats):
        accumulate = f64 if f64 in formats else f32
    accumulate = accumulate or (i64 if to is i1 else to)
    if a.format is not b.format or a.format is i1 or not accumulate.holds(a.format):
        a, b = a.astype(accumulate), b.astype(accumulate)
    return a, b, accumulate
