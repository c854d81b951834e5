"""Which elements of its inputs a reference reads. An element in doubt counts as read."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from accy.ir import ELEMENTWISE, AccyError, Array, Op, Program, Var, other_axes
from oracle.judge.launches.references import Reference
from oracle.judge.outcomes import Trial
from oracle.truth.enclosure import are_alike
from oracle.truth.stepwise import values_in
from oracle.truth.tensor_ops import movement
from properties import Launch
from properties.launches import as_arrays

# Along a longer axis, a function is probed only at the two ends.
_MOST_PROBED = 64


def elements_read(function: Program | Launch, inputs: Sequence[Array]) -> list[Array]:
    """A mask for each input. Gathers and selects read what they do on these `inputs`."""
    if isinstance(function, Program):
        return _by_program(function, inputs)
    if function.reference is None:
        return [np.ones(x.shape, bool) for x in inputs]
    if not isinstance(program := function.reference, Program):
        return [_by_probing(function, inputs, position) for position in range(len(inputs))]
    reference, arrays = _reference(function, inputs)
    taken = reference.taken_by(program)
    given = [arrays[at].reshape(port.shape) for at, port in zip(taken, program.inputs, strict=True)]
    masks = dict(zip(taken, _by_program(program, given), strict=True))
    return [
        masks[at].reshape(x.shape) if at in masks else np.zeros(x.shape, bool)
        for at, x in zip(function.input_positions, inputs, strict=True)
    ]


def reference_inputs(launch: Launch, program: Program, inputs: Sequence[Array]) -> list[Array]:
    """What `program`, which is the launch's reference, takes."""
    return _reference(launch, inputs)[0].inputs_of(program)


def _reference(launch: Launch, inputs: Sequence[Array]) -> tuple[Reference, Sequence[Array]]:
    arrays = as_arrays(launch, launch.arguments(inputs))
    return Reference(Trial(launch, tuple(inputs), launch.name, launch.name), launch, arrays), arrays


def _by_program(program: Program, inputs: Sequence[Array]) -> list[Array]:
    values = functools.cache(lambda: values_in(program, inputs))
    # Most values are read whole, which takes no mask.
    whole, parts = set(program.body.yields), dict[Var, Array]()
    for op in reversed(program.body.ops):
        if whole.isdisjoint(op.results) and parts.keys().isdisjoint(op.results):
            continue
        first = op.results[0]
        wanted = np.broadcast_to(True if first in whole else parts.get(first, True), first.shape)
        masks = _operands_read(op, wanted, lambda var: values()[var])
        for var, mask in zip(op.operands, masks, strict=True):
            if np.all(mask):
                whole.add(var)
            elif np.any(mask):
                parts[var] = np.broadcast_to(parts.get(var, False) | mask, var.shape)
    return [
        np.broadcast_to(var in whole or parts.get(var, False), var.shape)
        for var in program.body.params
    ]


def _operands_read(op: Op, wanted: Array, value: Callable[[Var], Array]) -> Sequence[Array | bool]:
    """What the `wanted` elements of the op's result take from each operand."""
    match op.name:
        case "select":
            chosen = value(op.operands[0])
            return [wanted, wanted & chosen, wanted & ~chosen]
        case name if name in ELEMENTWISE:
            return [wanted] * len(op.operands)
        case name if name in movement.MOVES and (name == "slice" or not wanted.all()):
            return _moved(partial(movement.MOVES[name], **op.attrs), op.operands, wanted)
        case "gather":
            table, *indices = op.operands
            ids = list(map(value, indices))
            move = partial(movement.gather, indices=ids, axes=op.attrs["axes"])
            return [*_moved(move, [table], wanted), *(True for _ in indices)]
        case "reduce":
            shape = op.operands[0].shape
            kept = other_axes(len(shape), op.attrs["axes"])
            return [movement.broadcast(wanted, shape=shape, axes=kept), True]
        case "dot":
            return [np.asarray(wanted.any(axis=axis, keepdims=True)) for axis in (-1, -2)]
    return [True] * len(op.operands)


def _moved(move: Callable[..., Array], operands: Sequence[Var], wanted: Array) -> list[Array]:
    """Number the operands' elements, and see which numbers arrive."""
    ends = np.cumsum([np.prod(var.shape, dtype=int) for var in operands])

    def split(flat: Array) -> list[Array]:
        pieces = zip(np.split(flat, ends[:-1]), operands, strict=True)
        return [piece.reshape(var.shape) for piece, var in pieces]

    is_read = np.zeros(ends[-1], bool)
    is_read[np.asarray(move(*split(np.arange(ends[-1]))))[wanted]] = True
    return split(is_read)


def _by_probing(launch: Launch, inputs: Sequence[Array], position: int) -> Array:
    """A function cannot be looked into, so slices of an input are replaced by NaNs in turn."""
    x, is_read = inputs[position], np.ones(inputs[position].shape, bool)
    if not launch.inputs[position].format.is_float:
        return is_read
    expected = _reference(launch, inputs)[0].allowed

    def reads(part: tuple[slice, ...]) -> bool:
        changed = np.array(x)
        changed[part] = np.nan
        try:
            given = [*inputs[:position], changed, *inputs[position + 1 :]]
            found = _reference(launch, given)[0].allowed
        except AccyError:
            return True
        return not all(are_alike(a.lo, b.lo).all() for a, b in zip(expected, found, strict=True))

    if not reads(()):
        return np.zeros(x.shape, bool)
    for axis, extent in enumerate(x.shape):
        before = (slice(None),) * axis
        for part in _unread(lambda part, before=before: reads((*before, part)), extent):  # type: ignore[misc]
            is_read[(*before, part)] = False
    return is_read


def _unread(reads: Callable[[slice], bool], extent: int) -> Iterator[slice]:
    if extent <= _MOST_PROBED:
        yield from (part for at in range(extent) if not reads(part := slice(at, at + 1)))
        return
    counts = range(1, extent)
    yield slice(bisect.bisect(counts, False, key=lambda count: reads(slice(count))))
    last = bisect.bisect(counts, False, key=lambda count: reads(slice(-count, None)))
    yield slice(extent - last, extent)
