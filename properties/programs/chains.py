"""The `chains` suite: many short programs side by side, so that one compile serves them all.

A fault of fusion needs only a producer and a consumer, and a short chain has a narrow enclosure.
The other suites favour common formats and ops. This one draws them evenly.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

from accy.ir import COMBINERS, FORMATS, SCALAR_OPS, Format, Program
from accy.ir.graph_ops import identity
from accy.tensor.positional import Node
from accy.tracing import Operand, apply, prune
from properties.cases import Case, Devices
from properties.inputs import INPUT_KINDS, choose_inputs
from properties.ops.operands import special_constants
from properties.programs import elementwise, movement, reductions, rewrite_triggers
from properties.programs.generator import ProgramGenerator, Recipe, Step

BATCHES = 2
# Another compiler takes seconds for any program, so it gets through these the fastest.
TIMED_BATCHES = 400

_FORMATS = tuple(FORMATS.values())
_EXTENTS = (1, 2, 3, 5, 8, 16, 17)
_MOST_ELEMENTS = 600
_WIDTHS = (4, 8, 16, 32, 64, 128)
_EVERYWHERE = ("small_integers", "edges")
_OTHER = tuple(kind for kind in INPUT_KINDS if kind not in _EVERYWHERE)


def _scalar_op(gen: ProgramGenerator, x: Node) -> Node:
    """Its other operands are constants as often as not."""
    rows = [row for row in SCALAR_OPS.values() if x.format in row.formats and not row.kernel_only]
    row = gen.pick(rows)

    def other() -> Operand:
        return gen.pick(special_constants(x.format)) if gen.chance(0.5) else gen.partner(x)

    return apply(row.name, *gen.shuffled([x, *(other() for _ in range(row.arity - 1))]))


def _convert(gen: ProgramGenerator, x: Node) -> Node:
    return x.astype(gen.pick(_FORMATS))


def _reductions(gen: ProgramGenerator, x: Node) -> Node | None:
    """By every combiner, since each needs another value in the lanes that hold no element."""
    if not x.rank:
        return None
    axes = reductions.some_axes(gen, x)
    for op in COMBINERS:
        is_repeat = op in ("fmin", "fmax") and not x.format.is_float
        if x.format in SCALAR_OPS[op].formats and not is_repeat:
            terms = reductions.near_one(x, op, axes)
            gen.tensors.append(gen.builder.reduce(terms, op, identity(op, x.format), axes))
    return gen.tensors.pop()


def _evenly(steps: Sequence[Step], weight: float) -> list[Step]:
    return [replace(step, weight=weight / len(steps)) for step in steps]


_ELEMENTWISE = (
    Step(_scalar_op, 0.6),
    Step(_convert, 0.1),
    Step(elementwise.select, 0.04),
    Step(elementwise.bitcast, 0.01),
    *(replace(step, weight=step.weight / 18) for step in rewrite_triggers.STEPS),
)
_PRODUCERS = (*_ELEMENTWISE, *_evenly(movement.STEPS, 0.25))
_CONSUMERS = (
    *_ELEMENTWISE,
    *_evenly(movement.STEPS, 0.6),
    Step(_reductions, 1),
    *_evenly(reductions.STEPS, 0.6),
)


def _input(gen: ProgramGenerator, format: Format) -> Node:
    """Its rows are shorter than a vector, or end anywhere in one."""
    width = gen.pick(_WIDTHS)
    length = gen.pick((width, width + 1, gen.between(1, 2 * width), gen.between(width, 2 * width)))
    others = [gen.extent() for _ in range(gen.pick((0, 0, 1, 1, 2)))]
    shape = [*others, length] if gen.chance(0.75) else gen.shuffled([*others, length])
    return gen.builder.input(format, shape if gen.fits(tuple(shape)) else [length])


def _chain(gen: ProgramGenerator, format: Format) -> list[Node]:
    gen.tensors = [x := _input(gen, format)]
    for steps in (*[_PRODUCERS] * gen.pick((0, 1, 1, 1, 2, 2)), _CONSUMERS):
        x = gen.step(steps, x)
    return gen.unused()


def bundle(seed: int) -> Program:
    """A chain for each format, each on inputs of its own."""
    gen = ProgramGenerator(Recipe(_FORMATS, _EXTENTS, _MOST_ELEMENTS, (), frozenset(), seed))
    results = [x for format in gen.shuffled(_FORMATS) for x in _chain(gen, format)]
    return prune(gen.builder.finish(tuple(results)))


def _without_floats(program: Program) -> Program:
    inexact = {var for var in program.body.params if var.format.is_float}
    for op in program.body.ops:
        if any(var in inexact or var.format.is_float for var in (*op.operands, *op.results)):
            inexact.update(op.results)
    yields = tuple(var for var in program.body.yields if var not in inexact)
    return prune(Program.of(f"exact_{program.name}", replace(program.body, yields=yields)))


def cases(seed: int, batch: int) -> Iterator[Case]:
    """A run costs little beside a compile, except on `interp` and `emu`, which get fewer inputs."""
    program = bundle(own := random.Random(repr(("chains", seed, batch))).getrandbits(64))
    yield Case(program.name, program, choose_inputs(program, seed=own, kinds=_EVERYWHERE))
    rest = choose_inputs(program, seed=own, kinds=_OTHER)
    yield Case(program.name, program, rest, devices=Devices(("cpu",), is_large=True))
    if batch < BATCHES:
        # One wide enclosure makes a case inconclusive, and a default run has few cases.
        exact = _without_floats(program)
        yield Case(exact.name, exact, choose_inputs(exact, seed=own, kinds=_EVERYWHERE[:1]))
