"""A tile record as kernel IR. Each tile becomes a thread's share of it: a scalar or a vector.

Scalars are the same in every thread, so all take the same branches and can meet at barriers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from accy import kernel as k
from accy.ir import (
    ELEMENTWISE,
    AccyError,
    Kernel,
    Op,
    Region,
    TileRecord,
    Type,
    Var,
    require,
    u32,
)
from accy.ir.targets import MAX_STATIC_SHARED_BYTES
from accy.ir.verifier import static_shared_bytes
from accy.kernel import Buffer, Value
from accy.tile import collectives
from accy.tile.layout import Access, ThreadBlock, View, axis_bits, log2, renumbered
from accy.tracing import Trace, prune, rewrite, share
from accy.tracing.elementwise import maximum, minimum

_USUAL_THREADS = 128
_USUAL_LANES = 16
_MOST_THREADS = 256
_VIEWS = ("reshape", "broadcast", "transpose")
_LONGEST_RECIPE = 24


def lower(record: TileRecord) -> tuple[Region, int]:
    """The body of a thread kernel that does what `record` does, and the threads of its block."""
    record = prune(share(record))
    tiles = [x.type for op in record.body.walk() for x in op.results if isinstance(x.type, Type)]
    largest = max((tile.size for tile in tiles), default=1)
    threads = min(largest, max(_USUAL_THREADS, largest // _USUAL_LANES), _MOST_THREADS)
    with Trace("kernel", by_user=False) as trace:
        params = [trace.parameter(var.type) for var in record.body.params]
        block = ThreadBlock(threads, params, list(dict.fromkeys(tile.format for tile in tiles)))
        _Lowering(trace, block).inline(record.body, params)

    def sized(trace: Trace, op: Op) -> Sequence[Var] | None:
        if op.name != "shared" or op.result not in block.exchange_sizes:
            return None
        size = block.exchange_sizes[op.result]
        return trace.emit("shared", **{**op.attrs, "size": size}) if size else op.results

    unoptimised = Kernel(record.name, trace.finish(), record.math, record.param_names)
    body = prune(share(rewrite(unoptimised, sized))).body
    if (needed := static_shared_bytes(body.walk())) > MAX_STATIC_SHARED_BYTES:
        raise AccyError(
            "limit",
            f"{record.name} needs {needed:,} bytes of shared memory for its scratch and to "
            f"rearrange tiles, where the limit is {MAX_STATIC_SHARED_BYTES:,}. Use smaller tiles.",
        )
    return body, threads


class _Recipe(NamedTuple):
    """The last of a chain of ops that makes an integer tile from scalars and `iota` alone.

    Any thread can compute any of its elements, which saves moving them.
    """

    op: Op
    length: int


class _Lowering:
    def __init__(self, trace: Trace, block: ThreadBlock) -> None:
        self.trace = trace
        self.block = block
        self.vars: dict[Var, Var] = {}
        self._recipes: dict[Var, _Recipe] = {}
        self._computed: dict[tuple[Var, View], Value] = {}
        self._constants = itertools.count()

    def inline(self, region: Region, arguments: Sequence[Var]) -> list[Var]:
        self.vars.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            with self.trace.at(op.source):
                made = RULES[op.name](self, op)
            results = [made.var] if isinstance(made, Value) else made
            self.vars.update(zip(op.results, results, strict=True))
            self._note_recipe(op)
        return [self.vars[var] for var in region.yields]

    def _note_recipe(self, op: Op) -> None:
        is_simple = op.name in (*_VIEWS, "iota") or op.name in ELEMENTWISE or _is_uniform(op)
        if is_simple and not op.result.format.is_float:
            tiles = [var for var in op.operands if var.size > 1]
            if all(var in self._recipes for var in tiles):
                length = 1 + max((self._recipes[var].length for var in tiles), default=0)
                if length <= _LONGEST_RECIPE:
                    self._recipes[op.result] = _Recipe(op, length)

    def share(self, var: Var) -> Value:
        return Value(self.trace, self.vars[var])

    def view(self, var: Var) -> View:
        return self.block.natural(var.size)

    def viewed(self, var: Var, view: View) -> Value:
        """A thread's share of `var` in any view."""
        if view == self.view(var):
            return self.share(var)
        known = self._computed.get((var, view))
        if known is None or not self.trace.in_scope(known.var):
            if var in self._recipes and var.size > 1:
                known = self.compute(self._recipes[var].op, view)
            else:
                known = self.block.rearranged(self.share(var), var.size, view)
            self._computed[var, view] = known
        return known

    def compute(self, op: Op, view: View | None = None) -> Value:
        """The result, in any view, of an op that makes each element from one of each operand."""
        view = self.view(op.result) if view is None else view
        if op.name in _VIEWS:
            return self.viewed(op.operands[0], renumbered(view, _source_bits(op)))
        if op.name == "iota":
            along = axis_bits(op.result.shape)[op.attrs["axis"]]
            numbers = self.block.numbers(renumbered(view, {b: i for i, b in enumerate(along)}))
            return numbers.astype(op.result.format)
        if op.name in ELEMENTWISE:
            operands = [self.viewed(var, view) for var in op.operands]
            return operands[0].emit(op.name, *operands, **op.attrs)
        contents = op.attrs["value"]
        if not contents.is_uniform:
            table = k.module_global(f"#constant {next(self._constants)}", contents.array)
            return self.block.fetch(table, view)
        type = Type(op.result.format, self.block.shape(view))
        return self.block.thread.emit("constant", value=replace(contents, type=type))

    def copy(self, op: Op, regions: Sequence[Region] = ()) -> Sequence[Var]:
        operands = (self.vars[var] for var in op.operands)
        return self.trace.emit(op.name, *operands, regions=regions, **op.attrs)

    def once(self, op: Op) -> Sequence[Var]:
        with k.when(self.block.thread == 0):
            return self.copy(op)

    def check(self, op: Op) -> Sequence[Var]:
        """One thread reports, and the others must not run on into what the assert guards."""
        self.once(op)
        self.block.barrier()
        return ()

    def _ordered(self, op: Op) -> Buffer:
        buffer, offsets = self.vars[op.operands[0]], op.operands[1]
        has_one_owner = self._is_ramp(offsets) and None not in self.view(offsets)
        self.block.order(
            buffer, writes=op.name == "write", owners=offsets if has_one_owner else None
        )
        return Buffer(self.trace, buffer)

    def _is_ramp(self, var: Var) -> bool:
        """Whether `var` is an `iota` plus a scalar, so that no two of its elements are equal."""
        if var not in self._recipes:
            return False
        op = self._recipes[var].op
        if op.name == "iota":
            return len(var.shape) == 1 and var.format.bits >= 32
        if op.name == "add":
            a, b = op.operands
            return any(self._is_ramp(x) and self._is_flat(y) for x, y in ((a, b), (b, a)))
        keeps = op.name in ("reshape", "convert") and var.format.bits >= 32
        return keeps and self._is_ramp(op.operands[0])

    def _is_flat(self, var: Var) -> bool:
        """Whether all elements of `var` are known to be equal."""
        if var not in self._recipes:
            return False
        op = self._recipes[var].op
        return _is_uniform(op) or (op.name == "broadcast" and op.operands[0].size == 1)

    def read(self, op: Op) -> Value:
        offsets, *guard = map(self.share, op.operands[1:])
        buffer = self._ordered(op)
        return buffer.load(offsets, mask=guard[0], other=guard[1]) if guard else buffer[offsets]

    def write(self, op: Op) -> Sequence[Var]:
        offsets, value, *masks = map(self.share, op.operands[1:])
        mask = self.block.is_first_copy(self.view(op.operands[1]))
        for each in masks:
            mask = each if mask is None else mask & each
        self._ordered(op).store(offsets, value, mask=mask)
        return ()

    def subtile(self, op: Op) -> Value:
        x, *indices = op.operands
        start = k.constant(u32, 0)
        parts = axis_bits(op.result.shape)
        for index, part, whole in zip(indices, parts, axis_bits(x.shape), strict=True):
            clamped = minimum(maximum(self.share(index), 0), (1 << len(whole) - len(part)) - 1)
            start += clamped.astype(u32) << whole.start + len(part)
        view = renumbered(self.view(op.result), _paired(parts, axis_bits(x.shape)))
        return self.block.fetch(self.block.publish((self.share(x), self.view(x))), view, start)

    def concatenate(self, op: Op) -> Value:
        require(len(op.operands) == 2, "unsupported", "concatenate: tiles are joined two at a time")
        first, axes = op.operands[0], axis_bits(op.result.shape)
        bits = _paired(axes, axis_bits(first.shape))
        bits[axes[op.attrs["axis"]][-1]] = log2(first.size)
        exchange = self.block.publish(*((self.share(x), self.view(x)) for x in op.operands))
        return self.block.fetch(exchange, renumbered(self.view(op.result), bits))

    def reduce(self, op: Op) -> Value:
        (x, init), name = op.operands, op.attrs["op"]
        total = collectives.reduce(self.block, name, self.share(x), x.shape, op.attrs["axes"])
        start = self.viewed(init, (None,) * len(self.view(op.result)))
        return total.emit(name, start, total)

    def prefix(self, op: Op) -> Value:
        (x,) = op.operands
        return collectives.scan(self.block, value=self.share(x), shape=x.shape, **op.attrs)

    def matmul(self, op: Op) -> Value:
        a, b, _ = op.operands
        return collectives.matmul(self.block, list(map(self.share, op.operands)), a.shape, b.shape)

    def branch(self, op: Op) -> Sequence[Var]:
        before, regions, after = self.block.pending, [], frozenset[Access]()
        for region in op.regions:
            self.block.pending = before
            regions.append(self._region(region))
            after |= self.block.pending
        self.block.pending = after
        return self.copy(op, regions)

    def loop(self, op: Op) -> Sequence[Var]:
        regions = list(map(self._region, op.regions[:-1]))
        on_leaving = self.block.pending
        regions.append(self._region(op.regions[-1], repeats=True))
        self.block.pending = on_leaving
        return self.copy(op, regions)

    def _region(self, region: Region, *, repeats: bool = False) -> Region:
        def body(*params: Var) -> list[Var]:
            yields = self.inline(region, params)
            if repeats and self.block.pending:
                self.block.barrier()
            return yields

        types = [Type(var.format, self.block.shape(self.view(var))) for var in region.params]
        return self.trace.region(types, body)


