"""Inputs for any program or launch. Each class of values lets a check see something else."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from accy.host.float_mode import in_default_mode
from accy.ir import AccyError, Array, Format, Program, f64
from properties import values
from properties.cases import InputSet
from properties.launches import Launch
from properties.roles import Role, roles


@dataclass(frozen=True)
class _Slot:
    """An input to fill."""

    format: Format
    count: int
    role: Role


_Filler: TypeAlias = Callable[[Generator, Sequence[_Slot]], list[Array]]


def _each(recipe: values.Recipe) -> _Filler:
    return lambda rng, slots: [recipe(rng, slot.format, slot.count) for slot in slots]


def _scaled(rng: Generator, slots: Sequence[_Slot]) -> list[Array]:
    """Values around 1, but weights small enough that a matrix product keeps that scale."""
    return [
        values.cast(slot.format, rng.standard_normal(slot.count) / math.sqrt(slot.role.terms or 1))
        if slot.format.is_float
        else values.ordinary(rng, slot.format, slot.count)
        for slot in slots
    ]


def _large_mean(rng: Generator, slots: Sequence[_Slot]) -> list[Array]:
    """A spread of 1 about a mean whose square nearly hides it, as in E[x²] - E[x]².

    Weights stay as they are in `_scaled`.
    """
    return [
        values.cast(slot.format, x.astype(float) + 2 ** (0.45 * slot.format.fraction_bits))
        if slot.format.is_float and slot.role.terms <= 1
        else x
        for slot, x in zip(slots, _scaled(rng, slots), strict=True)
    ]


def _large_logits(rng: Generator, slots: Sequence[_Slot]) -> list[Array]:
    """Values whose exponential overflows; or, for a matmul's operands, whose products' does."""

    def fill(slot: _Slot) -> Array:
        if not slot.format.is_float:
            return values.ordinary(rng, slot.format, slot.count)
        logits = 1024 if slot.format is f64 else 128
        size = math.sqrt(logits) if slot.role.is_in_scores else logits
        return values.cast(slot.format, size * rng.standard_normal(slot.count))

    return list(map(fill, slots))


def _positive(rng: Generator, format: Format, count: int) -> Array:
    if format.is_float:
        return values.cast(format, rng.uniform(0.125, 1, count))
    return values.cast(format, rng.integers(1, 16, count))


def _sparse(rng: Generator, format: Format, count: int) -> Array:
    array = np.zeros(count, format.dtype)
    places = rng.choice(count, min(count, int(rng.integers(1, 9))), replace=False)
    array[places] = values.full_precision(rng, format, places.size)
    return array


def _constant(rng: Generator, format: Format, count: int) -> Array:
    recipe = values.full_precision if rng.random() < 0.5 else values.small_integers
    return recipe(rng, format, 1).repeat(count)


def _negative_zero(rng: Generator, format: Format, count: int) -> Array:
    return values.negated(format, np.zeros(count, format.dtype))


def _one_special(rng: Generator, slots: Sequence[_Slot]) -> list[Array]:
    arrays = _scaled(rng, slots)
    if filled := [position for position, slot in enumerate(slots) if slot.count]:
        position = filled[rng.integers(len(filled))]
        format, count = slots[position].format, slots[position].count
        specials = values.specials(format)
        kinds = [values.nans(rng, format, 4), specials[-4:], specials]
        place = rng.choice([0, count - 1, *rng.integers(count, size=2)])
        arrays[position][place] = rng.choice(kinds[rng.integers(len(kinds))])
    return arrays


def _crossed_edges(rng: Generator, slots: Sequence[_Slot]) -> list[Array]:
    """Every combination of edges across the inputs where there is room, and else a sample."""

    def filled_up(column: Array, slot: _Slot) -> Array:
        return np.concatenate([column, values.at_edges(rng, slot.format, slot.count - column.size)])

    room = min((slot.count for slot in slots), default=0)
    for table in (values.edges, values.specials):
        columns = [table(slot.format) for slot in slots]
        if math.prod(column.size for column in columns) <= room:
            return list(map(filled_up, values.cross(columns), slots))
    return [rng.choice(values.specials(slot.format), slot.count) for slot in slots]


_FILLERS: dict[str, _Filler] = {
    "scaled": _scaled,
    "positive": _each(_positive),
    "random": _each(values.full_precision),
    "small_integers": _each(values.small_integers),
    "positive_integers": _each(values.positive_integers),
    "sparse": _each(_sparse),
    "constant": _each(_constant),
    "negative_zero": _each(_negative_zero),
    "one_special": _one_special,
    "edges": _crossed_edges,
    "huge": _each(values.huge),
    "tiny": _each(values.tiny),
    "cancelling": _each(values.cancelling),
    "midpoints": _each(values.midpoints),
}
INPUT_KINDS = tuple(_FILLERS)
# These show an unstable formula, which no compiler pass writes, so the suites leave them out.
_FILLERS |= {"large_mean": _large_mean, "large_logits": _large_logits}
STABILITY_KINDS = tuple(kind for kind in _FILLERS if kind not in INPUT_KINDS)
_WITH_STRAY_INDICES = ("random", "one_special", "edges", "huge")


@in_default_mode
def choose_inputs(
    function: Program | Launch, *, seed: int = 0, kinds: Iterable[str] = INPUT_KINDS
) -> tuple[InputSet, ...]:
    """An input set of each kind; or a single empty one, where there is nothing to choose.

    Integers that serve as indices are in range, but for a few in a program that may clamp them.
    """
    ports = function.inputs
    if not ports:
        return (InputSet("given", ()),)
    slots = [
        _Slot(port.format, math.prod(port.shape), role)
        for port, role in zip(ports, roles(function), strict=True)
    ]

    clamps = isinstance(function, Program) and not any(
        op.attrs.get("in_range") for op in function.body.walk()
    )

    def choose(kind: str) -> InputSet:
        if kind not in _FILLERS:
            known = ", ".join(_FILLERS)
            raise AccyError("bad_operand", f"{kind!r} is not a kind of input. Use one of: {known}.")
        rng = np.random.default_rng([seed % 2**64, *kind.encode()])
        strays = clamps and kind in _WITH_STRAY_INDICES
        arrays = [
            _indices(rng, slot, strays) if slot.role.limit and slot.format.is_integer else array
            for slot, array in zip(slots, _FILLERS[kind](rng, slots), strict=True)
        ]
        pairs = zip(arrays, ports, strict=True)
        return InputSet(kind, tuple(array.reshape(port.shape) for array, port in pairs))

    return tuple(map(choose, kinds))


def _indices(rng: Generator, slot: _Slot, strays: bool) -> Array:
    format, limit = slot.format, slot.role.limit or 1
    inside = values.cast(format, rng.integers(0, min(limit, int(format.max) + 1), slot.count))
    if not strays:
        return inside
    just_outside = values.cast(format, [-1, limit, limit + 1])
    outside = np.concatenate([just_outside, values.edges(format)[:7]])
    return np.where(rng.random(slot.count) < 0.125, rng.choice(outside, slot.count), inside)
