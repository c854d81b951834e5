"""Branches, loops, asserts and prints. They are the kernel language's, for tiles and pointers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from accy import kernel as k
from accy import limits
from accy.ir import AccyError, Region, Var, flatten, i1, require
from accy.kernel.values import Value
from accy.tile.memory import Pointer
from accy.tile.values import Operand, Tile, as_tile
from accy.tracing import current_trace, step
from accy.tracing.trace import Scope

_SAME_FORM = "the body, and each break_if, must give a carry of the form that the loop began with"


class _Form:
    """The nesting of a carry or a result, and which of its leaves point where."""

    def __init__(self, model: object) -> None:
        self._leaves, self._tree = flatten(model)

    def fits(self, value: object) -> bool:
        """Whether `value` is nested alike. A dict's keys may come in any order."""
        return set(flatten(value)[1].paths()) == set(self._tree.paths())

    def packed(self, value: object) -> Any:
        """`value` with each pointer as its offsets."""
        leaves, tree = flatten(value)
        if self.fits(value):
            leaves, tree = self._tree.leaves(value), self._tree
        for leaf, model in zip(leaves, self._leaves, strict=False):
            if getattr(leaf, "buffer", None) is not getattr(model, "buffer", None):
                raise AccyError(
                    "carry_mismatch", f"{leaf!r} cannot stand for {model!r}: the buffer must stay"
                )
        return tree.build([x.distances() if isinstance(x, Pointer) else x for x in leaves])

    def unpacked(self, value: object) -> Any:
        pairs = zip(map(_tile, self._tree.leaves(value)), self._leaves, strict=True)
        return self._tree.build(
            [replace(model, offsets=x) if isinstance(model, Pointer) else x for x, model in pairs]
        )


def _tile(value: Value) -> Tile:
    return Tile(value.trace, value.var)


def _flag(condition: Tile | bool) -> Tile:
    flag = as_tile(condition, i1)
    if flag.shape or flag.format is not i1:
        cure = "Reduce it: p.any(), p.all()." if flag.shape else "Compare it: x != 0."
        raise AccyError("bad_type", f"the condition is {flag.type}, not a scalar i1. {cure}")
    return flag


@step
def when(condition: Tile | bool) -> AbstractContextManager[None]:
    """`with t.when(p):` runs its block only if the scalar `p` holds."""
    return k.when(_flag(condition))


@step
def cond(
    condition: Tile | bool, then_fn: Callable[[], Any], else_fn: Callable[[], Any] | None = None
) -> Any:
    """Run one of two functions, and give what it returns: nothing, a tile or a tuple."""
    forms: list[_Form] = []

    def branch(function: Callable[[], Any] | None) -> Any:
        returned = function and function()
        forms.append(_Form(returned))
        return forms[0].packed(returned)

    results = k.cond(_flag(condition), lambda: branch(then_fn), lambda: branch(else_fn))
    return forms[0].unpacked(results)


@step
def for_loop(
    lower: Tile | int, upper: Tile | int, step: Tile | int, init: Any, body: Callable[..., Any]
) -> Any:
    """Fold `body(i, carry)` over `lower`, `lower + step`... below `upper`.

    A carry is a tile, a pointer, a tuple of them, or None. A Python number is i32, f32 or i1.
    """
    current_trace("tile")
    form = _Form(init)

    def trip(counter: Value, carry: Any) -> Any:
        return form.packed(body(_tile(counter), form.unpacked(carry)))

    return form.unpacked(k.for_loop(lower, upper, step, form.packed(init), trip))


@step
def while_loop(test: Callable[[Any], Tile], body: Callable[[Any], Any], init: Any = None) -> Any:
    """Replace the carry by `body(carry)` for as long as the scalar `test(carry)` holds."""
    current_trace("tile")
    form = _Form(init)
    results = k.while_loop(
        lambda carry: _flag(test(form.unpacked(carry))),
        lambda carry: form.packed(body(form.unpacked(carry))),
        form.packed(init),
    )
    return form.unpacked(results)


