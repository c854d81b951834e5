"""Where an element of a program's output comes from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from accy.ir import ELEMENTWISE, Array, Op, Program, Region, Shape, Tree, Var, other_axes, reachable
from accy.tracing import prune
from oracle.truth.stepwise import values_in
from reports.model import Cell

Index: TypeAlias = tuple[int, ...]


def cone(program: Program, output: int) -> list[Op]:
    """The ops that an output depends on, in order."""
    needed = {program.body.yields[output]}
    ops = []
    for op in reversed(program.body.ops):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            ops.append(op)
    return ops[::-1]


def part(program: Program, output: int) -> Program:
    """The program of that one output, with all the same inputs."""
    body = Region(program.body.params, tuple(cone(program, output)), (program.body.yields[output],))
    return Program.of(program.name, body, program.math)


def selection(program: Program, outputs: Sequence[int]) -> Program:
    """The program of those outputs, under their own names."""
    yields = tuple(program.body.yields[at] for at in outputs)
    ports = tuple(program.outputs[at] for at in outputs)
    body = replace(program.body, yields=yields)
    return prune(replace(program, body=body, outputs=ports, results=Tree.of(yields)))


def loop_controls(body: Region) -> set[Var]:
    """The values that may decide how many trips some loop makes, other than through memory."""
    sources: dict[Var, tuple[Var, ...]] = {}
    bounds: list[Var] = []
    for op in body.walk():
        yields = [var for region in op.regions for var in region.yields]
        params = [var for region in op.regions for var in region.params]
        sources.update(dict.fromkeys((*op.results, *params), (*op.operands, *yields)))
        if op.name == "for":
            sources[params[0]] = op.operands[:3]
            bounds += op.operands[:3]
        elif op.name == "while":
            bounds += op.regions[0].yields
    return reachable(bounds, sources.get)


def cell(op: Op) -> Cell:
    """An op's place in the coverage matrix."""
    if op.name in ("convert", "bitcast"):
        name = f"{op.name} to {op.attrs['to']}{' saturating' * op.attrs.get('saturate', False)}"
    else:
        name = f"reduce by {op.attrs['op']}" if op.name == "reduce" else op.name
    typed = op.operands[-1:] if op.name in ELEMENTWISE else op.operands[:1]
    format = next((var.format.name for var in (*typed, *op.results)), "")
    return Cell(name, format, op.attrs.get("rounding", "nearest_even"))


def origins(
    program: Program, inputs: Sequence[Array], output: int, index: Index
) -> dict[Var, tuple[Index, bool]]:
    """An element of each value that this one depends on, and whether it may depend on others."""
    found = {program.body.yields[output]: (index, False)}
    values = functools.cache(lambda: values_in(part(program, output), inputs))
    for op in reversed(program.body.ops):
        for result in filter(found.__contains__, op.results):
            at, among_others = found[result]
            steps = _step_back(op, at, lambda var: values()[var])
            for operand, (there, is_all) in zip(op.operands, steps, strict=True):
                if 0 not in operand.shape:
                    first, repeats = found.get(operand, (there, False))
                    found[operand] = first, repeats or among_others or not is_all or first != there
    return found


def reindex(index: Index, shape: Shape, to: Shape) -> Index:
    """The place of the same element after a reshape."""
    return tuple(map(int, np.unravel_index(np.ravel_multi_index(index, shape) if shape else 0, to)))


def _step_back(op: Op, at: Index, value: Callable[[Var], Array]) -> Iterator[tuple[Index, bool]]:
    """For each operand, an element that the result's reads, and whether it is the only one."""
    attrs = op.attrs
    for position, operand in enumerate(op.operands):
        rank = len(operand.shape)
        match op.name:
            case name if name in ELEMENTWISE or name in ("stop_gradient", "iterate"):
                yield at, True
            case "broadcast":
                yield tuple(at[axis] for axis in attrs["axes"]), True
            case "transpose":
                yield tuple(at[attrs["order"].index(axis)] for axis in range(rank)), True
            case "reshape":
                yield reindex(at, op.result.shape, operand.shape), True
            case "slice":
                moves = zip(attrs["starts"], attrs["steps"], at, strict=True)
                yield tuple(start + step * i for start, step, i in moves), True
            case "reduce" if position == 0:
                kept = dict(zip(other_axes(rank, attrs["axes"]), at, strict=True))
                window = tuple(kept.get(axis, slice(None)) for axis in range(rank))
                oddest = iter(_most_suspect(np.asarray(value(operand)[window])))
                yield tuple(i if isinstance(i, int) else next(oddest) for i in window), False
            case "dot":
                *batch, row, column = at
                left, right = (value(var)[tuple(batch)] for var in op.operands)
                _, term = _most_suspect(np.stack([left[row], right[:, column]]))
                yield (*batch, *((row, term), (term, column))[position]), False
            case "cumsum":
                yield at, False
            case _:
                yield (0,) * rank, rank == 0


def _most_suspect(terms: Array) -> Index:
    """The term that most likely matters: the first NaN, or else infinity, or else the first."""
    if not terms.size:
        return (0,) * terms.ndim
    with np.errstate(invalid="ignore"):
        wide = terms.astype(np.float64)
    oddness = 2 * np.isnan(wide) + np.isinf(wide)
    return tuple(map(int, np.unravel_index(oddness.argmax(), terms.shape)))
