"""Forward mode: running a region on values and their tangents, loops and branches included.

For reverse mode the tangents are kept `apart`: no op then gives both a value and a tangent, so
that those which give tangents can be transposed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeAlias, TypeVar

from accy.ir import AccyError, Op, Region, Var, find_custom_call, flatten
from accy.tensor.axes import numbered
from accy.tensor.named import Tensor, conformed, named
from accy.tensor.positional import Node, emit_all
from accy.tensor.regions import build, copied, interpret, reemit, type_of, yielding
from accy.tensor.transforms.dependence import Flags, downstream, either, fixed_point, upstream
from accy.tensor.transforms.tangents import TANGENTS, Dual, differentiable_results, summed

T = TypeVar("T")
Duals: TypeAlias = Sequence[Dual]


def forward(region: Region, arguments: Duals, wanted: Flags, apart: bool) -> list[Dual]:
    """What `region` yields, with tangents for the `wanted` yields. Captures do not move."""
    needed = upstream(region, wanted, differentiable_results)

    def rule(op: Op, xs: Duals) -> list[Dual]:
        matters = any(var in needed and var.size for var in differentiable_results(op))
        if not (matters and any(_moving(xs))):
            return [Dual(y) for y in reemit(op, [x.primal for x in xs])]
        if op.name in COMPOUND:
            return COMPOUND[op.name](op, xs, apart)
        (y,) = reemit(op, [x.primal for x in xs])
        return [Dual(y, TANGENTS[op.name](op, y, xs))]

    return interpret(region, arguments, Dual, rule)


def _moving(xs: Duals) -> list[bool]:
    return [x.has_tangent for x in xs]


def _interleaved(xs: Duals, moving: Flags) -> list[Node]:
    """Each value, followed by its tangent if it is flagged."""
    interleaved = []
    for x, has_tangent in zip(xs, moving, strict=True):
        interleaved += [x.primal, x.tangent_or_zeros()] if has_tangent else [x.primal]
    return interleaved


def _paired(interleaved: Iterable[T], moving: Flags) -> list[tuple[T, T | None]]:
    items = iter(interleaved)
    return [(next(items), next(items) if has_tangent else None) for has_tangent in moving]


def _duals(interleaved: Iterable[Node], moving: Flags) -> list[Dual]:
    return [Dual(*pair) for pair in _paired(interleaved, moving)]


def _joint(region: Region, params: Flags, yields: Flags, apart: bool) -> Region:
    """`region` with a tangent after each flagged parameter and yield."""
    pairs = zip(region.params, params, strict=True)
    types = [type_of(var) for var, has_tangent in pairs for _ in range(2 if has_tangent else 1)]
    return build(
        types, lambda xs: _interleaved(forward(region, _duals(xs, params), yields, apart), yields)
    )


def _tangents_only(region: Region, params: Flags, yields: Flags) -> Region:
    """The joint region, yielding only tangents. It computes again the values that they need."""
    joint = _joint(region, params, yields, apart=True)
    return yielding(joint, [t for _, t in _paired(joint.yields, yields) if t is not None])


def _with_tangents(ys: Sequence[Node], tangents: Sequence[Node], moving: Flags) -> list[Dual]:
    given = iter(tangents)
    return [
        Dual(y, next(given) if has_tangent else None)
        for y, has_tangent in zip(ys, moving, strict=True)
    ]


def _loop_flags(body: Region, xs: Duals, carries: int) -> tuple[Flags, Flags]:
    return fixed_point(_moving(xs), carries, lambda p: downstream(body, p, differentiable_results))


def _width(moving: Flags) -> int:
    return len(moving) + sum(moving)


def _if(op: Op, xs: Duals, apart: bool) -> list[Dual]:
    params = _moving(xs[1:])
    yields = either(*(downstream(r, params, differentiable_results) for r in op.regions))
    operands = _interleaved(xs, _moving(xs))
    if not apart:
        regions = [_joint(region, params, yields, apart) for region in op.regions]
        return _duals(emit_all("if", *operands, regions=regions), yields)
    regions = [_tangents_only(region, params, yields) for region in op.regions]
    ys = reemit(op, [x.primal for x in xs])
    return _with_tangents(ys, emit_all("if", *operands, regions=regions), yields)


def _while(op: Op, xs: Duals, apart: bool) -> list[Dual]:
    if apart:
        raise AccyError(
            "not_differentiable",
            "grad cannot go back through while_loop, whose number of steps is unknown. "
            "Use scan or iterate, which bound it, or jvp.",
            op.source,
        )
    test, body = op.regions
    moving, _ = _loop_flags(body, xs, len(xs))
    regions = [_joint(test, moving, [False], apart), _joint(body, moving, moving, apart)]
    return _duals(emit_all("while", *_interleaved(xs, moving), regions=regions), moving)


def _scan(op: Op, xs: Duals, apart: bool) -> list[Dual]:
    (body,), carries, sliced = op.regions, op.attrs["carries"], op.attrs["sliced"]
    params, yields = _loop_flags(body, xs, carries)
    if apart:
        return _scan_unzipped(op, xs, params, yields)
    counts = {"carries": _width(params[:carries]), "sliced": _width(params[carries:][:sliced])}
    regions = [_joint(body, params, yields, apart)]
    results = emit_all("scan", *_interleaved(xs, params), regions=regions, **{**op.attrs, **counts})
    return _duals(results, yields)


def _scan_unzipped(op: Op, xs: Duals, params: Flags, yields: Flags) -> list[Dual]:
    """Run the primal scan, saving each step's carries, and then a scan of the tangents."""
    (body,), carries, sliced = op.regions, op.attrs["carries"], op.attrs["sliced"]
    linear = _tangents_only(body, params, yields)
    used = {*linear.yields, *(var for each in linear.ops for var in each.operands)}
    pairs = _paired(linear.params, params)

    saving = copied(body)
    saved = [primal in used for primal, _ in pairs[:carries]]
    saving = replace(saving, yields=(*saving.yields, *compress(saving.params, saved)))
    results = emit_all("scan", *(x.primal for x in xs), regions=[saving], **op.attrs)
    ys, history = results[: len(op.results)], iter(results[len(op.results) :])

    carried: dict[Var, Node] = {}
    stepped: dict[Var, Node] = {}
    whole: dict[Var, Node] = {}
    for position, (x, (primal, tangent)) in enumerate(zip(xs, pairs, strict=True)):
        group = stepped if position < carries + sliced else whole
        if primal in used:
            group[primal] = next(history) if position < carries else x.primal
        if tangent is not None:
            (carried if position < carries else group)[tangent] = x.tangent_or_zeros()
    operands = carried | stepped | whole
    attrs = {**op.attrs, "carries": len(carried), "sliced": len(stepped)}
    regions = [replace(linear, params=tuple(operands))]
    return _with_tangents(
        ys, emit_all("scan", *operands.values(), regions=regions, **attrs), yields
    )


