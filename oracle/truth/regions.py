"""Walking a graph, for any kind of value: enclosures and dual numbers share it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import call, itemgetter
from typing import TypeVar

import numpy as np

from accy.ir import AccyError, Array, Op, Program, Region, Var

V = TypeVar("V")

# A `while` that makes more trips than this is taken to be endless.
MAX_TRIPS = 1 << 16


def run(region: Region, arguments: Sequence[V], apply: Callable[..., V | Sequence[V]]) -> list[V]:
    """The region's yields. A value is dropped after its last use, so long graphs stay small."""
    values = dict(zip(region.params, arguments, strict=True))
    last_use = {var: op for op in region.ops for var in op.operands}
    kept = set(region.yields)
    for op in region.ops:
        found = apply(op, *(values[var] for var in op.operands))
        results = found if isinstance(found, Sequence) else [found]
        values.update(zip(op.results, results, strict=True))
        for var in set(op.operands) - kept:
            if last_use[var] is op:
                del values[var]
    return [values[var] for var in region.yields]


def scan(
    op: Op,
    operands: Sequence[V],
    body: Callable[[Sequence[V]], list[V]],
    moved: Callable[..., V],
    empty: Callable[[Var], V],
) -> list[V]:
    """`moved(f, *values)` rearranges values as `f` does arrays. `empty` stacks no values at all."""
    carries, sliced = op.attrs["carries"], op.attrs["sliced"]
    state, xs, whole = operands[:carries], operands[carries:][:sliced], operands[carries + sliced :]
    direction = -1 if op.attrs["reverse"] else 1
    rows = []
    for position in range(op.attrs["length"])[::direction]:
        yields = body([*state, *(moved(itemgetter((position, ...)), x) for x in xs), *whole])
        state = yields[:carries]
        rows.append(yields[carries:])
    if not rows:
        return [*state, *map(empty, op.results[carries:])]
    columns = zip(*rows[::direction], strict=True)
    return [*state, *(moved(lambda *slices: np.stack(slices), *column) for column in columns)]


def scan_arrays(
    op: Op, operands: Sequence[Array], body: Callable[[Sequence[Array]], list[Array]]
) -> list[Array]:
    return scan(op, operands, body, call, lambda var: np.zeros(var.shape, var.format.dtype))


def endless(op: Op) -> AccyError:
    return AccyError("timeout", f"a while loop has not ended after {MAX_TRIPS:,} trips", op.source)


def check_count(program: Program, inputs: Sequence[object]) -> None:
    if len(inputs) != len(program.inputs):
        raise AccyError(
            "bad_arity", f"{program.name} takes {len(program.inputs)} inputs, not {len(inputs)}"
        )


def check_inputs(program: Program, inputs: Sequence[Array]) -> None:
    check_count(program, inputs)
    for port, x in zip(program.inputs, inputs, strict=True):
        if x.dtype != port.format.dtype or x.shape != port.shape:
            kind = "shape_mismatch" if x.dtype == port.format.dtype else "format_mismatch"
            raise AccyError(kind, f"the input for {port} is {x.dtype}{list(x.shape)}")
