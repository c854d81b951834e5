"""From a drawn recipe to a program and its inputs."""

from __future__ import annotations

import random
from collections.abc import Iterator

from hypothesis import strategies as st

from accy.ir import FORMATS, Program, Type, bf16, f16, f32, i32
from accy.tracing import prune
from properties.cases import Case
from properties.choices import mostly
from properties.generation import generate, seeds
from properties.inputs import INPUT_KINDS, choose_inputs
from properties.programs import elementwise, loops, movement, sums
from properties.programs.grower import Grower, Recipe

BATCHES = 24
_BATCH_SIZE = 4
_ALWAYS = ("scaled", "small_integers")

_SMALL = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17)
_AROUND_WIDTHS = tuple(width + step for width in (32, 64, 128, 256, 1024) for step in (-1, 0, 1))
_EXTENTS = (0, *_SMALL, *_SMALL, *_AROUND_WIDTHS, 31, 32, 33, 48, 100, 4097)
_FORMATS = (*FORMATS.values(), *[f32] * 12, i32, i32, f16, bf16)

_recipes = st.builds(
    Recipe,
    formats=st.tuples(*[st.sampled_from(_FORMATS)] * 2),
    extents=st.tuples(*[st.sampled_from(_EXTENTS)] * 3),
    most_elements=st.sampled_from((600, 2_200, 2_200, 4_400, 20_000)),
    size=st.sampled_from(range(1, 11)),
    steps=mostly(elementwise.STEPS, (*movement.STEPS, *sums.STEPS, *loops.STEPS)),
    math=st.sampled_from(("fast", *["strict"] * 7)),
    seed=seeds,
)


def _program(recipe: Recipe) -> Program:
    grower = Grower(recipe)
    first = Type(recipe.formats[0], grower.shape(grower.pick((1, 1, 2, 2, 2, 2, 3, 3, 4))))
    grower.tensors.append(grower.builder.input(first.format, first.shape))
    grower.steps(recipe.size)
    intermediates = [x for x in grower.tensors if grower.chance(0.12)]
    return prune(grower.builder.finish((*grower.unused(), *intermediates), math=recipe.math))


programs = _recipes.map(_program)


def cases(seed: int, batch: int) -> Iterator[Case]:
    for recipe in generate(_recipes, _BATCH_SIZE, "programs", seed, batch):
        program = _program(recipe)
        others = [kind for kind in INPUT_KINDS if kind not in _ALWAYS]
        kinds = (*_ALWAYS, *random.Random(recipe.seed).sample(others, 2))
        yield Case(program.name, program, choose_inputs(program, seed=recipe.seed, kinds=kinds))
