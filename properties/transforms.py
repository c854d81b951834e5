"""`jvp`, `grad` and `vmap` of whole programs, kept beside the programs that they came from."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import accy
from accy.ir import Array, Port, Program, Type, flatten, require
from accy.tensor import as_function

Name: TypeAlias = Literal["jvp", "grad", "vmap"]
_Function: TypeAlias = Callable[..., list[Any]]


@dataclass(frozen=True)
class Transform:
    """`fixed` names the inputs that do not move, or that a batch of `size` members shares."""

    name: Name
    fixed: tuple[str, ...] = ()
    size: int = 1


@dataclass(frozen=True, eq=False)
class Derivation:
    """A source and its transform. The inputs of `program` start with those of the source.

    - `jvp` adds a tangent for each input that varies. It gives the outputs, then their tangents.
    - `grad` adds a weight for each float output. It gives the gradient of their weighted sum in
      each input that varies.
    - `vmap` gives each input that varies, and each output, a new first axis.
    """

    source: Program
    transform: Transform

    @property
    def varying(self) -> list[int]:
        """The positions of the inputs that move, or are batched."""
        return [
            position
            for position, port in enumerate(self.source.inputs)
            if port.name not in self.transform.fixed
            if port.format.is_float or self.transform.name == "vmap"
        ]

    @property
    def float_outputs(self) -> list[int]:
        return [i for i, port in enumerate(self.source.outputs) if port.format.is_float]

    @property
    def output_types(self) -> list[Type]:
        """What `program` must give."""
        inputs, outputs = (
            [Type(port.format, port.shape) for port in ports]
            for ports in (self.source.inputs, self.source.outputs)
        )
        match self.transform.name:
            case "jvp":
                return [*outputs, *(outputs[position] for position in self.float_outputs)]
            case "grad":
                return [inputs[position] for position in self.varying]
            case "vmap":
                return [Type(each.format, (self.transform.size, *each.shape)) for each in outputs]

    @property
    def is_defined(self) -> bool:
        """Whether there is anything to transform, and a rule for it."""
        name = self.transform.name
        if name == "grad" and any(op.name == "while" for op in self.source.body.walk()):
            return False
        return bool(self.varying and (self.float_outputs or name == "vmap"))

    @functools.cached_property
    def program(self) -> Program:
        source, name = self.source, self.transform.name
        require(self.is_defined, "not_differentiable", f"{name} does not apply to {source.name}")
        nested = as_function(source)

        def flat(*xs: Any) -> list[Any]:
            return flatten(nested(*source.arguments.build(xs)))[0]

        function, ports = _RULES[name](self, flat)
        traced = accy.trace(function, *ports, math=source.math)
        return Program.of(f"{name}_{source.name}", traced.body, source.math)

    def source_inputs(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        """From those of `program`, or of one derived from it. A batch gives its first member."""
        pairs = zip(arrays, self.source.inputs, strict=False)
        return tuple(x.ravel()[: math.prod(port.shape)].reshape(port.shape) for x, port in pairs)


def _jvp(derivation: Derivation, function: _Function) -> tuple[_Function, list[Port]]:
    inputs, varying = derivation.source.inputs, derivation.varying

    def pushed(*xs: Any) -> list[Any]:
        given = dict(zip(varying, xs[len(inputs) :], strict=True))
        directions = tuple(map(given.get, range(len(inputs))))
        ys, tangents = accy.jvp(function, xs[: len(inputs)], directions)
        return [*ys, *(tangents[position] for position in derivation.float_outputs)]

    return pushed, [*inputs, *(inputs[position] for position in varying)]


def _grad(derivation: Derivation, function: _Function) -> tuple[_Function, list[Port]]:
    inputs, outputs = derivation.source.inputs, derivation.source.outputs
    weighted = derivation.float_outputs
    formats = {outputs[position].format for position in weighted}
    common = formats.pop() if len(formats) == 1 else accy.f64

    def loss(*xs: Any) -> Any:
        ys = function(*xs[: len(inputs)])
        pairs = zip(weighted, xs[len(inputs) :], strict=True)
        return functools.reduce(operator.add, [(ys[i] * w).sum().astype(common) for i, w in pairs])

    return accy.grad(loss, derivation.varying), [*inputs, *(outputs[i] for i in weighted)]


def _vmap(derivation: Derivation, function: _Function) -> tuple[_Function, list[Port]]:
    ports, size = list(derivation.source.inputs), derivation.transform.size
    for position in derivation.varying:
        port = ports[position]
        ports[position] = replace(
            port, axis_names=("batch", *port.axis_names), shape=(size, *port.shape)
        )
    return accy.vmap(function, "batch"), ports


_RULES = {"jvp": _jvp, "grad": _grad, "vmap": _vmap}
