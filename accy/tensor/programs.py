"""Tracing a Python function into a `Program`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from accy import limits
from accy.ir import AccyError, Math, Port, Program, Tree, as_freedoms, flatten, verify
from accy.ir.trees import Key
from accy.tensor.axes import Spec
from accy.tensor.named import Tensor, as_tensor, conformed, named
from accy.tensor.positional import vars_of
from accy.tensor.regions import run
from accy.tracing import Trace, prune, step


@step
def trace(fn: Callable[..., Any], *specs: Any, math: Math = "strict") -> Program:
    """The program that `fn` computes from arguments of `specs`, which may be nested."""
    leaves, arguments = flatten(specs)
    names = input_names(fn, arguments)
    with Trace("graph") as recording:
        inputs = [
            Tensor(recording, recording.parameter(spec.type), spec.axis_names)
            for spec in map(_as_spec, leaves, names)
        ]
        outputs, results = returned(fn(*arguments.build(inputs)), "the function")
        body = recording.finish(vars_of(outputs))
    program = Program(
        name=program_name(fn),
        body=body,
        math=as_freedoms(math),
        inputs=_ports(names, inputs),
        outputs=_ports(output_names(results), outputs),
        arguments=arguments,
        results=results,
    )
    program = prune(program)
    verify(program)
    return program


def as_function(program: Program) -> Callable[..., Any]:
    """A function that adds the ops of `program` to a trace, so that it can be transformed."""

    @step
    def function(*args: Any) -> Any:
        pairs = zip(program.arguments.leaves(args, "the arguments"), program.inputs, strict=True)
        inputs = [
            conformed(x, _as_spec(port, port.name), "bad_argument", f"argument {port.name!r}")
            for x, port in pairs
        ]
        results = zip(run(program.body, inputs), program.outputs, strict=True)
        return program.results.build([named(x, port.axis_names) for x, port in results])

    function.__name__ = program.name
    return function


def returned(value: object, function: str) -> tuple[list[Tensor], Tree]:
    """The tensors that a user's function returned, and how they nest."""
    leaves, tree = flatten(value)
    if not leaves:
        raise AccyError("no_result", f"{function} returns nothing. End it with: return y")
    return [as_tensor(leaf) for leaf in leaves], tree


def program_name(fn: Callable[..., Any]) -> str:
    name = getattr(fn, "__name__", "").strip("<>") or "program"
    return name[: limits.NAME_LENGTH]


def output_names(results: Tree) -> list[str]:
    return _dotted(("result", *path) for path in results.paths())


def _as_spec(leaf: object, name: str) -> Spec:
    if isinstance(leaf, Tensor):
        return leaf.spec
    if isinstance(leaf, Port):
        return Spec(leaf.format, leaf.axis_names, leaf.shape)
    if not isinstance(leaf, Spec):
        raise AccyError(
            "bad_spec",
            f"argument {name!r} is a {type(leaf).__name__}. "
            "Describe it: accy.spec(accy.f32, row=4, col=8).",
        )
    return leaf


def _ports(names: Sequence[str], tensors: Sequence[Tensor]) -> tuple[Port, ...]:
    pairs = zip(names, tensors, strict=True)
    return tuple(Port(name, x.format, x.axis_names, x.shape) for name, x in pairs)


def input_names(fn: Callable[..., Any], arguments: Tree) -> list[str]:
    if not callable(fn):
        raise AccyError("bad_operand", f"a {type(fn).__name__} is not a function")
    signature = inspect.signature(fn)
    try:
        bound = signature.bind(*arguments.keys).arguments
    except TypeError as error:
        raise AccyError(
            "bad_arity", f"{len(arguments.keys)} arguments do not fit {signature}: {error}"
        ) from None
    stems: dict[Key, tuple[Key, ...]] = {}
    for name, taken in bound.items():
        if isinstance(taken, tuple):
            stems.update({position: (name, i) for i, position in enumerate(taken)})
        else:
            stems[taken] = (name,)
    return _dotted((*stems[first], *rest) for first, *rest in arguments.paths())


def _dotted(paths: Iterable[Sequence[Key]]) -> list[str]:
    """A name for each path. Keys such as 1 and "1" would share one, so the later gains primes."""
    names: dict[str, None] = {}
    for path in paths:
        primed = (".".join(map(str, path)) + "'" * count for count in itertools.count())
        names[next(name for name in primed if name not in names)] = None
    return list(names)
