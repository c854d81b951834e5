"""The forms in which ops meet their operands. Each makes one case of several ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from accy import kernel as k
from accy.ir import WARP, Constant, Format, Number, Program, Type, Var, i1, u32
from accy.tracing import Trace, apply
from properties import values
from properties.cases import Case, InputSet
from properties.launches import Launch
from properties.ops import operands
from properties.ops.variants import Variant

_LENGTHS = (1, 2, 3, *(width + step for width in (8, 16, 32, 64, 256) for step in (-1, 0, 1)))
_SAMPLES = 8192
_EDGE_SAMPLES = 65_536  # room for every pair of edges
_ELEMENTARY_SAMPLES = 2048
_SIGNED_TWINS = {"ult": "lt", "ule": "le", "ugt": "gt", "uge": "ge"}


@dataclass(frozen=True)
class Use:
    """A variant, and the constant to give it where a form takes one; None is drawn at random.

    One that `repeats` takes an operand twice, in place of a constant.
    """

    variant: Variant
    constant: Number | None = None
    repeats: bool = False


@dataclass(frozen=True)
class Group:
    """Uses whose operands have the same formats, and so can share one program's inputs."""

    form: Callable[[Generator, Group], Case]
    uses: tuple[Use, ...]
    freedom: str = "strict"

    @property
    def formats(self) -> tuple[Format, ...]:
        return self.uses[0].variant.formats

    @property
    def name(self) -> str:
        first = self.uses[0].variant
        return f"{self.form.__name__}_{first.format}_{first.op.replace(' ', '_')}"

    def case(self, function: Program | Launch, inputs: Sequence[InputSet]) -> Case:
        cells = tuple(use.variant.cell(self.freedom) for use in self.uses)
        return Case(self.name, function, tuple(inputs), cells)


def _as_given(trace: Trace, use: Use, params: list[Var]) -> list[Var]:
    return params


def _program(
    group: Group,
    inputs: Sequence[Type],
    choose: Callable[[Trace, Use, list[Var]], list[Var]] = _as_given,
) -> Program:
    """A program with an output for each use, on the operands that `choose` gives it."""
    with Trace("graph", by_user=False) as trace:
        params = [trace.parameter(type) for type in inputs]
        outputs = [use.variant.emit(trace, choose(trace, use, params)) for use in group.uses]
    return Program.of(group.name, trace.finish(outputs), group.freedom)


def _types(group: Group, length: int) -> list[Type]:
    return [Type(format, (length,)) for format in group.formats]


def _thorough_inputs(rng: Generator, group: Group) -> tuple[int, list[InputSet]]:
    """A length that leaves a tail, and input sets of that length."""
    tail, formats = int(rng.integers(1, 2 * WARP)), group.formats
    if columns := operands.exhaustive(formats):
        length = columns[0].size + tail
        return length, operands.input_sets("exhaustive", columns, length)
    is_elementary = group.uses[0].variant.is_elementary
    count = _ELEMENTARY_SAMPLES if is_elementary else _SAMPLES
    edges = operands.crossed_edges(rng, formats, count if is_elementary else _EDGE_SAMPLES)
    others = operands.troublesome(rng, formats, count + tail)
    columns = [np.concatenate(pair) for pair in zip(edges, others, strict=True)]
    length = columns[0].size
    sets = operands.input_sets("mixed", columns, length)
    if group.freedom != "strict":  # a freedom's bound is narrow enough only on moderate values
        sets.append(InputSet("scaled", tuple(values.ordinary(rng, f, length) for f in formats)))
    return length, sets


def inputs(rng: Generator, group: Group) -> Case:
    """Every operand is an input."""
    length, sets = _thorough_inputs(rng, group)
    return group.case(_program(group, _types(group, length)), sets)


def tails(rng: Generator, group: Group) -> Case:
    """Every operand is a short input, of a length around some vector's or warp's."""
    length = int(rng.choice(_LENGTHS))
    sets = operands.input_sets("mixed", operands.sample(rng, group.formats, 2 * length), length)
    return group.case(_program(group, _types(group, length)), sets)


def constants(rng: Generator, group: Group) -> Case:
    """Every operand is a constant, so that the op is folded."""
    columns = operands.sample(rng, group.formats, int(rng.choice(_LENGTHS[-3:])))

    def choose(trace: Trace, use: Use, params: list[Var]) -> list[Var]:
        return [trace.emit("constant", value=Constant.of(column))[0] for column in columns]

    return group.case(_program(group, [], choose), [InputSet("given", ())])


def one_constant(rng: Generator, group: Group) -> Case:
    """One operand is a constant, or a repeat of another, which invites a rewrite."""
    length = int(rng.choice(_LENGTHS[-3:]))

    def choose(trace: Trace, use: Use, params: list[Var]) -> list[Var]:
        position, number = len(params) - 1, use.constant
        if number is None:
            if use.repeats or rng.random() < 0.15:
                return [*params[:-1], params[-2]]
            position = int(rng.integers(len(params)))
            numbers = operands.special_constants(params[position].format)
            number = numbers[rng.integers(len(numbers))]
        type = Type(params[position].format, (length,))
        (constant,) = trace.emit("constant", value=Constant.full(type, number))
        return [*params[:position], constant, *params[position + 1 :]]

    columns = operands.sample(rng, group.formats, length)
    for column, format in zip(columns, group.formats, strict=True):
        certain = np.concatenate([values.specials(format), values.cast(format, [41, 3, -7])])
        column[: certain.size] = rng.permutation(certain)
    sets = operands.input_sets("mixed", columns, length)
    return group.case(_program(group, _types(group, length), choose), sets)


def launched(rng: Generator, group: Group) -> Case:
    """Ops that only kernels have, against a program that says the same in other words."""
    length, sets = _thorough_inputs(rng, group)
    types, names = _types(group, length), [use.variant.op for use in group.uses]
    buffers = [k.buffer(format) for format in (*group.formats, *[i1] * len(names))]

    @k.define(*buffers, name=group.name)
    def kernel(a: k.Buffer, b: k.Buffer, *out: k.Buffer) -> None:
        i = k.global_id()
        with k.when(i < k.constant(u32, length)):
            for name, buffer in zip(names, out, strict=True):
                buffer[i] = apply(name, a[i], b[i])

    with Trace("graph", by_user=False) as trace:
        to = group.formats[0].unsigned
        unsigned = [trace.emit("bitcast", trace.parameter(type), to=to)[0] for type in types]
        expected = [trace.emit(_SIGNED_TWINS[name], *unsigned)[0] for name in names]
    launch = Launch(
        kernel,
        grid=-(-length // 256),
        block=256,
        args=[*types, *(np.zeros(length, bool) for _ in names)],
        outputs=list(range(len(types), len(buffers))),
        reference=Program.of(group.name, trace.finish(expected)),
    )
    return group.case(launch, sets)
