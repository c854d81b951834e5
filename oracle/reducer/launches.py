"""Reductions specific to a launch: fewer threads, fewer parameters and shorter buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from accy.ir import WARP, Array, BufferType, Op, Region, Type, Var, as_format
from accy.ir.launches import as_block, as_grid
from oracle.reducer.candidates import Candidate, fresh_names
from oracle.reducer.edits import Replacement, map_ops, used_in
from oracle.reducer.search import Search
from properties.launches import as_arrays


class _Parameter(NamedTuple):
    var: Var
    name: str
    value: Array
    is_output: bool
    is_scratch: bool = False


def stand_alone(search: Search) -> bool:
    """Whether it fails with every argument as an input, as other passes need, and no reference."""
    launch = search.best.launch
    inputs = as_arrays(launch, launch.arguments(search.best.inputs))
    specs = [Type(as_format(x.dtype), x.shape) for x in inputs]
    alone = Candidate(replace(launch, args=specs, reference=None), inputs)
    if launch.reference is not None:
        return search.attempt(alone)
    search.best = alone
    return True


def _parameters(case: Candidate) -> list[_Parameter]:
    launch = case.launch
    columns = zip(case.body.params, launch.kernel.param_names, case.inputs, strict=True)
    return [
        _Parameter(*row, i in launch.outputs, i in launch.scratch) for i, row in enumerate(columns)
    ]


def _with_parameters(base: Candidate, params: Sequence[_Parameter], body: Region) -> Candidate:
    kernel = replace(
        base.kernel,
        body=replace(body, params=tuple(each.var for each in params)),
        param_names=tuple(each.name for each in params),
    )
    specs = [Type(each.var.format, each.value.shape) for each in params]
    outputs = [i for i, each in enumerate(params) if each.is_output]
    scratch = [i for i, each in enumerate(params) if each.is_scratch]
    launch = replace(base.launch, kernel=kernel, args=specs, outputs=outputs, scratch=scratch)
    return Candidate(launch, tuple(each.value for each in params))


def drop_parameters(search: Search) -> None:
    base, used = search.best, used_in(search.best.body)

    def without(gone: list[Var]) -> Candidate:
        kept = [each for each in _parameters(base) if each.var not in gone]
        return _with_parameters(base, kept, base.body)

    search.remove([var for var in base.body.params if var not in used], without)
    if not any(op.name == "dynamic_shared" for op in base.body.walk()):
        search.attempt(replace(search.best, function=replace(search.best.launch, shared_bytes=0)))


def expose(search: Search) -> None:
    """In place of a result, an operand of its op is stored, to a new buffer of that format."""
    search.each_op(_exposures)


def _exposures(best: Candidate, store: Op) -> Iterator[Candidate]:
    params = _parameters(best)
    sizes = {each.var: each.value.size for each in params}
    if store.name != "store" or store.operands[0] not in sizes:
        return
    buffer, index, value, *mask = store.operands
    producers = best.body.producers(nested=True)
    for var in producers[value].operands if value in producers else ():
        is_computed = var in producers and producers[var].name != "constant"
        if is_computed and isinstance(var.type, Type):
            shown = _Parameter(
                Var(BufferType(var.format)),
                next(fresh_names("out", best.launch.kernel.param_names)),
                np.zeros(sizes[buffer] + var.type.size - 1, var.format.dtype),
                is_output=True,
            )
            changed = replace(store, operands=(shown.var, index, var, *mask))
            body = best.edited({store: Replacement([changed])}).body
            yield _with_parameters(best, [*params, shown], body)


def collapse(search: Search) -> None:
    """One thread; or else one warp, or one block."""
    block = _extents(search.best)[3:]
    for threads in ((1, 1, 1), (min(math.prod(block), WARP), 1, 1), block):
        extents = 1, 1, 1, *threads
        if extents == _extents(search.best) or search.attempt(_with_extents(search.best, extents)):
            return


def shrink_threads(search: Search) -> None:
    def variants(position: int, extent: int) -> Iterator[Candidate]:
        best = search.best
        extents = list(_extents(best))
        before, extents[position] = math.prod(extents), extent
        smaller = _with_extents(best, extents)
        yield smaller
        # The threads that matter may be the last, so the first are given their share of the data.
        lost = before - math.prod(extents)
        rolled = (np.roll(x, -(x.size * lost // before)) if x.shape else x for x in best.inputs)
        yield replace(smaller, inputs=tuple(rolled))

    for position, extent in enumerate(_extents(search.best)):
        search.lower(extent, partial(variants, position))


def _extents(case: Candidate) -> tuple[int, ...]:
    return *as_grid(case.launch.grid or 1), *as_block(case.launch.block or 1)


def _with_extents(base: Candidate, extents: Sequence[int]) -> Candidate:
    launch, grid, block = base.launch, as_grid(tuple(extents[:3])), as_block(tuple(extents[3:]))
    kernel = base.kernel
    kernel = replace(kernel, grid=kernel.grid and grid, block=kernel.block and block)
    return replace(base, function=replace(launch, kernel=kernel, grid=grid, block=block))


def shrink_buffers(search: Search) -> None:
    def variants(position: int, size: int) -> Iterator[Candidate]:
        best, params = search.best, _parameters(search.best)
        old = params[position]
        is_sized = isinstance(old.var.type, BufferType) and old.var.type.size is not None
        new = Var(BufferType(old.var.format, size if is_sized else None))
        params[position] = old._replace(var=new, value=old.value.reshape(-1)[:size].copy())

        def redirected(op: Op) -> list[Op]:
            return [replace(op, operands=tuple(new if v is old.var else v for v in op.operands))]

        yield _with_parameters(best, params, map_ops(best.body, redirected))

    for position, array in enumerate(search.best.inputs):
        search.lower(array.size, partial(variants, position))
