"""Adding StableHLO's own ops to the trace."""

from collections.abc import Sequence
from typing import Any

from accy.interop.exporting.writer import foreign
from accy.ir import Op, Region, Type
from accy.tensor import regions
from accy.tensor.positional import Node


def native_all(
    name: str, types: Sequence[Type], *operands: Node, bodies: Sequence[Region] = (), **attrs: str
) -> list[Node]:
    """Add StableHLO's own op. Its attributes are MLIR text."""
    qualified = name if "." in name else f"stablehlo.{name}"
    return foreign(qualified, types, operands, bodies, attrs)


def native(name: str, like: Op | Node, *operands: Node, **attrs: Any) -> Node:
    """Add a StableHLO op with one result, whose type is that of `like` or of its result."""
    var = like.result if isinstance(like, Op) else like.var
    return native_all(name, [regions.type_of(var)], *operands, **attrs)[0]
