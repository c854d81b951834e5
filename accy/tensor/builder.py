"""Building a program op by op, with axes as positions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from accy.host.float_mode import in_default_mode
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
from accy.tensor import control, indexing, positional, reductions
from accy.tensor.axes import distinct, integers, numbered
from accy.tensor.named import plain
from accy.tensor.positional import Ints, Node, vars_of
from accy.tensor.programs import output_names, returned
from accy.tensor.regions import copied
from accy.tracing import Trace, current_trace

P = ParamSpec("P")
R = TypeVar("R")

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

    # So that `help` shows the function's own name, parameters and docstring.
    owner = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    shown = signature.replace(parameters=[owner, *signature.parameters.values()])
    functools.update_wrapper(method, function)
    vars(method)["__signature__"] = shown
    return method


def _check_operands(operands: object) -> None:
    for x in flatten(operands)[0]:
        if not isinstance(x, Node):
            raise AccyError(
                "bad_operand",
                f"a {type(x).__name__} is not a value of a builder. Write builder.constant(x).",
            )
        current_trace("graph").check([x.var])


class Builder:
    """Builds one program. Its values take Python's operators and `accy`'s elementwise functions.

    A refused step leaves the builder as it was.
    """

    def __init__(self, name: str = "program") -> None:
        self._name = name
        self._trace = Trace("graph")
        self._inputs: list[Port] = []

    @in_default_mode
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
            require(len(self._trace.scopes) == 1, "bad_structure", "call finish outside any body")
            outputs, tree = returned(control.as_tensors(results), "the program")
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
    iterate = _method(control.iterate)
    scan = _method(control.scan)
    while_loop = _method(control.while_loop)
    cond = _method(control.cond)
    custom_call = _method(control.custom_call)


def _axis_names(axes: Sequence[str] | None, type: Type) -> tuple[str, ...]:
    names = numbered(type.rank) if axes is None else distinct(axes)
    require(len(names) == type.rank, "shape_mismatch", f"{list(names)} do not name each of {type}")
    return names