@dataclass
class _Trip:
    """The body of a `loop` while it is traced. Each exit has its place among the body's ops."""

    scope: Scope
    state: Callable[[bool, Any], list[Var]]
    exits: list[tuple[int, Tile, list[Var]]] = field(default_factory=list)


_TRIP: ContextVar[_Trip | None] = ContextVar("trip", default=None)


@step
def loop(body: Callable[[Any], Any], init: Any = None) -> Any:
    """Replace the carry by `body(carry)` until the body's `break_if` gives the loop's result."""
    trace = current_trace("tile")

    def trip(before: tuple[Tile, Any]) -> tuple[Tile, Any]:
        form = _Form(before)
        models = flatten(form.packed(before))[0]

        def state(goes_on: bool, carry: Any) -> list[Var]:
            require(form.fits((goes_on, carry)), "carry_mismatch", _SAME_FORM)
            pairs = zip(flatten(form.packed((goes_on, carry)))[0], models, strict=True)
            return [x.var if isinstance(x, Tile) else model.full(x).var for x, model in pairs]

        traced = _Trip(trace.scopes[-1], state)
        outer = _TRIP.set(traced)
        try:
            after = state(True, body(before[1]))
        finally:
            _TRIP.reset(outer)
        require(traced.exits, "endless_loop", "this loop never ends. Call t.break_if in its body.")
        # What follows an exit becomes the other side of its branch.
        limits.check("levels of nesting", len(trace.scopes) - 1 + len(traced.exits), limits.NESTING)
        for place, condition, result in reversed(traced.exits):
            ops = traced.scope.ops
            sides = Region((), (), tuple(result)), Region((), tuple(ops[place:]), tuple(after))
            del ops[place:]
            after = list(trace.emit("if", condition.var, regions=sides))
        built: tuple[Tile, Any] = form.unpacked(
            flatten(before)[1].build([Tile(trace, var) for var in after])
        )
        return built

    return while_loop(lambda state: state[0], trip, (True, init))[1]


@step
def break_if(condition: Tile | bool, result: Any = None) -> None:
    """End the enclosing `loop` here if the scalar `condition` holds. It then gives `result`."""
    traced = _TRIP.get()
    if traced is None or traced.scope is not current_trace("tile").scopes[-1]:
        raise AccyError(
            "stray_break", "break_if must stand directly in the body of a t.loop, in no branch"
        )
    flag, state = _flag(condition), traced.state(False, result)
    flag.trace.check([flag.var, *state])
    traced.exits.append((len(traced.scope.ops), flag, state))


@step
def assert_(condition: Tile | bool, message: str = "assertion failed") -> None:
    """Fail the launch with an `assertion` error unless every element of `condition` is true."""
    flags = as_tile(condition, i1)
    k.assert_(flags.reduce("and") if flags.shape and flags.format is i1 else flags, message)


@step
def print(text: str, *values: Operand) -> None:
    """Print a line from each block, with a value in place of each `{}`. A tile prints flat."""
    require(isinstance(text, str), "bad_operand", 'the text comes first: t.print("x = {}", x)')
    tiles, pieces = [as_tile(value) for value in values], text.split("{}")
    require(len(pieces) == len(tiles) + 1, "bad_arity", "it needs one {} for each value")
    limits.check("printed elements", sum(tile.type.size for tile in tiles), limits.PRINTED_VALUES)
    slots = [f"[{', '.join(['{}'] * tile.type.size)}]" if tile.shape else "{}" for tile in tiles]
    line = "".join(itertools.chain(*zip(pieces, [*slots, ""], strict=True)))
    k.print(line, *(element for tile in tiles for element in _elements(tile)))


def _elements(tile: Tile) -> Sequence[Tile]:
    if not tile.shape:
        return [tile]
    return [tile.extract(at, [1] * len(at)).reshape() for at in np.ndindex(tile.shape)]
