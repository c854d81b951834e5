"""From a drawn recipe to a program, its transforms and its inputs."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hypothesis import strategies as st

from accy.ir import FLOATS, FORMATS, FREEDOMS, Program, as_freedoms, bf16, f16, f32, f64, i32
from accy.tensor.positional import Node
from accy.tracing import prune
from properties.cases import Case
from properties.choices import Chooser, mostly
from properties.generation import generate, seeds
from properties.inputs import choose_inputs
from properties.programs import (
    calls,
    elementwise,
    loops,
    modules,
    movement,
    reductions,
    rewrite_triggers,
)
from properties.programs.generator import ProgramGenerator, Recipe
from properties.programs.templates import AIMED, ANY, Template
from properties.programs.transform_templates import RULES
from properties.transforms import Derivation, Name, Transform

BATCHES = 48

_SMALL = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17)
_AROUND_WIDTHS = tuple(width + step for width in (32, 64, 128, 256, 1024) for step in (-1, 0, 1))
_EXTENTS = (0, *_SMALL, *_SMALL, *_AROUND_WIDTHS, 31, 32, 33, 48, 100)
_FORMATS = (*FORMATS.values(), *[f32] * 12, i32, i32, f16, f16, bf16)
_MOVING_FORMATS = (*FLOATS, *[f32] * 12, f64)
_MATH = (*["strict"] * 24, *["fast"] * 6, *FREEDOMS, ",".join(FREEDOMS))
# At the ends of the range these freedoms allow nearly anything. The ops suite takes them there.
_LOOSE_AT_THE_ENDS = {"approx", "reciprocal"}
_MILDER = {"edges": "one_special", "huge": "random"}
_FOR_MODULES = "small_integers", "one_special"

_STEPS = mostly(
    elementwise.STEPS,
    (*rewrite_triggers.STEPS, *movement.STEPS, *reductions.STEPS, *loops.STEPS, *calls.STEPS),
)


@dataclass(frozen=True)
class _Drawn(Recipe):
    """What Hypothesis draws. `template` makes the first tensor, and `size` steps follow it."""

    template: Callable[[ProgramGenerator], Node]
    size: int
    transforms: tuple[Name, ...]
    fixed_share: float
    kinds: tuple[str, ...]


@st.composite
def _recipes(draw: st.DrawFn, template: Template) -> _Drawn:
    transforms = draw(st.sampled_from(template.transforms))
    needs_floats = template in RULES or bool({"jvp", "grad"} & {*transforms})
    first = draw(st.sampled_from(_MOVING_FORMATS if needs_floats else _FORMATS))
    freedoms = draw(st.sampled_from(_MATH)), draw(st.sampled_from(template.freedoms))
    granted = as_freedoms(",".join(freedoms))
    kinds = draw(st.tuples(*map(st.sampled_from, template.kinds)))
    if granted & _LOOSE_AT_THE_ENDS:
        kinds = tuple(_MILDER.get(kind, kind) for kind in kinds)
    # Each transform multiplies the ops, or the elements.
    most_steps = math.ceil(template.most_steps / (1 + len(transforms)))
    return _Drawn(
        template=template.start,
        formats=(first, draw(st.sampled_from(_FORMATS))),
        extents=draw(st.tuples(*[st.sampled_from(_EXTENTS)] * 3)),
        most_elements=draw(st.sampled_from((40, 200) if transforms else (300, 600, 2_200, 4_400))),
        size=draw(st.sampled_from(range(most_steps // 3, most_steps + 1))),
        steps=draw(_STEPS),
        math=granted,
        transforms=transforms,
        fixed_share=template.fixed_share,
        kinds=kinds,
        seed=draw(seeds),
    )


def _source(recipe: _Drawn) -> Program:
    gen = ProgramGenerator(recipe)
    gen.tensors.append(recipe.template(gen))
    gen.steps(recipe.size)
    results = gen.unused() or gen.tensors[-1:]
    intermediates = [x for x in gen.tensors if gen.chance(0.12)]
    return prune(gen.builder.finish((*results, *intermediates), math=recipe.math))


def _derived(chooser: Chooser, source: Program, name: Name, share: float) -> Derivation | None:
    fixed = [port.name for port in chooser.shuffled(source.inputs)[1:] if chooser.chance(share)]
    size = chooser.pick((1, 2, 3, 3, 5)) if name == "vmap" else 1
    names: tuple[Name, ...] = (name, "jvp") if name == "grad" else (name,)
    transforms = [Transform(each, kept, size) for each in names for kept in (tuple(fixed), ())]
    derivations = (Derivation(source, transform) for transform in transforms)
    return next((each for each in derivations if each.is_defined), None)


def _program(recipe: _Drawn) -> tuple[Program, tuple[Derivation, ...]]:
    chooser, program = Chooser(recipe.seed), _source(recipe)
    derivations = []
    # A transform that raises leaves its source to be run. The judge meets the same exception.
    with contextlib.suppress(Exception):
        for name in recipe.transforms:
            if derivation := _derived(chooser, program, name, recipe.fixed_share):
                derivations.append(derivation)
                program = derivation.program
    return program, tuple(derivations)


def _case(recipe: _Drawn) -> Case:
    program, derivations = _program(recipe)
    inputs = choose_inputs(program, seed=recipe.seed, kinds=recipe.kinds)
    return Case(program.name, program, inputs, derivations=derivations)


programs = (
    st.one_of(st.just(ANY), st.sampled_from(AIMED))
    .flatmap(_recipes)
    .map(lambda recipe: _program(recipe)[0])
)


def _batch(seed: int, batch: int) -> tuple[_Drawn, ...]:
    aimed = (AIMED[turn % len(AIMED)] for turn in (2 * batch, 2 * batch + 1))
    templates = ANY, ANY, ANY, *aimed, RULES[batch % len(RULES)]
    (recipes,) = generate(st.tuples(*map(_recipes, templates)), 1, "programs", seed, batch)
    return recipes


def _module_seed(seed: int, batch: int) -> int:
    return random.Random(repr(("module", seed, batch))).getrandbits(64)


def cases(seed: int, batch: int) -> Iterator[Case]:
    yield from map(_case, _batch(seed, batch))
    program = modules.module(own := _module_seed(seed, batch))
    yield Case(program.name, program, choose_inputs(program, seed=own, kinds=_FOR_MODULES))


def functions(seed: int, batch: int) -> Iterator[Program]:
    """The programs of `cases`, without the cost of their inputs."""
    yield from (_program(recipe)[0] for recipe in _batch(seed, batch))
    yield modules.module(_module_seed(seed, batch))
