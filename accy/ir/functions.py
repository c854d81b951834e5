"""Whole functions: a `Program` on tensors, and a `Kernel` or a `TileRecord` on buffers."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, TypeAlias

from accy.ir.formats import Format
from accy.ir.freedoms import Freedoms, Math, as_freedoms
from accy.ir.nodes import Dialect, Region, Var
from accy.ir.printer import print_function
from accy.ir.trees import Tree
from accy.ir.types import Shape

Dim3: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Port:
    """An input or output of a program."""

    name: str
    format: Format
    axis_names: tuple[str, ...]
    shape: Shape

    @staticmethod
    def of(name: str, var: Var, axis_names: Sequence[str] | None = None) -> Port:
        """The port for `var`. Axes that have no names are called "0", "1" and so on."""
        names = map(str, range(len(var.shape))) if axis_names is None else axis_names
        return Port(name, var.format, tuple(names), var.shape)

    @property
    def axes(self) -> dict[str, int]:
        return dict(zip(self.axis_names, self.shape, strict=True))

    def __str__(self) -> str:
        axes = ", ".join(f"{name}={extent}" for name, extent in self.axes.items())
        return f"{self.name}: {self.format}[{axes}]"


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A named region with the freedoms granted to it. Functions compare by fingerprint."""

    dialect: ClassVar[Dialect]
    name: str
    body: Region
    math: Freedoms

    def header(self) -> dict[str, Any]:
        """What the text form holds beside the body."""
        return {"name": self.name, "math": tuple(sorted(self.math))}

    def _identity(self) -> dict[str, Any]:
        return self.header()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the meaning, the same in every process. Source lines do not count."""
        text = print_function(self.dialect, self._identity(), self.body, sources=False)
        return hashlib.sha256(text.encode()).hexdigest()

    def with_math(self, math: Math) -> Self:
        return replace(self, math=as_freedoms(math))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __str__(self) -> str:
        return print_function(self.dialect, self.header(), self.body)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {self.fingerprint[:12]}>"


@dataclass(frozen=True, eq=False, repr=False)
class Program(Function):
    """A graph, with the names, axes and nesting of its arguments and results."""

    dialect = "graph"
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    arguments: Tree
    results: Tree
    # The StableHLO that it was imported from. `replace` drops it, since an edit makes it stale.
    original: str = field(default="", init=False)
    # The same for the PyTorch function, as a `TorchFunction`. No file holds it.
    torch_function: Any = field(default=None, init=False)

    def with_original(self, text: str = "", torch_function: Any = None) -> Self:
        copy = replace(self)
        object.__setattr__(copy, "original", text)
        object.__setattr__(copy, "torch_function", torch_function)
        return copy

    def with_math(self, math: Math) -> Self:
        return super().with_math(math).with_original(self.original, self.torch_function)

    @staticmethod
    def of(name: str, body: Region, math: Math = "strict") -> Program:
        """A program that takes the region's parameters, and returns a tuple of its yields."""
        inputs = tuple(Port.of(f"x{i}", var) for i, var in enumerate(body.params))
        outputs = tuple(Port.of(f"y{i}", var) for i, var in enumerate(body.yields))
        trees = Tree.of(body.params), Tree.of(body.yields)
        return Program(name, body, as_freedoms(math), inputs, outputs, *trees)

    def header(self) -> dict[str, Any]:
        return {
            **super().header(),
            "inputs": tuple((port.name, *port.axis_names) for port in self.inputs),
            "outputs": tuple((port.name, *port.axis_names) for port in self.outputs),
            "arguments": self.arguments.build(range(len(self.inputs))),
            "results": self.results.build(range(len(self.outputs))),
        }

    def _identity(self) -> dict[str, Any]:
        # Renaming a Python function or its parameters does not make it another program.
        axes = {
            "inputs": tuple(port.axis_names for port in self.inputs),
            "outputs": tuple(port.axis_names for port in self.outputs),
        }
        return {**self.header(), "name": "", **axes}


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Function):
    """The work of one thread. `grid` and `block` are defaults that a launch may override."""

    dialect: ClassVar[Dialect] = "kernel"
    param_names: tuple[str, ...]
    grid: Dim3 | None = None
    block: Dim3 | None = None

    def header(self) -> dict[str, Any]:
        launch = {"params": self.param_names, "grid": self.grid, "block": self.block}
        return {**super().header(), **launch}

    def _identity(self) -> dict[str, Any]:
        return {**self.header(), "params": ()}

    @property
    def required_block(self) -> Dim3 | None:
        """The block of every launch, if no launch can override it."""
        return None

    @cached_property
    def measured(self) -> tuple[int, ...]:
        """The positions of the parameters whose lengths it asks for."""
        asked = {op.operands[0] for op in self.body.walk() if op.name == "length"}
        return tuple(position for position, var in enumerate(self.body.params) if var in asked)


@dataclass(frozen=True, eq=False, repr=False)
class TileRecord(Kernel):
    """The work of one block, on tiles. How many threads do it is up to what lowers it."""

    dialect = "tile"
