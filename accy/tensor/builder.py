"""Building a program op by op, with axes as positions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from accy.ir import (
    AccyError,
    FormatLike,
    Math,
    Port,
    Program,
    Region,
    Tree,
    Type,
    as_format,
    as_freedoms,
    flatten,
    require,
    verify,
)
from accy.tensor import functions, indexing, loops, positional, reductions
from accy.tensor.axes import distinct, integers, numbered
from accy.tensor.named import Tensor, named, plain
from accy.tensor.positional import Ints, Node, vars_of
from accy.tensor.programs import output_names, returned
from accy.tensor.regions import copied
from accy.tracing import Trace, current_trace

P = ParamSpec("P")
R = TypeVar("R")

_STEP = "step"
_OPERAND_TYPES = (Node, Sequence[Node], Node | Sequence[Node])


def _method(function: Callable[P, R]) -> Callable[Concatenate[Builder, P], R]:
    """`function` as a method that adds all of its ops to the builder, or none."""
    signature = inspect.signature(function, eval_str=True)
    operands = [name for name, p in signature.parameters.items() if p.annotation in _OPERAND_TYPES]

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        given = signature.bind(*args, **kwargs).arguments
        _check_operands([given[name] for name in operands])
        return function(*args, **kwargs)

    def method(builder: Builder, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return builder._run(lambda: call(*args, **kwargs))

    method.__doc__ = function.__doc__
    return method


def _check_operands(operands: object) -> None:
    for x in flatten(operands)[0]:
        if not isinstance(x, Node):
            raise AccyError(
                "bad_operand",
                f"a {type(x).__name__} is not a value of a builder. Write builder.constant(x).",
            )
        current_trace("graph").check([x.var])


def _named(value: Any, *first: str) -> Any:
    """Nested values as tensors, whose axes are `first` and then numbers."""
    leaves, tree = flatten(value)
    for x in leaves:
        if isinstance(x, Node) and x.rank < len(first):
            raise AccyError("shape_mismatch", "a scalar has no first axis to step along")
    return tree.build(
        [
            named(x, (*first, *numbered(x.rank - len(first)))) if isinstance(x, Node) else x
            for x in leaves
        ]
    )


def _plain(value: Any) -> Any:
    leaves, tree = flatten(value)
    return tree.build([plain(x) if isinstance(x, Tensor) else x for x in leaves])


def _on_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _named(function(*_plain(args)))


def _scan(
    body: Callable[..., Any],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> Any:
    """As `accy.scan`. `xs` are sliced, and `ys` stacked, along their first axis."""
    axis = None if xs is None else _STEP
    arguments = _on_tensors(body), _named(init), _named(xs, _STEP)
    return _plain(loops.scan(*arguments, axis=axis, length=length, reverse=reverse))


def _iterate(body: Callable[[Any], Any], init: Any, *, max_steps: int) -> Any:
    """As `accy.iterate`."""
    return _plain(loops.iterate(_on_tensors(body), _named(init), max_steps=max_steps))


def _while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """As `accy.while_loop`."""
    return _plain(loops.while_loop(_on_tensors(test), _on_tensors(body), _named(init)))


def _cond(predicate: Node | bool, then_fn: Callable[[], Any], else_fn: Callable[[], Any]) -> Any:
    """As `accy.cond`."""
    return _plain(loops.cond(_named(predicate), _on_tensors(then_fn), _on_tensors(else_fn)))


def _custom_call(target: str, version: int, operands: Any, result_spec: Any) -> Any:
    """As `accy.custom_call`. A result is described by a spec, or by a value of its type."""
    return _plain(functions.custom_call(target, version, _named(operands), _named(result_spec)))


class Builder:
    """Builds one program. Its values take Python's operators and `accy`'s elementwise functions.

    A refused step leaves the builder as it was.
    """

    def __init__(self, name: str = "program") -> None:
        self._name = name
        self._trace = Trace("graph")
        self._inputs: list[Port] = []

    def _run(self, action: Callable[[], R]) -> R:
        def checked() -> R:
            self._trace.check([])
            return action()

        with self._trace:
            return self._trace.attempt(checked)

    def input(
        self,
        format: FormatLike,
        shape: Ints = (),
        *,
        name: str | None = None,
        axes: Sequence[str] | None = None,
    ) -> Node:
        """The next argument of the program. `axes` names the axes of its port."""

        def add() -> Node:
            require(len(self._trace.scopes) == 1, "bad_structure", "add inputs outside any body")
            type = Type(as_format(format), integers(shape, "an extent"))
            names = _axis_names(axes, type)
            var = self._trace.parameter(type)
            self._inputs.append(Port.of(name or f"x{len(self._inputs)}", var, names))
            return Node(self._trace, var)

        return self._run(add)

    def emit(
        self, name: str, /, *operands: Node, regions: Sequence[Region] = (), **attrs: Any
    ) -> list[Node]:
        """Add exactly one op of the IR, and give all of its results."""

        def add() -> list[Node]:
            _check_operands(operands)
            return positional.emit_all(name, *operands, regions=list(map(copied, regions)), **attrs)

        return self._run(add)

    def finish(
        self,
        results: Any,
        *,
        math: Math = "strict",
        axes: Sequence[Sequence[str]] | None = None,
        like: Program | None = None,
    ) -> Program:
        """The program that returns `results`, which may be nested.

        `axes` names the axes of each result. With `like`, the program has that one's name,
        freedoms, ports and nesting.
        """

        def build() -> Program:
            require(len(self._trace.scopes) == 1, "bad_structure", "finish outside any body")
            outputs, tree = returned(_named(results), "the program")
            given = [None] * len(outputs) if axes is None else axes
            require(len(given) == len(outputs), "bad_arity", "axes needs an entry for each result")
            ports = tuple(
                Port.of(name, x.var, _axis_names(names, x.type))
                for name, x, names in zip(output_names(tree), outputs, given, strict=True)
            )
            body = self._trace.scopes[0].finish(vars_of(map(plain, outputs)))
            inputs = tuple(self._inputs)
            made = Program(
                self._name, body, as_freedoms(math), inputs, ports, Tree.of(inputs), tree
            )
            program = made if like is None else replace(like, body=body)
            verify(program)
            self._trace.finish(body.yields)
            return program

        return self._run(build)

    constant = _method(positional.constant)
    full = _method(positional.full)
    iota = _method(positional.iota)
    broadcast = _method(positional.broadcast)
    broadcast_in_dim = _method(positional.broadcast_in_dim)
    reshape = _method(positional.reshape)
    transpose = _method(positional.transpose)
    slice = _method(positional.strided_slice)
    pad = _method(positional.pad)
    reverse = _method(positional.reverse)
    concatenate = _method(positional.concatenate)
    stop_gradient = _method(positional.stop_gradient)
    dynamic_slice = _method(indexing.dynamic_slice)
    dynamic_update = _method(indexing.dynamic_update)
    gather = _method(indexing.gather)
    scatter = _method(indexing.scatter)
    reduce = _method(reductions.reduce)
    cumsum = _method(reductions.cumsum)
    dot_general = _method(reductions.dot_general)
    iterate = _method(_iterate)
    scan = _method(_scan)
    while_loop = _method(_while_loop)
    cond = _method(_cond)
    custom_call = _method(_custom_call)


def _axis_names(axes: Sequence[str] | None, type: Type) -> tuple[str, ...]:
    names = numbered(type.rank) if axes is None else distinct(axes)
    require(len(names) == type.rank, "shape_mismatch", f"{list(names)} do not name each of {type}")
    return names
