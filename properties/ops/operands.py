"""Operands for one op: all of them where they are few, and else those likely to expose a fault."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from accy.ir import Array, Format, Number
from properties import values
from properties.cases import InputSet

MOST_EXHAUSTIVE_BITS = 16


def total_bits(formats: Sequence[Format]) -> int:
    return sum(format.bits for format in formats)


def exhaustive(formats: Sequence[Format]) -> list[Array] | None:
    """Every combination of operands, unless there are too many."""
    if total_bits(formats) > MOST_EXHAUSTIVE_BITS:
        return None
    return values.cross([values.every_value(format) for format in formats])


def crossed_edges(rng: Generator, formats: Sequence[Format], count: int) -> list[Array]:
    """Every combination of specials, and `count` combinations of edges; all, if there is room."""
    tables = [values.edges(format) for format in formats]
    if math.prod(table.size for table in tables) <= count:
        return values.cross(tables)
    specials = values.cross([values.specials(format) for format in formats])
    pairs = zip(specials, tables, strict=True)
    return [np.concatenate([first, rng.choice(table, count)]) for first, table in pairs]


def troublesome(rng: Generator, formats: Sequence[Format], count: int) -> list[Array]:
    """Mixed values, of which half are related across the operands."""
    columns = [values.mixed(rng, format, count) for format in formats]
    if len(formats) == 1:
        return columns
    related = _related(rng, formats, count)
    chosen = rng.random(count) < 0.5
    return [np.where(chosen, *pair) for pair in zip(related, columns, strict=True)]


def _related(rng: Generator, formats: Sequence[Format], count: int) -> list[Array]:
    """Operands of like size, whose results tie; or with a last one that cancels the others."""
    format, short = formats[-1], rng.random(count) < 0.5
    *firsts, last = (
        np.where(short, values.short(rng, each, count), values.full_precision(rng, each, count))
        for each in formats
    )
    target = firsts[-1]
    if format.is_float and firsts[0].dtype == target.dtype and len(firsts) == 2:
        target = values.cast(format, firsts[0].astype(float) * target.astype(float))
    target = np.where(rng.random(count) < 0.5, target, values.negated(format, target))
    cancelling = values.nudged(format, target, rng.integers(-1, 2, count))
    choices = [last, last, cancelling, values.tiny(rng, format, count)]
    return [*firsts, np.stack(choices)[rng.integers(len(choices), size=count), np.arange(count)]]


def sample(rng: Generator, formats: Sequence[Format], count: int) -> list[Array]:
    """A few operands: specials as often as the rest."""
    chosen = rng.random(count) < 0.5
    return [
        np.where(chosen, rng.choice(values.specials(format), count), column)
        for format, column in zip(formats, troublesome(rng, formats, count), strict=True)
    ]


def special_constants(format: Format) -> list[Number]:
    """Constants for which a compiler might apply an algebraic identity."""
    if format.is_float:
        ends = [math.inf, -math.inf] if format.has_infinity else [format.max]
        return [0.0, -0.0, 1, -1, 2, -2, 0.5, 3, 41, math.nan, *ends]
    numbers = [0, 1, -1, 2, 3, 7, 8, -8, format.bits - 1, format.bits, format.min, format.max]
    return [number for number in dict.fromkeys(numbers) if format.min <= number <= format.max]


def input_sets(kind: str, columns: Sequence[Array], length: int) -> list[InputSet]:
    """`columns` cut into sets of `length`. The last is filled up from the start."""
    count = -(-columns[0].size // length)
    rows = [np.resize(column, (count, length)) for column in columns]
    return [InputSet(kind, arrays) for arrays in zip(*rows, strict=True)]
