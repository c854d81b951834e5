"""An executor's tolerance: the contract, plus what the user grants and the executor declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from accy.ir import Array, Freedoms, Math, Program, require
from oracle.accuracy import ACCUMULATORS, as_allowances
from oracle.truth import Enclosure, evaluate
from oracle.truth.latitude import Leeway, OpenCases
from reports.settings import Standard


def allowances(allow: Math, standard: Standard) -> Freedoms:
    """The freedoms that a user grants, and any accumulator, which no enclosure can admit."""
    names = as_allowances(allow)
    for name in sorted(names & ACCUMULATORS.keys()):
        message = f'{name} can be allowed only with standard="accuracy"'
        require(standard is Standard.ACCURACY, "unknown_freedom", message)
    return names


@dataclass(frozen=True)
class Tolerance:
    freedoms: Freedoms = frozenset()
    ulps: Mapping[str, float] = field(default_factory=dict, hash=False)
    open_cases: OpenCases = field(default_factory=dict, hash=False)

    def __or__(self, other: Tolerance) -> Tolerance:
        ulps = dict(self.ulps)
        for name, count in other.ulps.items():
            ulps[name] = max(count, ulps.get(name, 0))
        return Tolerance(
            self.freedoms | other.freedoms, ulps, {**self.open_cases, **other.open_cases}
        )

    def about(self, graph: Program) -> Tolerance:
        """This tolerance, restricted to the ops and formats in `graph`."""
        if not (self.ulps or self.open_cases):
            return self
        ops = {(op.name, var.format) for op in graph.body.walk() for var in op.results}
        keys = {key for name, format in ops for key in (name, f"{name} {format}")}
        ulps = {key: count for key, count in self.ulps.items() if key in keys}
        open_cases = {name: where for name, where in self.open_cases.items() if name in keys}
        return Tolerance(self.freedoms, ulps, open_cases)

    def evaluate(self, graph: Program, inputs: Sequence[Array]) -> list[Enclosure]:
        return evaluate(
            graph, inputs, allow=self.freedoms, ulps=self.ulps, open_cases=self.open_cases
        )

    def clauses(self) -> Iterator[tuple[str, Tolerance]]:
        """Each separate allowance, as a description and a tolerance of its own."""
        for name in sorted(self.freedoms):
            yield f"the freedom {name}", Tolerance(frozenset([name]))
        for name, count in self.ulps.items():
            yield f"{count:g} ULP in {name}", Tolerance(ulps={name: count})
        for name, case in self.open_cases.items():
            words = f"a case of {name} that it leaves open"
            if isinstance(case, Leeway):
                words = f"{case.words}, which it leaves open"
            yield words, Tolerance(open_cases={name: case})
