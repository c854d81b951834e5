"""The reducer: it shrinks a failing program or launch, and its inputs, while it still fails."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from accy.ir import Array, Program, Target
from oracle.reducer import control, graphs, launches, modules, ops, shapes, values
from oracle.reducer.candidates import Candidate, count_ops
from oracle.reducer.safety import safety_filter
from oracle.reducer.search import Budget, OutOfBudgetError, Pass, Predicate, Reduction, Search
from properties import Launch

__all__ = ["Budget", "Reduction", "count_ops", "reduce"]

_DEFAULT_BUDGET = Budget()

# An attempt costs a compile and a judgement, so the passes that can cut the most come first.
_GRAPH_PASSES = (
    shapes.collapse,
    graphs.drop_outputs,
    graphs.cut,
    control.inline,
    ops.bypass,
    control.shorten,
    control.drop_slots,
    ops.make_constant,
    shapes.shrink,
    shapes.drop_axes,
    graphs.lift_constants,
)
_LAUNCH_PASSES = (
    launches.collapse,
    ops.drop_statements,
    ops.make_constant,
    control.inline,
    ops.bypass,
    launches.expose,
    launches.drop_parameters,
    control.shorten,
    control.drop_slots,
    launches.shrink_threads,
    launches.shrink_buffers,
)
_VALUE_PASSES = (values.simplify_inputs, values.simplify_constants, values.drop_freedoms)


def reduce(
    function: Program | Launch,
    inputs: Sequence[Array],
    still_fails: Predicate,
    *,
    budget: Budget = _DEFAULT_BUDGET,
    only_inputs: bool = False,
    target: Target | None = None,
    wrong_output: str | None = None,
) -> Reduction:
    """The smallest case that `still_fails` accepted within `budget`, or else the given one.

    It is asked only about valid candidates that end, and that the sanitizer, for `target`, treats
    as it does the given case. A program's `wrong_output` is tried alone first.
    """
    start = Candidate(function, tuple(inputs))
    search = Search(start, still_fails, safety_filter(start, target), budget)
    with suppress(OutOfBudgetError):
        if not only_inputs and modules.needs_original(search):
            _settle(search, [modules.shrink, values.simplify_inputs])
        # Any edit would make a kernel disagree with its reference, so that has to go first.
        elif not only_inputs and (isinstance(function, Program) or launches.stand_alone(search)):
            if isinstance(function, Program):
                graphs.keep_output(search, wrong_output)
            structure = _GRAPH_PASSES if isinstance(function, Program) else _LAUNCH_PASSES
            _settle(search, [lambda search: _settle(search, structure), *_VALUE_PASSES])
        else:
            _settle(search, [values.simplify_inputs])
        return search.result(is_complete=True)
    return search.result(is_complete=False)


def _settle(search: Search, passes: Sequence[Pass]) -> None:
    """Repeat `passes` until none of them makes progress."""
    before = None
    while search.best is not before:
        before = search.best
        for each in passes:
            each(search)
