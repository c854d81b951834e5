"""A launch's expected outputs, from a `reference` that is either a program or a function."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accy.ir import AccyError, Array, Constant, Port, Program, Type, Var, as_format
from accy.tracing import Trace, Value
from oracle.accuracy import ACCUMULATORS
from oracle.judge.accuracy import AccuracyTest
from oracle.judge.comparison import native
from oracle.judge.diagnosis.causes import Model
from oracle.judge.diagnosis.mismatches import Label
from oracle.judge.diagnosis.provenance import part
from oracle.judge.outcomes import Trial
from oracle.truth import Enclosure, evaluate
from oracle.truth.enclosure import is_nan
from properties import Launch

_MOST_SAVED = 2**16


class Reference:
    """`arrays` are the launch's arguments on the trial's inputs, its scalars too."""

    def __init__(self, trial: Trial, launch: Launch, arrays: Sequence[Array]) -> None:
        self._trial = trial
        self._launch = launch
        self._arrays = arrays

    @functools.cached_property
    def allowed(self) -> list[Enclosure]:
        """What each output may be, in that output's shape; nothing if there is no reference."""
        reference = self._launch.reference
        if reference is None:
            return []
        outputs = [self._arrays[position] for position in self._launch.outputs]
        if isinstance(reference, Program):
            found = self._evaluate(reference)
        else:
            found = self._call(reference)
        self._require_outputs(found)
        return [each.reshape(out.shape) for each, out in zip(found, outputs, strict=True)]

    @functools.cached_property
    def accuracy(self) -> AccuracyTest:
        launch, program = self._launch, self._launch.reference
        if not isinstance(program, Program):
            raise AccyError(
                "bad_reference",
                f"the accuracy standard must see the ops of the reference of {launch.name}. Make "
                "it a program with accy.trace, accy.from_torch or accy.from_jax.",
            )
        self._require_outputs(program.outputs)
        names = launch.kernel.param_names
        labels = [Label(names[at], self._arrays[at].shape) for at in launch.outputs]
        return AccuracyTest(self._trial, program, self.inputs_of(program), labels)

    def _require_outputs(self, found: Sequence[Port | Enclosure]) -> None:
        outputs = [self._arrays[position] for position in self._launch.outputs]
        if not _fits(found, outputs):
            raise AccyError(
                "bad_reference",
                f"the reference of {self._launch.name} gives {_types(found)}, "
                f"where the launch's outputs are {_array_types(outputs)}",
            )

    def model(self, position: int) -> Model | None:
        """The model of one output; there is none for a function, which cannot be rewritten."""
        launch, shape = self._launch, self._arrays[position].shape
        if not isinstance(launch.reference, Program):
            return None
        graph = part(launch.reference, launch.outputs.index(position))
        granted = graph.with_math(graph.math | launch.math | self._trial.allow)
        return Model(granted, lambda variant: self._evaluate(variant)[0].reshape(shape))

    def saved(self) -> Program | None:
        """The reference as data. A function becomes its results here, if they are not too many."""
        reference = self._launch.reference
        if reference is None or isinstance(reference, Program):
            return reference
        is_small = sum(each.lo.size for each in self.allowed) <= _MOST_SAVED
        return self.giving(self.allowed) if is_small else None

    def giving(self, results: Sequence[Enclosure]) -> Program:
        """A reference that gives these single values, whatever its inputs."""
        with Trace("graph", by_user=False) as trace:
            for position, array in enumerate(self._arrays):
                if position not in self._launch.outputs:
                    trace.parameter(Type(as_format(array.dtype), array.shape))
            body = trace.finish([_computed(trace, each.lo) for each in results])
        return Program.of("reference", body)

    def taken_by(self, program: Program) -> list[int]:
        """The positions of the arguments that are its inputs: the first choice that fits them.

        A program has its sizes in its shapes, so it seldom takes the kernel's scalars. It takes the
        outputs too if the kernel updates them in place.
        """
        launch, arrays = self._launch, self._arrays
        every = list(range(len(arrays)))
        others = [at for at in every if at not in launch.outputs]
        for candidates in others, every:
            for taken in candidates, [at for at in candidates if arrays[at].ndim]:
                if _fits(program.inputs, [arrays[at] for at in taken]):
                    return taken
        outputs = ", ".join(launch.kernel.param_names[at] for at in launch.outputs)
        raise AccyError(
            "bad_reference",
            f"the reference of {launch.name} takes {_types(program.inputs)}, where the launch has "
            f"{_array_types([arrays[at] for at in others])} beside its outputs ({outputs}). "
            "Give the positions of the outputs as outputs=, and have it take the other buffers.",
        )

    def inputs_of(self, program: Program) -> list[Array]:
        given = [self._arrays[position] for position in self.taken_by(program)]
        return [x.reshape(port.shape) for x, port in zip(given, program.inputs, strict=True)]

    def _evaluate(self, program: Program) -> list[Enclosure]:
        granted = self._launch.math | self._trial.allow.difference(ACCUMULATORS)
        return evaluate(program, self.inputs_of(program), allow=granted, ulps=self._trial.ulps)

    def _call(self, function: Callable[..., Any]) -> list[Enclosure]:
        launch = self._launch
        try:
            with np.errstate(all="ignore"):
                returned = function(*launch.arguments(self._trial.inputs))
        except Exception as error:
            raise AccyError(
                "bad_reference",
                f"the reference of {launch.name}, which is given every argument, "
                f"raised {type(error).__name__}: {error}",
            ) from error
        # For a lone output, a list is its elements.
        is_several = isinstance(returned, tuple if len(launch.outputs) == 1 else tuple | list)
        results = map(native, returned if is_several else [returned])
        return [Enclosure.between(x, x, is_nan(x)) for x in results]


def _types(values: Sequence[Port | Enclosure]) -> list[Type]:
    return [Type(each.format, each.shape) for each in values]


def _array_types(arrays: Sequence[Array]) -> list[Type]:
    return [Type(as_format(x.dtype), x.shape) for x in arrays]


def _fits(values: Sequence[Port | Enclosure], arrays: Sequence[Array]) -> bool:
    """Shapes may differ, since to a kernel every buffer is flat."""
    flat = operator.attrgetter("format", "size")
    return list(map(flat, _types(values))) == list(map(flat, _array_types(arrays)))


def _computed(trace: Trace, array: Array) -> Var:
    """A NaN that is computed may have any bits, as one from a function may."""
    x = Value(trace, *trace.emit("constant", value=Constant.of(array)))
    return (x * 1 if x.format.is_float else x).var
