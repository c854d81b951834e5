"""StableHLO's products, whose operands and result may each have a format of their own."""

from __future__ import annotations

from accy.interop.scalars import convert
from accy.interop.syntax import Site, unsupported
from accy.ir import Format, f32, f64, i1, i64
from accy.tensor.positional import Ints, Node
from accy.tensor.reductions import product
from accy.tracing.elementwise import tf32_round


def contract(
    a: Node,
    b: Node,
    contracting: tuple[Ints, Ints],
    batch: tuple[Ints, Ints],
    to: Format,
    accumulate: Format | None = None,
) -> Node:
    """Floats are summed in f32, or in f64 if any of the three is one. Integers wrap in `to`."""
    formats = a.format, b.format, to
    if accumulate is None and any(format.is_float for format in formats):
        accumulate = f64 if f64 in formats else f32
    accumulate = accumulate or (i64 if to is i1 else to)
    if a.format is not b.format or a.format is i1 or not accumulate.holds(a.format):
        a, b = a.astype(accumulate), b.astype(accumulate)
    return convert(product(a, b, contracting, batch, accumulate), to)


def dot_general(site: Site, a: Node, b: Node) -> Node:
    contracting = site["lhs_contracting_dimensions"], site["rhs_contracting_dimensions"]
    batch = site["lhs_batching_dimensions"], site["rhs_batching_dimensions"]
    accumulate = site.attrs.get("accumulation_type")
    if accumulate:
        if site["num_primitive_operations"] != 1 or not isinstance(accumulate, Format):
            raise unsupported("this algorithm is not supported")
        a, b = _rounded(a, site["lhs_precision_type"]), _rounded(b, site["rhs_precision_type"])
    return contract(a, b, contracting, batch, site.type.format, accumulate)


def _rounded(x: Node, precision: Format | str) -> Node:
    if isinstance(precision, Format):
        return x.astype(precision)
    if precision != "tf32":
        raise unsupported(f"an algorithm in {precision} is not supported")
    return tf32_round(x.astype(f32))


def dot(site: Site, a: Node, b: Node) -> Node:
    return contract(a, b, ([a.rank - 1], [0]), ((), ()), site.type.format)
