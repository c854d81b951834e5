"""Transposition: running a region that is linear in some of its parameters from its end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress, islice
from typing import TypeAlias

from accy.ir import Op, Region, Type, Var
from accy.tensor.positional import Node, emit_all, full
from accy.tensor.reductions import accumulator
from accy.tensor.regions import build, interpret, reemit
from accy.tensor.transforms.cotangents import COTANGENTS, Use, not_linear
from accy.tensor.transforms.dependence import Flags, all_results, either, fixed_point, upstream
from accy.tensor.transforms.tangents import summed
from accy.tracing import current_trace

# Among arguments and operands, None marks a linear one. Among cotangents it is a zero.
Sparse: TypeAlias = Sequence[Node | None]


def backward(region: Region, arguments: Sparse, cotangents: Sparse) -> tuple[Sparse, Sparse]:
    """The yields that are not linear, and the cotangents of the parameters that are."""
    trace = current_trace("graph")
    linear: list[tuple[Op, Sparse]] = []
    sums: dict[Var, Node | None] = {}

    def evaluate(op: Op, xs: Sparse) -> Sparse:
        if all(_flags(xs)):
            return reemit(op, _present(xs))
        linear.append((op, xs))
        return [None] * len(op.results)

    def add(vars: Sequence[Var], values: Sparse, shares: Sparse) -> None:
        for var, value, share in zip(vars, values, shares, strict=True):
            if value is None and var.size:
                sums[var] = summed([sums.get(var), share])

    yields = interpret(region, arguments, lambda x: x, evaluate)
    add(region.yields, yields, cotangents)
    for op, xs in reversed(linear):
        cts = [sums.pop(var, None) for var in op.results]
        if any(_flags(cts)):
            with trace.at(op.source):
                add(op.operands, xs, COMPOUND.get(op.name, _simple)(op, xs, cts))
    return yields, [sums.get(var) for var in region.params]


def _flags(values: Sparse) -> list[bool]:
    return [value is not None for value in values]


def _present(values: Sparse) -> list[Node]:
    return [value for value in values if value is not None]


def _spread(values: Iterable[Node], flags: Flags) -> list[Node | None]:
    """Draws from `values` where a flag is set."""
    given = iter(values)
    return [next(given) if flag else None for flag in flags]


def or_zeros(value: Node | None, var: Var) -> Node:
    return full(var.format, 0, var.shape) if value is None else value


def _simple(op: Op, xs: Sparse, cts: Sparse) -> Sparse:
    if op.name not in COTANGENTS:
        raise not_linear(op)
    (ct,) = _present(cts)
    return [
        COTANGENTS[op.name](ct, Use(op, position, xs)) if x is None and var.size else None
        for position, (x, var) in enumerate(zip(xs, op.operands, strict=True))
    ]


def _reached(region: Region, xs: Sparse, yields: Flags) -> list[bool]:
    """Which linear parameters reach the flagged yields."""
    reaching = upstream(region, yields, all_results)
    return [x is None and var in reaching for x, var in zip(xs, region.params, strict=True)]


def _if(op: Op, xs: Sparse, cts: Sparse) -> Sparse:
    predicate, xs = Use(op, 0, xs).known(0), xs[1:]
    reached = either(*(_reached(region, xs, _flags(cts)) for region in op.regions))
    operands = _present([*xs, *cts])

    def branch(region: Region) -> Region:
        def body(params: list[Node]) -> Iterable[Node]:
            given = iter(params)
            _, shares = backward(region, _spread(given, _flags(xs)), _spread(given, _flags(cts)))
            return list(compress(map(or_zeros, shares, region.params), reached))

        return build([x.type for x in operands], body)

    results = emit_all("if", predicate, *operands, regions=list(map(branch, op.regions)))
    return [None, *_spread(results, reached)]


def _scan(op: Op, xs: Sparse, cts: Sparse) -> Sparse:
    """A scan the other way. It carries the carries' cotangents, and sums for what steps share."""
    (region,), carries = op.regions, op.attrs["carries"]
    end = carries + op.attrs["sliced"]
    # Every carry is linear, even one that starts from zeros.
    xs = [*[None] * carries, *xs[carries:]]
    yields, reached = fixed_point(_flags(cts), carries, lambda flags: _reached(region, xs, flags))
    is_carried, is_stacked, is_summed = reached[:carries], reached[carries:end], reached[end:]

    carried = [or_zeros(cts[i], op.results[i]) for i in compress(range(carries), is_carried)]
    shared = list(compress(op.operands[end:], is_summed))
    sums = [full(accumulator(var.format), 0, var.shape) for var in shared]
    sliced, whole = _present([*cts[carries:], *xs[carries:end]]), _present(xs[end:])

    def body(params: list[Node]) -> Iterable[Node]:
        given = iter(params)
        incoming = _spread(given, is_carried)
        so_far = list(islice(given, len(sums)))
        incoming += _spread(given, yields[carries:])
        _, found = backward(region, _spread(given, _flags(xs)), incoming)
        shares = list(map(or_zeros, found, region.params))
        terms = zip(so_far, compress(shares[end:], is_summed), strict=True)
        return [
            *compress(shares, is_carried),
            *(total + term.astype(total.format) for total, term in terms),
            *compress(shares[carries:], is_stacked),
        ]

    slices = [Type(x.format, x.shape[1:]) for x in sliced]
    types = [*(x.type for x in carried + sums), *slices, *(x.type for x in whole)]
    results = iter(
        emit_all(
            "scan",
            *carried,
            *sums,
            *sliced,
            *whole,
            regions=[build(types, body)],
            length=op.attrs["length"],
            carries=len(carried + sums),
            sliced=len(sliced),
            reverse=not op.attrs["reverse"],
        )
    )
    initial = _spread(results, is_carried)
    totals = [next(results).astype(var.format) for var in shared]
    return [*initial, *_spread(results, is_stacked), *_spread(totals, is_summed)]


COMPOUND: dict[str, Callable[[Op, Sparse, Sparse], Sparse]] = {"if": _if, "scan": _scan}
