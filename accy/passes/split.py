"""Ops that one kernel would do badly, recast as ops that the schedules do well."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from accy.ir import Constant, GpuTarget, Op, Program, Shape, Target, Type, Var, other_axes
from accy.ir.graph_ops import identity
from accy.passes.fuse import ENOUGH_ROWS, LONG_ROW, Fused, Unfused, fuse
from accy.passes.pack import pack
from accy.passes.simplify import simplify
from accy.passes.windows import sums_over_windows
from accy.schedules.codegen.loops import ceil_div, round_up
from accy.schedules.indexing.access import SOURCES
from accy.schedules.indexing.index import Axis, Index, ravel
from accy.tracing import Trace, Value, rewrite

_MOST_PARTS = 32
_PIECE = 8192
# A GPU thread that has a whole row to itself needs many others beside it.
_ENOUGH_THREADS, _LONG_FOR_A_THREAD = 65_536, 512
# A CPU block does best to read whole pages, which leaves few blocks for a large matrix.
_BAND, _ENOUGH_BANDS, _LARGE = 4096, 32, 2**20
_LARGE_SIDE = 256  # a smaller matrix is in the cache, and its product fuses better as a sum
_FEWEST_PIECES = 4
_MANY_PIXELS, _PIXELS_IN_A_PIECE = 512, 48
# The partial sums that a matmul in pieces may have in all, and the fewest terms in a piece.
_SUMS_TO_FILL_A_CPU, _SUMS_TO_FILL_A_GPU = (2**18, 2048), (2**21, 512)


def split(program: Program, target: Target) -> Program:
    program = _swap_matmul_operands(program)
    in_attention = functools.cache(lambda: set(_in_attention(fuse(program, target))))
    windowed = {op.result for op in sums_over_windows(program.body)}

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        operands = [Value(trace, var) for var in op.operands]
        if op.name == "dot" and op.result in windowed:
            operands[0] = _merged_last(operands[0])
        if op.name == "dot" and 1 in (*op.result.shape[-2:], op.operands[0].shape[-1]):
            if isinstance(target, GpuTarget) or not _has_large_matrix(op) or op.result in windowed:
                return [_matvec(operands[0], operands[1], op, target).var]
            if op.result.shape[-1] == 1:
                return [_as_row(operands[0], operands[1], op).var]
        if op.name == "dot" and (pieces := _pieces_of_terms(operands[0], op, target)) > 1:
            return [_dot_in_pieces(operands[0], operands[1], op, pieces).var]
        if op.name == "reduce":
            (x, init), axes = operands, op.attrs["axes"]
            if _pieces(x.shape, axes, target) > 1 and op.result not in in_attention():
                return [_reduce(x, init, op.attrs["op"], axes, target).var]
        if op.name == "reshape" and trace.producer(op.operands[0], "reshape"):
            return [_reshaped(operands[0], op.result.shape).var]
        if op.name == "concatenate":
            return [_concatenate(operands, op.attrs["axis"]).var]
        return None

    return pack(rewrite(program, rule), target)


def _swap_matmul_operands(program: Program) -> Program:
    """A matmul that is only used transposed swaps its operands, so that it writes along rows."""
    ops = list(program.body.walk())
    regions = [program.body, *(region for op in ops for region in op.regions)]
    uses = Counter(var for op in ops for var in op.operands)
    uses.update(var for region in regions for var in region.yields)
    lone = {op.result for op in ops if op.name == "dot" and uses[op.result] == 1}
    transposes = {op.result for op in ops if op.name == "transpose" and op.operands[0] in lone}

    def rule(trace: Trace, op: Op) -> Sequence[Var] | None:
        if transposes.isdisjoint(op.results) or op.attrs["order"][-1] != len(op.result.shape) - 2:
            return None
        dot, (*batch, row, column) = trace.producers[op.operands[0]], range(len(op.result.shape))
        swap = (*batch, column, row)
        a, b = (trace.emit("transpose", operand, order=swap)[0] for operand in dot.operands)
        (transposed,) = trace.emit("dot", b, a, **dot.attrs)
        return trace.emit("transpose", transposed, order=tuple(swap[i] for i in op.attrs["order"]))

    return simplify(rewrite(program, rule)) if transposes else program


def _in_attention(fused: Fused) -> Iterator[Var]:
    """The results of the reductions that one attention kernel does, however long they are."""
    for node in fused.nodes:
        if isinstance(node, Unfused):
            yield from (var for body in node.bodies for var in _in_attention(body))
        elif node.kind == "attention":
            yield from (op.result for op in node.ops("reduce"))


def _constant(like: Value, number: float) -> Value:
    return like.emit("constant", value=Constant.full(Type(like.format), number))


def _has_large_matrix(op: Op) -> bool:
    """Whether a matmul with a vector is one for a CPU's matrix schedule, like a decoder's."""
    length, terms = max(op.result.shape[-2:]), op.operands[0].shape[-1]
    return min(length, terms) >= _LARGE_SIDE


def _as_row(a: Value, b: Value, op: Op) -> Value:
    """A matrix times a column, as a row times the matrix's transpose."""
    *batch, row, column = range(a.type.rank)
    a, b = (x.emit("transpose", x, order=(*batch, column, row)) for x in (a, b))
    product = a.emit("dot", b, a, **op.attrs)
    return product.emit("reshape", product, shape=op.result.shape)