def _iterate(op: Op, xs: Duals, apart: bool) -> list[Dual]:
    if apart:
        return _iterate_unzipped(op, xs)
    (body,), carries = op.regions, op.attrs["carries"]
    params, yields = _loop_flags(body, xs, carries)
    attrs = {**op.attrs, "carries": _width(params[:carries])}
    regions = [_joint(body, params, yields, apart)]
    results = emit_all("iterate", *_interleaved(xs, params), regions=regions, **attrs)
    return _duals(results, yields[:carries])


def _iterate_unzipped(op: Op, xs: Duals) -> list[Dual]:
    """Elements do not interact, so one run finds the derivatives in all elements of an operand."""
    tangents: list[Node | None] = [None] * len(op.results)
    for index, moved in compress(enumerate(xs), _moving(xs)):
        nudged = [Dual(x.primal) for x in xs]
        nudged[index] = Dual(moved.primal, moved.primal.full(1))
        ys = _iterate(op, nudged, apart=False)
        for position, (y, derivative) in enumerate(ys):
            if derivative is not None:
                term = derivative * moved.tangent_or_zeros().astype(y.format)
                tangents[position] = summed([tangents[position], term])
    return [Dual(y.primal, tangent) for y, tangent in zip(ys, tangents, strict=True)]


def _custom_call(op: Op, xs: Duals, apart: bool) -> list[Dual]:
    target = op.attrs["target"]
    derivative = find_custom_call(target, op.attrs["version"]).derivative
    if derivative is None:
        raise AccyError(
            "not_differentiable",
            f"{target!r} has no derivative. Register it with derivative=, or use stop_gradient.",
            op.source,
        )
    primals = tuple(_numbered(x.primal) for x in xs)
    tangents = tuple(_numbered(x.tangent_or_zeros()) for x in xs)
    given, ys = flatten(derivative(primals, tangents))[0], reemit(op, [x.primal for x in xs])
    if len(given) != len(ys):
        raise AccyError(
            "tangent_mismatch",
            f"the derivative of {target!r} gives {len(given)} tangents for {len(ys)} results",
            op.source,
        )
    return [
        Dual(y, conformed(t, _numbered(y).spec, "tangent_mismatch", "tangent"))
        if y.format.is_float
        else Dual(y)
        for y, t in zip(ys, given, strict=True)
    ]


def _numbered(x: Node) -> Tensor:
    return named(x, numbered(x.rank))


COMPOUND: dict[str, Callable[[Op, Duals, bool], list[Dual]]] = {
    "if": _if,
    "while": _while,
    "scan": _scan,
    "iterate": _iterate,
    "custom_call": _custom_call,
}
