"""Simplifying the numbers in inputs and constants, and then dropping freedoms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from accy.ir import Array, Op, as_format
from oracle.reducer.candidates import Candidate
from oracle.reducer.edits import Replacement, constant
from oracle.reducer.search import Search
from oracle.truth.enclosure import bits_of

# Where every element matters, finding that out one by one would take all of the budget.
_MOST_PARTS = 8
_SIGNIFICANT_BITS = (1, 4, 12)
_INTEGER_LIMITS = (8, 64)


def simplify_inputs(search: Search) -> None:
    for position in range(len(search.best.inputs)):
        _simplify(search, position)


def simplify_constants(search: Search) -> None:
    """Simplify all the elements of each constant together."""

    def variants(best: Candidate, op: Op) -> Iterator[Candidate]:
        if op.name == "constant":
            array = op.attrs["value"].array
            for plainer in _forms(array):
                if plainer.tobytes() == array.tobytes():
                    return
                changed = replace(constant(op.result, plainer), source=op.source)
                yield best.edited({op: Replacement([changed])})

    search.each_op(variants)


def drop_freedoms(search: Search) -> None:
    base = search.best
    function = base.function
    search.remove(
        sorted(function.math),
        lambda gone: replace(base, function=function.with_math(function.math.difference(gone))),
    )


def _simplify(search: Search, position: int) -> None:
    """Move an input's elements to each form in turn, but for those that have a plainer one."""

    def moved(array: Array, form: Array, places: list[int]) -> Candidate:
        result, inputs = array.flatten(), list(search.best.inputs)
        result[places] = form.reshape(-1)[places]
        inputs[position] = result.reshape(array.shape)
        return replace(search.best, inputs=tuple(inputs))

    for level in range(len(_forms(search.best.inputs[position]))):
        array = search.best.inputs[position]
        forms = _forms(array)[: level + 1]
        differs = np.logical_and.reduce([bits_of(form) != bits_of(array) for form in forms])
        places = np.flatnonzero(differs).tolist()
        search.remove(places, partial(moved, array, forms[-1]), _MOST_PARTS)


def _forms(array: Array) -> list[Array]:
    """Versions of `array`, the plainest first: zeros, ones, and then ever longer numbers."""
    format = as_format(array.dtype)
    forms = [np.zeros_like(array), np.ones_like(array)]
    with np.errstate(all="ignore"):
        if format.is_float:
            fraction, exponent = np.frexp(array.astype(np.float64))
            for bits in _SIGNIFICANT_BITS:
                forms.append(np.ldexp(np.trunc(np.ldexp(fraction, bits)), exponent - bits))
        elif format.is_integer:
            forms += [np.fmod(array, limit) for limit in _INTEGER_LIMITS]
        return [np.asarray(form).astype(format.dtype) for form in forms]
