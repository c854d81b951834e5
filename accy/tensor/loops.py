"""Loops and branches on tensors. Each is one op, whose body is traced once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accy.ir import AccyError, Region, Tree, Type, Var, flatten, i1, require
from accy.tensor.axes import distinct, integers, stacked_names, union
from accy.tensor.named import Operand, Tensor, as_tensor, conformed, laid_out, leading, named, plain
from accy.tensor.positional import Node, emit_all, nodes, vars_of
from accy.tensor.scalarize import iterate_lanes
from accy.tracing import current_trace, inline, isolate, natural_format, step


@dataclass(frozen=True)
class _Form:
    """Nested tensors whose form and types others must have: a loop's init, a branch's result."""

    tensors: Sequence[Tensor]
    tree: Tree

    @staticmethod
    def of_carry(init: object) -> _Form:
        leaves, tree = flatten(init)
        if not leaves:
            raise AccyError(
                "no_carry", "the loop carries nothing. Give an init, or use vmap for a plain map."
            )
        return _Form([as_tensor(leaf) for leaf in leaves], tree)

    @property
    def types(self) -> list[Type]:
        return [x.type for x in self.tensors]

    @property
    def nodes(self) -> list[Node]:
        return [plain(x) for x in self.tensors]

    def build(self, vars: Sequence[Var]) -> Any:
        return self.tree.build([x.like(var) for x, var in zip(self.tensors, vars, strict=True)])

    def match(
        self, value: object, kind: str = "carry_mismatch", what: str = "next carry"
    ) -> list[Var]:
        """The leaves of `value`, each laid out as the one here. A number takes its type."""
        count = len(flatten(value)[0])
        if count != len(self.tensors):
            raise AccyError(kind, f"the {what} has {count} values; return {len(self.tensors)}")
        try:
            leaves = self.tree.leaves(value, f"the {what}")
        except AccyError as error:
            raise AccyError(kind, error.message) from None
        pairs = zip(leaves, self.tensors, strict=True)
        return [conformed(leaf, model.spec, kind, what).var for leaf, model in pairs]


def _pair(value: object, form: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise AccyError("bad_structure", f"the body must return a pair: {form}")
    return value[0], value[1]


def _flag(value: object, what: str) -> Node:
    flag = as_tensor(value)
    if flag.type != Type(i1):
        raise AccyError(
            "bad_type", f"{what} is {flag.spec}, but must be a scalar i1, such as x.max() < 1"
        )
    return plain(flag)


def _slices(xs: object, axis: str | None, length: int | None) -> tuple[list[Tensor], Tree, int]:
    """The tensors of `xs` with `axis` first, how they nest, and the number of steps."""
    leaves, tree = flatten(xs)
    tensors = [as_tensor(leaf) for leaf in leaves]
    counts = [] if length is None else [*integers([length], "the length")]
    if counts and counts[0] < 0:
        raise AccyError("negative_length", f"the length is {length}. Give 0 or more.")
    if axis is None:
        require(not tensors, "bad_arity", 'say which axis of xs to step along: axis="time"')
    else:
        distinct([axis])
        tensors = [leading(x, axis) for x in tensors]
        counts += [x.shape[0] for x in tensors]
        union("scan", [{axis: count} for count in counts])
    require(counts, "bad_arity", "say how many steps to take: length=n")
    return tensors, tree, counts[0]


@step
def scan(
    body: Callable[..., Any],
    init: Any,
    xs: Any = None,
    *,
    axis: str | None = None,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """Fold `body` over a fixed number of steps, from the last position if `reverse`.

    With only `length`, `body(carry)` gives the next carry, and the last is the result. With `axis`,
    `body(carry, x)` gets a slice of `xs` and gives `(carry, y)`; the result is `(carry, ys)`.
    """
    trace, carry = current_trace("graph"), _Form.of_carry(init)
    sliced, xs_tree, length = _slices(xs, axis, length)
    with trace.scope() as scope:
        state = carry.build([trace.parameter(type) for type in carry.types])
        if axis is None:
            state, y = body(state), None
        else:
            slices = [
                Tensor(trace, trace.parameter(Type(x.format, x.shape[1:])), x.axis_names[1:])
                for x in sliced
            ]
            state, y = _pair(body(state, xs_tree.build(slices)), "(carry, y)")
        leaves, ys_tree = flatten(y)
        ys = [as_tensor(leaf) for leaf in leaves]
        yields = [*carry.match(state), *vars_of(map(plain, ys))]
    regions, captured = isolate(trace, [scope.finish(yields)])
    count = len(carry.tensors)
    results = emit_all(
        "scan",
        *carry.nodes,
        *map(plain, sliced),
        *nodes(captured),
        regions=regions,
        length=length,
        carries=count,
        sliced=len(sliced),
        reverse=bool(reverse),
    )
    last = carry.build(vars_of(results[:count]))
    if axis is None:
        return last
    pairs = zip(results[count:], ys, strict=True)
    return last, ys_tree.build([named(x, stacked_names(axis, y.axis_names)) for x, y in pairs])


@step
def iterate(body: Callable[[Any], Any], init: Any, *, max_steps: int) -> Any:
    """A do-while for each element: `body(carry)` gives `(carry, keep_going)`, elementwise.

    An element keeps the value from the step at which its `keep_going` was false. Every carry is
    repeated along the axes that only the others have.
    """
    given = _Form.of_carry(init)
    axes = union("iterate", (x.axes for x in given.tensors))
    carry = _Form([named(laid_out(x, axes), axes) for x in given.tensors], given.tree)

    def spread(x: object) -> object:
        if isinstance(x, Tensor) and x.axes.items() <= axes.items():
            return named(laid_out(x, axes), axes)
        return x

    def once(*carried: Var) -> list[Var]:
        state, keep_going = _pair(body(carry.build(carried)), "(carry, keep_going)")
        leaves, tree = flatten(state)
        carried_on = carry.match(tree.build([spread(leaf) for leaf in leaves]))
        flag = as_tensor(keep_going)
        if flag.format is not i1 or not flag.axes.items() <= axes.items():
            raise AccyError(
                "bad_type", f"keep_going is {flag.spec}, but must be i1 on the carry's axes {axes}"
            )
        return [*carried_on, laid_out(flag, axes).var]

    region = current_trace("graph").region(carry.types, once)
    results = iterate_lanes(region, carry.nodes, *integers([max_steps], "max_steps"))
    pairs = zip(results, given.tensors, strict=True)
    return given.tree.build([named(x, axes).transpose(*(y.axes | axes)) for x, y in pairs])


@step
def while_loop(test: Callable[[Any], Operand], body: Callable[[Any], Any], init: Any) -> Any:
    """Replace the carry by `body(carry)` for as long as the scalar `test(carry)` holds."""
    trace, carry = current_trace("graph"), _Form.of_carry(init)
    check = trace.region(carry.types, lambda *c: [_flag(test(carry.build(c)), "the test").var])
    trip = trace.region(carry.types, lambda *c: carry.match(body(carry.build(c))))
    (check, trip), captured = isolate(trace, [check, trip])
    count = len(carry.tensors)
    # A while has only carries, so what it captures is carried unchanged.
    trip = Region(trip.params, trip.ops, (*trip.yields, *trip.params[count:]))
    results = emit_all("while", *carry.nodes, *nodes(captured), regions=[check, trip])
    return carry.build(vars_of(results[:count]))


def _model(*results: Any) -> Tensor:
    """A tensor of the type that the branches' results share. A number takes the other's."""
    typed = [x for x in results if isinstance(x, Tensor | np.generic)]
    return as_tensor(typed[0]) if typed else as_tensor(0, natural_format(results))


@step
def cond(predicate: Operand, then_fn: Callable[[], Any], else_fn: Callable[[], Any]) -> Any:
    """Run one of two functions, chosen by a scalar, and give what it returns."""
    trace, flag = current_trace("graph"), _flag(predicate, "the predicate")
    with trace.scope() as first:
        if_true, tree = flatten(then_fn())
        traced = [plain(x).var for x in if_true if isinstance(x, Tensor)]
    require(if_true, "no_result", "the first branch returns nothing. End it with: return y")
    with trace.scope() as second:
        if_false = else_fn()
        others = tree.leaves(if_false) if flatten(if_false)[1] == tree else if_true
        result = _Form(list(map(_model, if_true, others)), tree)
        yields = result.match(if_false, "branch_mismatch", "other branch's result")

    def first_branch() -> list[Var]:
        made = iter(inline(trace, first.finish(traced), []))
        leaves = [x.like(next(made)) if isinstance(x, Tensor) else x for x in if_true]
        return result.match(tree.build(leaves))

    regions, captured = isolate(trace, [trace.region([], first_branch), second.finish(yields)])
    return result.build(vars_of(emit_all("if", flag, *nodes(captured), regions=regions)))
