"""What the lanes of a warp do together. Every lane that exists must reach each of these."""

from __future__ import annotations

from accy.ir import COMBINERS, WARP, AccyError, i1, u32, u64
from accy.ir.graph_ops import Combiner, identity
from accy.ir.kernel_ops import ShuffleMode
from accy.kernel.values import Value, as_value, block_size, emit, lane_id, pack, thread_rank
from accy.tracing import apply, as_number, step
from accy.tracing.elementwise import minimum, select

_DISTANCES = (1, 2, 4, 8, 16)
_ALIASES: dict[str, Combiner] = {"min": "minimum", "max": "maximum"}


@step
def active_mask() -> Value:
    """A bit for each lane that the enclosing branches and loops enable. Any lanes may ask."""
    return emit("active_mask")


@step
def ballot(predicate: Value) -> Value:
    """A bit for each lane whose predicate holds."""
    return emit("ballot", as_value(predicate, i1))


@step
def warp_any(predicate: Value) -> Value:
    return ballot(predicate) != 0


@step
def warp_all(predicate: Value) -> Value:
    return ballot(~as_value(predicate, i1)) == 0


@step
def shuffle(mode: ShuffleMode, value: Value, lane: Value | int) -> Value:
    """`value` from the lane at "index" `lane`, that far "up" or "down", or at our id "xor" it.

    "up" reads from a lower lane and "down" from a higher one. `lane` is taken modulo 32, and a
    source lane that does not exist gives the caller its own value.
    """
    value = as_value(value)
    if value.shape:
        return pack(*(shuffle(mode, each, lane) for each in value))
    if isinstance(lane, Value) and not lane.format.is_integer:
        raise AccyError("bad_format", f"the lane is {lane.format}, not an integer")
    amount = lane.astype(u32) if isinstance(lane, Value) else as_value(as_number(lane) % WARP, u32)

    def move(word: Value) -> Value:
        return emit("shuffle", word, amount, mode=mode)

    format = value.format
    if format.bits == 32:
        return move(value)
    if format is i1:
        return move(value.astype(u32)) != 0
    bits = value.bitcast(format.unsigned)
    moved = move(bits.astype(u32)).astype(format.unsigned)
    if format.bits == 64:
        moved |= move((bits >> 32).astype(u32)).astype(u64) << 32
    return moved.bitcast(format)


def _combiner(op: str) -> str:
    if op not in (*COMBINERS, *_ALIASES, "xor"):
        choices = ", ".join((*COMBINERS, "xor"))
        raise AccyError("bad_attribute", f"{op!r} does not combine values. Use one of: {choices}.")
    return _ALIASES.get(op, op)


@step
def warp_reduce(op: str, value: Value) -> Value:
    """Combine the lanes' values, and give every lane the result.

    The tree is fixed: lane `i` takes in lane `i + 16`, then `i + 8`, 4, 2 and 1, where those exist.
    """
    op, value = _combiner(op), as_value(value)
    rank = thread_rank()
    lane = rank % WARP
    threads = block_size("x") * block_size("y") * block_size("z")
    lanes = minimum(threads - (rank - lane), WARP)
    for distance in reversed(_DISTANCES):
        combined: Value = apply(op, value, shuffle("down", value, distance))
        value = select(lane + distance < lanes, combined, value)
    return shuffle("index", value, 0)


@step
def warp_scan(op: str, value: Value, *, exclusive: bool = False) -> Value:
    """Combine each lane's value with those of the lanes below it, or only those if `exclusive`.

    The tree is fixed: lane `i` takes in lane `i - 1`, then `i - 2`, 4, 8 and 16, on its left.
    """
    op, value = _combiner(op), as_value(value)
    lane = lane_id()
    for distance in _DISTANCES:
        combined: Value = apply(op, shuffle("up", value, distance), value)
        value = select(lane >= distance, combined, value)
    if not exclusive:
        return value
    nothing = 0 if op in ("add", "xor") else identity(op, value.format)
    return select(lane == 0, nothing, shuffle("up", value, 1))


@step
def mma(a: Value, b: Value, c: Value) -> Value:
    """A full warp's `a @ b + c` on the tensor cores, from each lane's fragments.

    With `g = lane // 4` and `t = lane % 4`, lane `i` of a fragment holds:

    - f16 or bf16, 16×16 times 16×8: `a[g + 8*(i//2 % 2), 2*t + i%2 + 8*(i//4)]` for 8 lanes,
      and `b[2*t + i%2 + 8*(i//2), g]` for 4.
    - f32 read as tf32, 16×8 times 8×8: `a[g + 8*(i%2), t + 4*(i//2)]` for 4 lanes, and
      `b[t + 4*i, g]` for 2.
    - the sum: `c[g + 8*(i//2), 2*t + i%2]` for 4 lanes.
    """
    return emit("mma", *map(as_value, (a, b, c)))
