"""Packing ops into programs, and programs into batches of about equal cost.

The packing is fixed, so that any seed fills every cell. The seed chooses lengths and values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from hypothesis import strategies as st
from numpy.random import Generator

from accy.ir import f32
from properties.cases import Case, Cell
from properties.generation import generate, generators
from properties.ops import forms, idioms
from properties.ops.forms import Group, Use
from properties.ops.operands import MOST_EXHAUSTIVE_BITS, special_constants, total_bits
from properties.ops.variants import VARIANTS, Variant

T = TypeVar("T")

_FREEDOMS = ("contract", "reciprocal", "approx", "flush")
_GROUP_COST = 48
_BATCH_COST = 160
_COMPILE_COST = 6
# Most unsound rewrites are of these, so they meet every special constant in every run.
_OFTEN_REWRITTEN = ("add", "sub", "mul", "div", "rem", "pow", "shl", "shr", "minimum", "fmax")
_TRIVIAL_ON_ITSELF = ("eq", "ne", "le", "ge", "sub", "div")


def _pack(items: Iterable[T], cost: Callable[[T], int], most: int) -> list[tuple[T, ...]]:
    packs: list[list[T]] = []
    room = 0
    for item in items:
        if cost(item) > room:
            packs.append([])
            room = most
        packs[-1].append(item)
        room -= cost(item)
    return [tuple(pack) for pack in packs]


def _groups(
    form: Callable[[Generator, Group], Case], uses: Iterable[Use], freedom: str = "strict"
) -> Iterator[Group]:
    alike = defaultdict(list)
    for use in uses:
        alike[use.variant.formats, use.variant.is_elementary].append(use)
    for each in alike.values():
        for pack in _pack(each, lambda use: use.variant.cost, _GROUP_COST):
            yield Group(form, pack, freedom)


def _with_constants(variant: Variant) -> list[Use]:
    is_suspect = variant.op in _OFTEN_REWRITTEN and variant.rounding == "nearest_even"
    is_affordable = variant.cost <= 2 or variant.format is f32
    tried = special_constants(variant.format) if is_suspect and is_affordable else []
    is_trivial = variant.op in _TRIVIAL_ON_ITSELF and variant.rounding == "nearest_even"
    repeated = [Use(variant, repeats=True)] if is_trivial and is_affordable else []
    return [*(Use(variant, number) for number in (None, *tried)), *repeated]


def _all_groups() -> Iterator[Group]:
    uses = [Use(variant) for variant in VARIANTS if not variant.is_kernel_only]
    yield from _groups(forms.inputs, uses)
    yield from _groups(forms.launched, (Use(each) for each in VARIANTS if each.is_kernel_only))
    yield from _groups(forms.constants, uses)
    several = [use.variant for use in uses if len(use.variant.formats) > 1]
    yield from _groups(forms.one_constant, (u for each in several for u in _with_constants(each)))
    # A tail is handled by loads and stores, so the cheap ops show it in every pair of formats.
    yield from _groups(forms.tails, (use for use in uses if _shows_tails(use.variant)))
    relaxed = [use for use in uses if use.variant.format is f32 and "to" not in use.variant.attrs]
    for freedom in _FREEDOMS:
        yield from _groups(forms.inputs, relaxed, freedom)
    divisions = [Use(each, 41) for each in several if each.op == "div" and each.format is f32]
    yield from _groups(forms.one_constant, divisions, "reciprocal")


def _shows_tails(variant: Variant) -> bool:
    return variant.cost <= 2 and not variant.attrs.get("saturate")


def _cost(group: Group) -> int:
    work = sum(use.variant.cost for use in group.uses)
    if group.form is forms.constants:
        return (_COMPILE_COST + work) // 8
    if group.form is forms.inputs:
        work *= 3 if total_bits(group.formats) == MOST_EXHAUSTIVE_BITS else 2
    return _COMPILE_COST + work


_GROUPS = tuple(_all_groups())
_BATCHES = _pack(_GROUPS, _cost, _BATCH_COST)

# The last batch has the integer idioms, which fill no cell.
BATCHES = len(_BATCHES) + 1


def cells_of(batch: int) -> list[Cell]:
    """The cells that a batch fills, whatever the seed."""
    groups = [*_BATCHES, ()][batch % BATCHES]
    return [use.variant.cell(group.freedom) for group in groups for use in group.uses]


CELLS = tuple(dict.fromkeys(cell for batch in range(BATCHES) for cell in cells_of(batch)))


def cases(seed: int, batch: int) -> Iterator[Case]:
    if batch % BATCHES == len(_BATCHES):
        for position, format in enumerate(idioms.FORMATS):
            (rng,) = generate(generators, 1, "ops", seed, batch, position)
            yield from idioms.cases(rng, format)
        return
    for position, group in enumerate(_BATCHES[batch % BATCHES]):
        strategy = st.builds(group.form, generators, st.just(group))
        yield from generate(strategy, 1, "ops", seed, batch, position)
