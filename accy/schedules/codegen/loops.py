"""The loops and small trees that several schedules share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from accy import kernel as k
from accy.ir import WARP, Format, i32
from accy.kernel import Value
from accy.schedules.indexing.addressing import Addressing, Mask
from accy.schedules.indexing.index import Index, known, lanes
from accy.tracing import apply
from accy.tracing.elementwise import minimum

C = TypeVar("C")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def fold(
    format: Format, count: int, init: C, body: Callable[[Index, C], C], *, unroll: int = 1
) -> C:
    """Fold `body` over `range(count)`: as straight code for up to `unroll` trips, else a loop."""
    if count <= unroll:
        for trip in range(count):
            init = body(Index(trip), init)
        return init
    upper = k.constant(format, count)
    result: C = k.for_loop(0, upper, 1, init, lambda i, carry: body(known(i, count), carry))
    return result


@contextmanager
def repeat(format: Format, count: int) -> Iterator[Index]:
    """Run the block for each index in `range(count)`, which is not empty."""
    if count == 1:
        yield Index()
    else:
        with k.loop(0, k.constant(format, count)) as i:
            yield known(i, count)


@contextmanager
def pieces(address: Addressing, start: Index, end: int, most: int, each: int) -> Iterator[Index]:
    """Run the block for each piece of `each` from `start` on, within `most` and up to `end`."""
    count = ceil_div(most, each)
    if (start + (count - 1) * each).within(end):
        with repeat(address.format, count) as piece:
            yield piece
    else:
        left = (end + each - 1 - address.value(start)) // each
        with k.loop(0, minimum(left, count)) as counter:
            yield known(counter, count)


@contextmanager
def where(mask: Mask) -> Iterator[None]:
    if mask is None:
        yield
    else:
        with k.when(mask):
            yield


def fold_vectors(
    format: Format, count: int, width: int, init: C, body: Callable[[Index, Mask, C], C]
) -> C:
    """Fold `body` over `range(count)` a vector at a time. Only the tail gets a mask."""
    whole, tail = divmod(count, width)
    carry = fold(format, whole, init, lambda i, carry: body(i * width + lanes(width), None, carry))
    if not tail:
        return carry
    return body(lanes(width) + whole * width, k.constant(format, range(width)) < tail, carry)


def across_lanes(op: str, value: Value) -> Value:
    """Combine the lanes of a vector, whose number is a power of two, by halves."""
    while value.type.size > 1:
        half = value.type.size // 2
        value = apply(op, k.permute(value, range(half)), k.permute(value, range(half, 2 * half)))
    return value[0] if value.shape else value


def transpose_square(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors with log2(side) perfect shuffles."""
    side, half = len(vectors), len(vectors) // 2
    zipped = [lane + side * second for lane in range(side) for second in (0, 1)]

    def shuffle(_: Index, vectors: list[Value]) -> list[Value]:
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        return [k.permute(a, part, b) for a, b in pairs for part in (zipped[:side], zipped[side:])]

    return fold(i32, side.bit_length() - 1, list(vectors), shuffle, unroll=4)


def across_warp(op: str, value: Value) -> Value:
    """Combine the values of a full warp. Every thread gets the result."""
    for bit in reversed(range(WARP.bit_length() - 1)):
        value = apply(op, value, k.shuffle("xor", value, 1 << bit))
    return value
