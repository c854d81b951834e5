"""Matmuls on tensor cores: `mma` and `wmma.mma`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from accy.arithmetic import add, fma, multiply_add
from accy.ir import Array
from accy.ir.targets import TensorCore
from fakegpu.emulator.errors import malformed
from fakegpu.emulator.execution.frames import Frame
from fakegpu.emulator.execution.warp_sync import whole_warps
from fakegpu.emulator.instructions.floats import MODES, canonical
from fakegpu.emulator.instructions.fragments import Layout, quartered, tiled
from fakegpu.emulator.instructions.operands import Modifiers, Operands, Row, SyncPoint, format_of
from fakegpu.emulator.instructions.operations import Matmul, Operation

_Product = Callable[[Array, Array, Array, TensorCore], Array]


class _Kind(NamedTuple):
    """Types that may be multiplied with each other, the types of their sums, and their shapes."""

    factors: tuple[str, ...]
    sums: tuple[str, ...]
    mma: tuple[str, ...]
    wmma: tuple[str, ...]


_SQUARE = ("m16n16k16", "m8n32k16", "m32n8k16")
KINDS = (
    _Kind(("f16",), ("f32", "f16"), ("m8n8k4", "m16n8k8", "m16n8k16"), _SQUARE),
    _Kind(("bf16",), ("f32",), ("m16n8k8", "m16n8k16"), _SQUARE),
    _Kind(("tf32",), ("f32",), ("m16n8k4", "m16n8k8"), ("m16n16k8",)),
    _Kind(("e4m3", "e5m2"), ("f32", "f16"), ("m16n8k16", "m16n8k32"), ()),
    _Kind(("f64",), ("f64",), ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ("m8n8k4",)),
    _Kind(("u8", "s8"), ("s32",), ("m8n8k16", "m16n8k16", "m16n8k32"), _SQUARE),
    _Kind(("u4", "s4"), ("s32",), ("m8n8k32", "m16n8k32", "m16n8k64"), ("m8n8k32",)),
    _Kind(("b1",), ("s32",), ("m8n8k128", "m16n8k128", "m16n8k256"), ("m8n8k128",)),
)
KIND_OF: Mapping[str, _Kind] = {type: kind for kind in KINDS for type in kind.factors}
# The operands that `multiply_add` takes as they are.
BY_BLOCKS = ("f16", "bf16", "tf32")
SUMS = ("f32", "f16", "f64", "s32")


def layout(operand: str, type: str, shape: str, *, is_wmma: bool) -> Layout:
    """`wmma` hides its layouts, so it has those of `mma`. Its f16 operands fill 8 registers."""
    m, n, k = map(int, re.findall(r"\d+", shape))
    extents = {"a": (m, k), "b": (k, n), "c": (m, n)}[operand]
    repeats = is_wmma and operand != "c" and type == "f16"
    return tiled(operand, type, *extents, 16 if repeats else 0)


def multiply(modifiers: Modifiers, operands: Operands) -> SyncPoint:
    is_wmma = modifiers.name == "wmma"
    modifiers.need("sync")
    if is_wmma:
        modifiers.flag("aligned")
    else:
        modifiers.need("aligned")
    d_type = modifiers.need(*SUMS)
    # On f16, wmma names only the types of its sums.
    first = modifiers.need(*KIND_OF, "f32") if is_wmma else modifiers.need(*KIND_OF)
    if is_wmma and first in ("f16", "f32"):
        types = "f16", "f16", first
    else:
        types = first, modifiers.need(*KIND_OF[first].factors), modifiers.need(*KIND_OF[first].sums)
    kind = KIND_OF[types[0]]
    if d_type not in kind.sums:
        raise malformed(f"{modifiers.opcode} cannot give a .{d_type} from .{types[0]} operands")
    if is_wmma and types[0] != types[1]:
        raise malformed(f"{modifiers.opcode} must have one type for both of its operands")
    shape = modifiers.need(*(kind.wmma if is_wmma else kind.mma))
    is_quartered = (shape, types[0]) == ("m8n8k4", "f16")
    is_widening = is_quartered and d_type == "f32"
    if d_type != types[2] and not (is_wmma or is_widening):
        raise malformed(f"{modifiers.opcode} must have one type for its accumulator and its result")
    is_free = is_quartered or (is_wmma and types[0] not in ("u4", "s4", "b1"))
    orders = [modifiers.need(*(("row", "col") if is_free else [x])) for x in ("row", "col")]
    layouts = [
        quartered(operand, type, order == "row")
        if is_quartered
        else layout(operand, type, shape, is_wmma=is_wmma)
        for operand, type, order in zip(
            "abcc", (*types, d_type), (*orders, "row", "row"), strict=True
        )
    ]
    compute = product(modifiers, types[0], d_type)
    to, *sources = operands.exactly(4)
    fragments = [
        (each, [operands.source(x, each.word) for x in operands.vector(source, each.registers)])
        for each, source in zip(layouts[:3], sources, strict=True)
    ]
    sums = layouts[3]
    results = [operands.destination(x, sums.word) for x in operands.vector(to, sums.registers)]
    if types[0] in BY_BLOCKS and d_type == types[2] and not is_quartered:
        inputs = [x for _, fragment in fragments for x in fragment]
        operands.operation = Operation(Matmul(layouts[0], layouts[1], sums), inputs, results)

    def step(frame: Frame) -> None:
        a, b, c = (each.read(frame, fragment) for each, fragment in fragments)
        total, taint = compute(a, b, c, frame.context.tensor_core), None
        if any(x.key in frame.taint for _, fragment in fragments for x in fragment):
            # A sum is spoiled by its row of `a`, its column of `b` and its own `c`.
            a, b, c = (each.taint(frame, fragment) for each, fragment in fragments)
            taint = np.maximum(np.maximum(a.max(2, keepdims=True), b.max(1, keepdims=True)), c)
        sums.write(frame, results, total, taint)

    return whole_warps("an mma", operands, step)


def product(modifiers: Modifiers, factor: str, total: str) -> _Product:
    to = format_of(total)
    if total == "f64":
        rounding = MODES[modifiers.take(*MODES) or "rn"]

        def doubles(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
            for i in range(a.shape[2]):
                terms = np.broadcast_arrays(a[:, :, i, None], b[:, None, i], c)
                c = fma(terms[0], terms[1], terms[2], rounding)
            return c

        return doubles
    if total == "s32":
        is_xor = factor == "b1" and _bit_operation(modifiers) == "xor"
        saturates = factor != "b1" and modifiers.flag("satfinite")

        def integers(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
            a, b = a.astype(np.int64), b.astype(np.int64)
            exact: Array = c + (a @ (1 - b) + (1 - a) @ b if is_xor else a @ b)
            return (exact.clip(to.min, to.max) if saturates else exact).astype(np.int32)

        return integers

    def floats(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
        if a.itemsize == 1:
            return _fp8_multiply_add(a, b, c, core)
        c = c if c.dtype == to.dtype else c.astype(np.float32)
        total: Array = canonical(multiply_add(a, b, c, core).astype(to.dtype, copy=False))
        return total

    return floats


def _bit_operation(modifiers: Modifiers) -> str:
    operation = modifiers.need("xor", "and")
    modifiers.need("popc")
    if re.search(rf"\.popc\b.*\.{operation}\b", modifiers.opcode):
        raise malformed(f"{modifiers.opcode} must have .{operation} before .popc")
    return operation


def _fp8_multiply_add(a: Array, b: Array, c: Array, core: TensorCore) -> Array:
    """As the assembler does it for an H100: two f16 `mma`s that start from zero, then an addition.

    The first takes the low half of each register, which holds the terms with `k % 4 < 2`.
    """
    total, is_low = np.zeros_like(c), np.arange(a.shape[2]) % 4 < 2
    for terms in is_low, ~is_low:
        left, right = a[:, :, terms].astype(np.float16), b[:, terms].astype(np.float16)
        total = multiply_add(left, right, total, core)
    result: Array = add(total, c)
    return result


ROWS: dict[str, Row] = {"mma": multiply}
