"""Branches and loops, and the statements that check and print."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accy.ir import AccyError, Region, Tree, Type, Var, f32, flatten, i1, i32
from accy.kernel.carries import Carries
from accy.kernel.jumps import refuse_jump
from accy.kernel.values import Operand, Value, as_value, index_format, perform
from accy.tracing import Trace, as_number, common_format, current_trace, step, user_source

_NOTHING = Region((), (), ())


def _build(trace: Trace, tree: Tree, vars: Sequence[Var]) -> Any:
    return tree.build([Value(trace, var) for var in vars])


def _returned(tree: Tree, returned: object, count: int, what: str) -> list[Any]:
    """The leaves of what a user's function returned, which must have the form of `tree`."""
    if returned is None and count:
        raise AccyError("missing_yield", f"{what} returns nothing, but must return a value")
    found = len(flatten(returned)[0])
    if found != count:
        raise AccyError("carry_mismatch", f"{what} returns {found} values, but must return {count}")
    return tree.leaves(returned, f"what {what} returns") if count else []


def _typed(leaves: Sequence[Operand], models: Sequence[Type]) -> list[Var]:
    """`leaves` as SSA values; a number takes the type of its model."""
    pairs = zip(leaves, models, strict=True)
    return [(x if isinstance(x, Value) else as_value(x, m.format, m.shape)).var for x, m in pairs]


@contextmanager
def _block() -> Iterator[Trace]:
    """A `with` statement of the language: as for a `step`, it adds all of its ops or none."""
    trace = step(current_trace)("kernel")
    source, mark = user_source() if trace.by_user else None, trace.mark()
    try:
        refuse_jump(source)
        yield trace
    except AccyError as error:
        trace.undo(mark)
        raise error.at(source) from None


def _flag(trace: Trace, predicate: Value | bool) -> Var:
    flag = as_value(predicate, i1)
    trace.check([flag.var])
    if flag.type != Type(i1):
        cure = "Use select, or a mask." if flag.shape else "Compare it: x != 0."
        raise AccyError("bad_type", f"the condition is {flag.type}, not a scalar i1. {cure}")
    return flag.var


@contextmanager
def when(predicate: Value | bool) -> Iterator[None]:
    """Run the block only where `predicate` holds. Its values cannot be used afterwards."""
    with _block() as trace:
        flag = _flag(trace, predicate)
        with trace.scope() as scope:
            yield
        trace.emit("if", flag, regions=(scope.finish(), _NOTHING))


@step
def cond(
    predicate: Value | bool, then_fn: Callable[[], Any], else_fn: Callable[[], Any] | None = None
) -> Any:
    """Run one of two functions, and give what it returns: nothing, a value or a tuple."""
    trace = current_trace("kernel")
    flag = _flag(trace, predicate)
    with trace.scope() as first:
        if_true, tree = flatten(then_fn())
        trace.check([x.var for x in if_true if isinstance(x, Value)])
    with trace.scope() as second:
        if_false = _returned(tree, else_fn and else_fn(), len(if_true), "the second branch")
        trace.check([x.var for x in if_false if isinstance(x, Value)])
    # A number takes the type of the other branch's value, so its constant is made out here.
    models = [_model(a, b) for a, b in zip(if_true, if_false, strict=True)]
    regions = first.finish(_typed(if_true, models)), second.finish(_typed(if_false, models))
    return _build(trace, tree, trace.emit("if", flag, regions=regions))


def _model(*operands: Operand) -> Type:
    traced = [x.type for x in operands if isinstance(x, Value)]
    return traced[0] if traced else Type(common_format(operands))


def _following(carries: Carries, returned: object) -> list[Var]:
    """The next trip's carries, from what a loop's body returned."""
    leaves = _returned(carries.tree, returned, len(carries.leaves), "the body")
    yields = _typed(leaves, carries.settled())
    carries.trace.check(yields)
    return yields


@step
def for_loop(
    lower: Value | int,
    upper: Value | int,
    step: Value | int,
    init: Any,
    body: Callable[[Value, Any], Any],
) -> Any:
    """Fold `body(i, carry)` over `lower`, `lower + step`... below `upper`. The counter never wraps.

    A carry is a value, a tuple of them, or None. A Python number in `init` takes the format of
    the value beside which it is first used, and otherwise is i32, f32 or i1.
    """
    trace = current_trace("kernel")
    bounds = _bounds(trace, lower, upper, step)
    carries = Carries(trace, init)
    with trace.scope() as trip:
        counter = trace.parameter(bounds[0].type)
        yields = _following(carries, body(Value(trace, counter), carries.enter(trip)))
    region = carries.finish(trip, yields, counter)
    results = trace.emit("for", *bounds, *carries.initial(), regions=[region])
    return _build(trace, carries.tree, results)


@contextmanager
def loop(lower: Value | int, upper: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`with k.loop(0, n) as i:` is `for_loop` with nothing carried."""
    with _block() as trace:
        bounds = _bounds(trace, lower, upper, step)
        with trace.scope() as scope:
            yield Value(trace, trace.parameter(bounds[0].type))
        trace.emit("for", *bounds, regions=[scope.finish()])


def _bounds(trace: Trace, *bounds: Value | int) -> list[Var]:
    """The counter takes the format of a traced bound, or else i32, or i64 where that is needed."""
    traced = [bound for bound in bounds if isinstance(bound, Value)]
    format = traced[0].format if traced else index_format(bounds)
    if not format.is_integer or any(bound.shape for bound in traced):
        raise AccyError("bad_type", "for: the bounds and the step must be scalar integers")
    stride = bounds[2]
    if isinstance(stride, Value):
        known = trace.constant(stride.var)
        stride = known.array.item() if known else 1
    if as_number(stride) <= 0:
        raise AccyError("bad_step", f"the step is {stride}; it must be at least 1")
    return [as_value(bound, format).var for bound in bounds]


@step
def while_loop(test: Callable[[Any], Value], body: Callable[[Any], Any], init: Any = None) -> Any:
    """Replace the carry by `body(carry)` for as long as `test(carry)` holds."""
    trace = current_trace("kernel")
    carries = Carries(trace, init)
    with trace.scope() as check:
        flag = _flag(trace, *_returned(Tree(), test(carries.enter(check)), 1, "the test"))
    with trace.scope() as trip:
        yields = _following(carries, body(carries.enter(trip)))
    regions = carries.finish(check, [flag]), carries.finish(trip, yields)
    return _build(trace, carries.tree, trace.emit("while", *carries.initial(), regions=regions))


@step
def assert_(condition: Value | bool, message: str = "assertion failed") -> None:
    """Stop the launch with an `assertion` error where `condition` is false."""
    perform("assert", as_value(condition, i1), message=message)


@step
def print(text: str, *values: Operand) -> None:
    """Print a line from each thread, with a value in place of each `{}`."""
    if not isinstance(text, str):
        raise AccyError("bad_operand", 'the text comes first, as in k.print("x = {}", x)')
    perform("print", *map(_printable, values), pieces=tuple(text.split("{}")))


def _printable(operand: Operand) -> Value:
    value = as_value(operand)
    if value.format is i1:
        return value.astype(i32)
    return value.astype(f32) if value.format.is_narrow else value
