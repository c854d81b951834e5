"""Running a region on a whole batch at once. A batched value has the batch as its first axis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from accy.ir import ELEMENTWISE, Op, Region, Type, Var, i1
from accy.ir.graph_ops import identity
from accy.tensor.indexing import positions_along
from accy.tensor.positional import (
    Node,
    concatenate,
    emit,
    emit_all,
    expand,
    full,
    inverse,
    move_axis,
)
from accy.tensor.reductions import merged_last, product
from accy.tensor.regions import build, interpret, reemit, type_of
from accy.tensor.transforms.dependence import Flags, all_results, downstream, either, fixed_point
from accy.tracing.elementwise import select


class Mapped(NamedTuple):
    """A value that differs along the batch, or one that all of the batch shares."""

    value: Node
    is_batched: bool = True

    def spread(self, size: int) -> Node:
        """The value with a batch axis."""
        x = self.value
        return x if self.is_batched else expand(x, (size, *x.shape), range(1, x.rank + 1))


Operands: TypeAlias = Sequence[Mapped]
# A rule takes an op, its operands, of which at least one is batched, and the size of the batch.
Rule: TypeAlias = Callable[[Op, Operands, int], Node]


def batch(region: Region, arguments: Operands, size: int) -> list[Mapped]:
    """What `region` yields for each of a batch of arguments. Captures are shared."""

    def rule(op: Op, xs: Operands) -> list[Mapped]:
        if not any(_flags(xs)):
            return list(map(_shared, reemit(op, [x.value for x in xs])))
        if size == 0:
            return [Mapped(full(var.format, 0, (0, *var.shape))) for var in op.results]
        if op.name in COMPOUND:
            return COMPOUND[op.name](op, xs, size)
        return [Mapped(BATCHED[op.name](op, xs, size))]

    return interpret(region, arguments, _shared, rule)


def _shared(x: Node) -> Mapped:
    return Mapped(x, is_batched=False)


def _flags(xs: Operands) -> list[bool]:
    return [x.is_batched for x in xs]


def _all_spread(xs: Operands, size: int) -> list[Node]:
    return [x.spread(size) for x in xs]


def _shifted(axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _adjusting(**changes: Callable[..., object]) -> Rule:
    """The op itself on batched operands, with some attributes changed by `change(old, size)`."""

    def rule(op: Op, xs: Operands, size: int) -> Node:
        changed = {key: change(op.attrs[key], size) for key, change in changes.items()}
        return reemit(op, _all_spread(xs, size), **changed)[0]

    return rule


def _after_size(shape: Sequence[int], size: int) -> tuple[int, ...]:
    return size, *shape


def _after_batch(axes: Sequence[int], size: int) -> tuple[int, ...]:
    return 0, *_shifted(axes)


def _next_axis(axis: int, size: int) -> int:
    return axis + 1


def _pad(op: Op, xs: Operands, size: int) -> Node:
    x, fill = xs
    amounts = {key: (0, *amount) for key, amount in op.attrs.items()}
    if not fill.is_batched:
        return reemit(op, [x.value, fill.value], **amounts)[0]
    body = x.spread(size)
    (padded,) = reemit(op, [body, full(body.format, 0)], **amounts)
    (is_fill,) = reemit(op, [full(i1, False, body.shape), full(i1, True)], **amounts)
    return select(is_fill, expand(fill.value, padded.shape, [0]), padded)


def _reduce(op: Op, xs: Operands, size: int) -> Node:
    (x, init), axes = xs, _shifted(op.attrs["axes"])
    if not init.is_batched:
        return reemit(op, [x.value, init.value], axes=axes)[0]
    # Combining the inits afterwards would give them half of a tie's gradient, not an even share.
    rows = merged_last(x.spread(size), axes)
    last = rows.rank - 1
    items = concatenate([rows, expand(init.value, (*rows.shape[:last], 1), [0])], last)
    start = full(items.format, identity(op.attrs["op"], items.format))
    return reemit(op, [items, start], axes=(last,))[0]


def _dot(op: Op, xs: Operands, size: int) -> Node:
    a, b = xs
    if a.is_batched and b.is_batched:
        return reemit(op, [a.value, b.value])[0]
    # The batch joins the rows or the columns, so that the shared side is not repeated.
    outer = len(op.result.shape) - 2
    batched = [range(x.is_batched, x.is_batched + outer) for x in xs]
    summed = [a.value.rank - 1], [b.value.rank - 2]
    y = product(a.value, b.value, summed, (batched[0], batched[1]), op.attrs["to"])
    return move_axis(y, outer + b.is_batched, 0)


def _own_rows(indices: Operands, size: int) -> list[Node]:
    """Batched `indices`, after one that sends each member of the batch to its own table."""
    spread = _all_spread(indices, size)
    return [positions_along(spread[0].shape, 0), *spread]


def _gather(op: Op, xs: Operands, size: int) -> Node:
    (table, *indices), axes = xs, op.attrs["axes"]
    if not table.is_batched:
        return reemit(op, [table.value, *_all_spread(indices, size)])[0]
    if any(_flags(indices)):
        return reemit(op, [table.value, *_own_rows(indices, size)], axes=(0, *_shifted(axes)))[0]
    (picked,) = reemit(op, [x.value for x in xs], axes=_shifted(axes))
    return move_axis(picked, indices[0].value.rank, 0)


def _scatter(op: Op, xs: Operands, size: int) -> Node:
    (x, updates), indices, axes = _all_spread(xs[:2], size), xs[2:], _shifted(op.attrs["axes"])
    if any(_flags(indices)):
        return reemit(op, [x, updates, *_own_rows(indices, size)], axes=(0, *axes))[0]
    updates = move_axis(updates, 0, indices[0].value.rank)
    return reemit(op, [x, updates, *(ids.value for ids in indices)], axes=axes)[0]


def _as_flagged(xs: Operands, flags: Flags, size: int) -> list[Node]:
    return [x.spread(size) if flag else x.value for x, flag in zip(xs, flags, strict=True)]


def _mapped(values: Iterable[Node], flags: Flags) -> list[Mapped]:
    return [Mapped(*pair) for pair in zip(values, flags, strict=True)]


def _types(vars: Iterable[Var], flags: Flags, size: int) -> list[Type]:
    pairs = zip(vars, flags, strict=True)
    return [Type(var.format, (size, *var.shape)) if flag else type_of(var) for var, flag in pairs]


def _batched(region: Region, params: Flags, yields: Flags, size: int) -> Region:
    """`region` with a batch axis on the flagged parameters and yields."""
    return build(
        _types(region.params, params, size),
        lambda xs: _as_flagged(batch(region, _mapped(xs, params), size), yields, size),
    )


def _choose(predicate: Node, if_true: Operands, if_false: Operands, size: int) -> list[Node]:
    pairs = zip(_all_spread(if_true, size), _all_spread(if_false, size), strict=True)
    return [select(expand(predicate, a.shape, [0]), a, b) for a, b in pairs]


def _only_where(is_taken: Node, x: Mapped, size: int) -> Mapped:
    """A branch's operand, which gets no gradient from the members that take the other branch.

    Their cotangent is zero, but the branch may have a NaN or an infinite derivative for them.
    """
    if not x.value.format.is_float or x.value.trace.constant(x.value.var) is not None:
        return x
    held = Mapped(emit("stop_gradient", x.value), x.is_batched)
    return Mapped(_choose(is_taken, [x], [held], size)[0])


def _if(op: Op, xs: Operands, size: int) -> list[Mapped]:
    predicate, *rest = xs
    if predicate.is_batched:
        if_true, if_false = (
            batch(region, [_only_where(is_taken, x, size) for x in rest], size)
            for region, is_taken in zip(
                op.regions, (predicate.value, ~predicate.value), strict=True
            )
        )
        return list(map(Mapped, _choose(predicate.value, if_true, if_false, size)))
    yields = either(*(downstream(region, _flags(rest), all_results) for region in op.regions))
    regions = [_batched(region, _flags(rest), yields, size) for region in op.regions]
    return _mapped(emit_all("if", *(x.value for x in xs), regions=regions), yields)


def _while(op: Op, xs: Operands, size: int) -> list[Mapped]:
    test, body = op.regions
    flags, _ = fixed_point(_flags(xs), len(xs), lambda p: downstream(body, p, all_results))
    if downstream(test, flags, all_results) == [False]:
        regions = [_batched(test, flags, [False], size), _batched(body, flags, flags, size)]
        return _mapped(emit_all("while", *_as_flagged(xs, flags, size), regions=regions), flags)

    # Go on while any member does, and hold the others still.
    changes = [a is not b for a, b in zip(body.params, body.yields, strict=True)]
    flags = either(flags, changes)

    def going(carries: list[Node]) -> Node:
        return batch(test, _mapped(carries, flags), size)[0].spread(size)

    def any_going(carries: list[Node]) -> list[Node]:
        return [emit("reduce", going(carries), full(i1, False), op="or", axes=(0,))]

    def trip(carries: list[Node]) -> list[Node]:
        old, goes = _mapped(carries, flags), going(carries)
        triples = zip(batch(body, old, size), old, changes, strict=True)
        return [_choose(goes, [a], [b], size)[0] if new else b.value for a, b, new in triples]

    regions = [build(_types(body.params, flags, size), each) for each in (any_going, trip)]
    return _mapped(emit_all("while", *_as_flagged(xs, flags, size), regions=regions), flags)


def _swapped(values: Sequence[Node], flags: Flags, positions: range) -> list[Node]:
    """`values`, with the axes of steps and batch exchanged in the batched ones at `positions`."""
    pairs = enumerate(zip(values, flags, strict=True))
    return [move_axis(x, 0, 1) if flag and i in positions else x for i, (x, flag) in pairs]


def _scan(op: Op, xs: Operands, size: int) -> list[Mapped]:
    (body,), carries = op.regions, op.attrs["carries"]
    params, yields = fixed_point(_flags(xs), carries, lambda p: downstream(body, p, all_results))
    sliced = range(carries, carries + op.attrs["sliced"])
    operands = _swapped(_as_flagged(xs, params, size), params, sliced)
    results = emit_all(
        "scan", *operands, regions=[_batched(body, params, yields, size)], **op.attrs
    )
    return _mapped(_swapped(results, yields, range(carries, len(results))), yields)


def _iterate(op: Op, xs: Operands, size: int) -> list[Mapped]:
    return list(map(Mapped, reemit(op, _all_spread(xs, size))))


def _custom_call(op: Op, xs: Operands, size: int) -> list[Mapped]:
    """The kernel knows one shape, so it is called for each member of the batch in turn."""
    order = sorted(range(len(xs)), key=lambda position: not xs[position].is_batched)
    body = build(
        [type_of(op.operands[position]) for position in order],
        lambda params: reemit(op, [params[position] for position in inverse(order)]),
    )
    operands = [xs[position].value for position in order]
    counts = {"length": size, "carries": 0, "sliced": sum(_flags(xs))}
    return list(map(Mapped, emit_all("scan", *operands, regions=[body], **counts)))


BATCHED: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, "stop_gradient"), _adjusting()),
    "broadcast": _adjusting(shape=_after_size, axes=_after_batch),
    "reshape": _adjusting(shape=_after_size),
    "transpose": _adjusting(order=_after_batch),
    "slice": _adjusting(
        starts=lambda starts, size: (0, *starts),
        steps=lambda steps, size: (1, *steps),
        shape=_after_size,
    ),
    "concatenate": _adjusting(axis=_next_axis),
    "cumsum": _adjusting(axis=_next_axis),
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "reduce": _reduce,
    "dot": _dot,
}

COMPOUND: dict[str, Callable[[Op, Operands, int], list[Mapped]]] = {
    "if": _if,
    "while": _while,
    "scan": _scan,
    "iterate": _iterate,
    "custom_call": _custom_call,
}