RULES: dict[str, Callable[[_Lowering, Op], Value | Sequence[Var]]] = {
    **dict.fromkeys((*ELEMENTWISE, *_VIEWS, "iota", "constant"), _Lowering.compute),
    **dict.fromkeys(("block_id", "grid_size", "length", "shared", "global"), _Lowering.copy),
    "assert": _Lowering.check,
    "print": _Lowering.once,
    **dict.fromkeys(("for", "while"), _Lowering.loop),
    "if": _Lowering.branch,
    "read": _Lowering.read,
    "write": _Lowering.write,
    "subtile": _Lowering.subtile,
    "concatenate": _Lowering.concatenate,
    "reduce": _Lowering.reduce,
    "prefix": _Lowering.prefix,
    "matmul": _Lowering.matmul,
}


def _is_uniform(op: Op) -> bool:
    return op.name == "constant" and op.attrs["value"].is_uniform


def _paired(ours: Sequence[range], theirs: Sequence[range]) -> dict[int, int]:
    """The bits of two tiles, axis by axis from the lowest, as far as both go."""
    return dict(pair for a, b in zip(ours, theirs, strict=True) for pair in zip(a, b, strict=False))


def _source_bits(op: Op) -> dict[int, int]:
    """The bit of the operand that each bit of a view's result comes from."""
    ours, theirs = axis_bits(op.result.shape), axis_bits(op.operands[0].shape)
    if op.name == "broadcast":
        return _paired([ours[axis] for axis in op.attrs["axes"]], theirs)
    if op.name == "transpose":
        return _paired(ours, [theirs[axis] for axis in op.attrs["order"]])
    return {bit: bit for bits in ours for bit in bits}
