"""What the lanes of a warp do together. The last warp of a block may lack some of its lanes."""

from __future__ import annotations

import math

from accy.backends.ptx.writer import Lanes, Row, Writer, braces, parts
from accy.ir import WARP, AccyError, Dim3, Op, f32

NEEDS_LANES = frozenset({"active_mask", "ballot", "shuffle", "warp_barrier"})
_SHUFFLES = {"index": "idx", "up": "up", "down": "down", "xor": "bfly"}
_TF32_BITS = "0xFFFFE000"


def find_lanes(out: Writer, block: Dim3 | None) -> None:
    """Work out which lanes of this thread's warp exist, in `block` or in the launch's own block.

    The mask is a literal if all warps are alike. For any other, ptxas emits each shuffle twice.
    """
    if block and (math.prod(block) < WARP or math.prod(block) % WARP == 0):
        count = min(math.prod(block), WARP)
        out.last_lane = str(count - 1)
        out.warp_mask = f"0x{2**count - 1:08X}"
        out.active_mask = out.copy("b32", out.warp_mask)
        return

    def word(opcode: str, *operands: object) -> str:
        return out.compute("b32", opcode, *operands)

    x, y, z = (word("mov.u32", f"%tid.{axis}") for axis in "xyz")
    width, height, depth = (word("mov.u32", f"%ntid.{axis}") for axis in "xyz")
    rank = word("mad.lo.u32", word("mad.lo.u32", z, height, y), width, x)
    threads = word("mul.lo.u32", word("mul.lo.u32", width, height), depth)
    lanes = word("min.u32", word("sub.u32", threads, word("and.b32", rank, -WARP)), WARP)
    out.last_lane = word("sub.u32", lanes, 1)
    out.warp_mask = word("shr.u32", word("mov.b32", -1), word("sub.u32", WARP, lanes))
    out.active_mask = out.warp_mask


def _ballot(out: Writer, op: Op) -> Lanes:
    return [out.compute("b32", "vote.sync.ballot.b32", out.scalar(op.operands[0]), out.warp_mask)]


def _shuffle(out: Writer, op: Op) -> Lanes:
    # A source beyond the clamp gives the caller its own value, so none reads a missing lane.
    mode = op.attrs["mode"]
    clamp = 0 if mode == "up" else out.last_lane
    operands = *map(out.scalar, op.operands), clamp, out.warp_mask
    return [out.compute("b32", f"shfl.sync.{_SHUFFLES[mode]}.b32", *operands)]


def _mma(out: Writer, op: Op) -> Lanes:
    factor, total = op.operands[0].format, op.result.format
    shape, type = ("m16n8k8", "tf32") if factor is f32 else ("m16n8k16", factor.name)
    if not out.target.has_mma:
        raise AccyError(
            "unsupported",
            f"{out.target.name} has no {shape} mma on {type}. Use sm_80 or later.",
        )
    a, b, c = (out.pack(out.values[var], var.format) for var in op.operands)
    if factor is f32:
        # The ISA lets a tf32 have more than 10 fraction bits.
        a, b = ([out.compute("b32", "and.b32", x, _TF32_BITS) for x in each] for each in (a, b))
    d = [out.new("b32") for _ in c]
    opcode = f"mma.sync.aligned.{shape}.row.col.{total}.{type}.{type}.{total}"
    out.emit(opcode, *map(braces, (d, a, b, c)))
    return parts(d, total)


ROWS: dict[str, Row] = {
    "active_mask": lambda out, op: [out.active_mask],
    "ballot": _ballot,
    "shuffle": _shuffle,
    "warp_barrier": lambda out, op: out.emit("bar.warp.sync", out.warp_mask),
    "mma": _mma,
}