def _matvec(a: Value, b: Value, op: Op, target: Target) -> Value:
    """A matmul with a vector, such as attention with one query, has no tiles to reuse."""
    batch, (rows, terms) = a.shape[:-2], _merged_axes(a)
    a, b = _reshaped(a, (*batch, *rows, *terms)), _reshaped(b, (*batch, *terms, b.shape[-1]))
    shape, summed = (*a.shape, b.shape[-1]), tuple(range(a.type.rank - len(terms), a.type.rank))
    left = a.emit("broadcast", a, shape=shape, axes=tuple(range(a.type.rank)))
    right = b.emit("broadcast", b, shape=shape, axes=(*range(len(batch)), *summed, a.type.rank))
    products = left.astype(op.result.format) * right.astype(op.result.format)
    zero = _constant(products, 0)
    if terms == (1,):
        sums = products + zero.emit("broadcast", zero, shape=shape)
    elif len(batch) == 1 and (kept := _axes_to_keep(b, terms)):
        sums = _by_image_rows(products, zero, summed, kept)
    else:
        sums = _reduce(products, zero, "add", summed, target)
    return _reshaped(sums, op.result.shape)


def _axes_to_keep(b: Value, terms: Shape) -> int:
    """If `b` is images with their channels last, how many axes number the rows of those."""
    if math.prod(terms) < _MANY_PIXELS:
        return 0
    var, point = b.var, tuple(Index.of(Axis(*axis)) for axis in enumerate(b.shape))
    while view := b.trace.producer(var, "reshape", "transpose"):
        ((var, point),) = SOURCES[view.name](view, point)
    if ravel(point, var.shape).stride(Axis(0, b.shape[0])) != 1:
        return 0
    return sum(math.prod(terms[at:]) >= _PIXELS_IN_A_PIECE for at in range(1, len(terms)))


def _by_image_rows(x: Value, zero: Value, axes: tuple[int, ...], kept: int) -> Value:
    """The gradient of a depthwise kernel, a row at a time, so that all its taps find it cached.

    The partial sums have the channel last, as the images do.
    """
    partials = x.emit("reduce", x, zero, op="add", axes=axes[kept:])
    rest = other_axes(partials.type.rank, (0, *axes[:kept]))
    partials = x.emit("transpose", partials, order=(*axes[:kept], *rest, 0))
    sums = x.emit("reduce", partials, zero, op="add", axes=tuple(range(kept)))
    return x.emit("transpose", sums, order=(len(rest), *range(len(rest))))


