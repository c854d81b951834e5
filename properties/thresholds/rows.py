"""A row of the suite's tables: a function that builds a program, its extents, and where it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import accy
from accy.ir import Format, Program, as_target, f32
from accy.ir.graph_ops import Combiner, identity
from accy.tensor.positional import Node
from properties import values
from properties.cases import Devices

ALL, CPU, GPU = Devices(), Devices(("cpu",)), Devices(("interp", "emu"))
LARGE = Devices(("cpu", "emu"), is_large=True)
LARGE_CPU, LARGE_GPU = Devices(("cpu",), is_large=True), Devices(("emu",), is_large=True)
# Any machine runs these, so they reach what the default targets may lack.
SM_75 = Devices(("emu",), as_target("sm_75"))
AVX512 = Devices(("interp",), as_target("avx512bf16"))
NEON = Devices(("interp",), as_target("neon"))


class Builder(accy.Builder):
    """With short names for what most rows do."""

    def x(self, *shape: int, format: Format = f32) -> Node:
        return self.input(format, shape)

    def weights(self, *shape: int, format: Format = f32) -> Node:
        """A constant of small integers."""
        rng, count = np.random.default_rng(shape), int(np.prod(shape))
        return self.constant(values.small_integers(rng, format, count).reshape(shape))

    def swap(self, x: Node) -> Node:
        return self.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))

    def matmul(self, a: Node, b: Node, accumulate: Format | None = None) -> Node:
        contracting, batch = ((a.rank - 1,), (b.rank - 2,)), (range(a.rank - 2),) * 2
        return self.dot_general(a, b, contracting, batch, accumulate=accumulate)

    def total(self, x: Node, *axes: int, op: Combiner = "add") -> Node:
        return self.reduce(x, op, identity(op, x.format), axes)

    def across(self, x: Node, *axes: int, op: Combiner = "add") -> Node:
        """A reduction of `x`, repeated to the shape of `x`."""
        kept = [axis for axis in range(x.rank) if axis not in axes]
        return self.broadcast_in_dim(self.total(x, *axes, op=op), x.shape, kept)


@dataclass(frozen=True)
class Row:
    build: Callable[..., Any]
    extents: tuple[int, ...]
    options: Mapping[str, object]
    math: str
    devices: Devices

    def __str__(self) -> str:
        options = (f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}({', '.join([*map(str, self.extents), *options])})"

    @property
    def name(self) -> str:
        return self.build.__name__.lstrip("_")

    def program(self) -> Program:
        builder = Builder(self.name)
        results = self.build(builder, *self.extents, **self.options)
        return builder.finish(results, math=self.math)


def row(
    build: Callable[..., Any], on: Devices, *extents: int, math: str = "strict", **options: object
) -> Row:
    """`build` takes a builder, the extents and the options. It must work for nearby extents too."""
    return Row(build, extents, options, math, on)
