"""Indices of gathers and scatters, in the form that other formats need."""

from collections.abc import Sequence

from accy.ir import i32, i64, u64
from accy.tensor.indexing import counter, gather, scatter
from accy.tensor.positional import Node, full, iota, reshape
from accy.tracing.elementwise import minimum, select


def signed_index(ids: Node) -> Node:
    """An index that is out of range stays out of range, on the same side."""
    ids = minimum(ids, i64.max) if ids.format is u64 else ids
    return ids.astype(i32 if i32.holds(ids.format) else i64)


def last_only(indices: Sequence[Node], places: Sequence[int]) -> tuple[Node, ...]:
    """All but the last update to each element go out of range, so their order cannot matter."""
    first, every = indices[0], range(len(places))
    count = first.type.size
    turns = reshape(iota(counter(count), [count]), first.shape)
    last = scatter(full(turns.format, 0, places), indices, turns, every, "maximum")
    return select(gather(last, indices, every) == turns, signed_index(first), -1), *indices[1:]