def _pieces_of_terms(a: Value, op: Op, target: Target) -> int:
    """A small matmul over all the pixels of a batch, like a kernel's gradient, goes in pieces.

    They are cut along the axes that its terms were merged from, so that each has whole runs.
    """
    terms, axes = a.shape[-1], _merged_axes(a)[1]
    sums, least = _SUMS_TO_FILL_A_GPU if isinstance(target, GpuTarget) else _SUMS_TO_FILL_A_CPU
    most = min(sums // op.result.size, terms // least)
    if (
        most < _FEWEST_PIECES
        or len(axes) == 1
        or op.result.format.is_narrow
        or 1 in op.result.shape[-2:]
    ):
        return 1
    whole = (math.prod(axes[:at]) for at in range(len(axes) - 1))
    cuts = (
        outer * parts
        for outer, extent in zip(whole, axes, strict=False)
        for parts in range(1, min(extent, most // outer) + 1)
        if extent % parts == 0
    )
    return max(cuts, default=1)


def _dot_in_pieces(a: Value, b: Value, op: Op, pieces: int) -> Value:
    (*batch, m, terms), rank = a.shape, a.type.rank
    a = _reshaped(a, (*batch, m, pieces, terms // pieces))
    a = a.emit("transpose", a, order=(*range(rank - 2), rank - 1, rank - 2, rank))
    b = _reshaped(b, (*batch, pieces, terms // pieces, b.shape[-1]))
    partials = a.emit("dot", a, b, **op.attrs)
    return partials.emit("reduce", partials, _constant(partials, 0), op="add", axes=(rank - 2,))


def _merged_axes(a: Value) -> tuple[Shape, Shape]:
    """The axes that were merged into a left operand's rows and terms, such as a window's."""
    merge = a.trace.producer(a.var, "reshape")
    shape = [extent for extent in merge.operands[0].shape if extent > 1] if merge else []
    runs = []
    for extent in a.shape[:-3:-1]:
        run: Shape = ()
        while shape and math.prod(run) < extent:
            run = (shape.pop(), *run)
        if math.prod(run) != extent:
            return a.shape[-2:-1], a.shape[-1:]
        runs.append(run or (1,))
    return runs[1], runs[0]


def _merged_last(a: Value) -> Value:
    """A gradient transposes windows after their axes are merged. This merges them afterwards."""
    *batch, row, term = range(a.type.rank)
    swap = a.trace.producer(a.var, "transpose")
    if swap is None or swap.attrs["order"] != (*batch, term, row):
        return a
    before = Value(a.trace, swap.operands[0])
    terms, rows = _merged_axes(before)
    apart, first = _reshaped(before, (*a.shape[:-2], *terms, *rows)), row + len(terms)
    order = (*batch, *range(first, apart.type.rank), *range(row, first))
    return _reshaped(a.emit("transpose", apart, order=order), a.shape)


def _reshaped(x: Value, shape: Shape) -> Value:
    if x.shape != shape and (inner := x.trace.producer(x.var, "reshape")):
        x = Value(x.trace, inner.operands[0])
    return x if x.shape == shape else x.emit("reshape", x, shape=shape)


def _pieces(shape: Shape, axes: tuple[int, ...], target: Target) -> int:
    """Few long rows are reduced in pieces first, so that many blocks can share the work."""
    length = math.prod(shape[axis] for axis in axes)
    rows = math.prod(shape) // length
    if math.prod(shape[max(axes, default=0) + 1 :]) > 1:  # the rows run across memory
        if isinstance(target, GpuTarget):
            if rows < _ENOUGH_THREADS and length > _LONG_FOR_A_THREAD:
                return min(math.isqrt(length), ceil_div(_ENOUGH_THREADS, rows))
        elif rows <= _ENOUGH_BANDS // 4 * _BAND and rows * length >= _LARGE:
            return min(math.isqrt(length), _ENOUGH_BANDS // ceil_div(rows, _BAND))
        elif rows < ENOUGH_ROWS and length > LONG_ROW:
            return math.isqrt(length)  # the pieces fill the lanes that so few rows leave empty
    return min(ceil_div(length, _PIECE), 1024) if rows < ENOUGH_ROWS and length > LONG_ROW else 1


def _reduce(x: Value, init: Value, op: str, axes: tuple[int, ...], target: Target) -> Value:
    pieces, longest = _pieces(x.shape, axes, target), max(axes, key=x.shape.__getitem__)
    if pieces == 1:
        return x.emit("reduce", x, init, op=op, axes=axes)
    neutral = _constant(x, identity(op, x.format))
    x = _cut(x, longest, min(pieces, x.shape[longest]), neutral)
    within = tuple(axis + (axis >= longest) for axis in axes)
    partials = x.emit("reduce", x, neutral, op=op, axes=within)
    across = other_axes(x.type.rank, within).index(longest)
    return x.emit("reduce", partials, init, op=op, axes=(across,))


def _cut(x: Value, axis: int, pieces: int, fill: Value) -> Value:
    """Split `axis` of `x` into about `pieces` equal parts, padding the last with `fill`."""
    extent = x.shape[axis]
    each = ceil_div(extent, pieces)
    each = round_up(each, 64) if each > 256 else each
    pieces = ceil_div(extent, each)
    if spare := pieces * each - extent:
        none = (0,) * x.type.rank
        high = (*none[:axis], spare, *none[axis + 1 :])
        x = x.emit("pad", x, fill, low=none, high=high, interior=none)
    return x.emit("reshape", x, shape=(*x.shape[:axis], pieces, each, *x.shape[axis + 1 :]))


def _concatenate(parts: Sequence[Value], axis: int) -> Value:
    """Concatenate in stages, because a kernel can take only a limited number of buffers."""
    if len(parts) > _MOST_PARTS:
        runs = range(0, len(parts), _MOST_PARTS)
        return _concatenate([_concatenate(parts[i : i + _MOST_PARTS], axis) for i in runs], axis)
    return parts[0].emit("concatenate", *parts, axis=axis)
