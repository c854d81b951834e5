"""What an executor is held to: the contract, loosened by all that is granted or declared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from accy.ir import Array, Freedoms, Program
from oracle.truth import Enclosure, evaluate
from oracle.truth.latitude import Leeway, OpenCases


@dataclass(frozen=True)
class Terms:
    freedoms: Freedoms = frozenset()
    ulps: Mapping[str, float] = field(default_factory=dict, hash=False)
    open_cases: OpenCases = field(default_factory=dict, hash=False)

    def __or__(self, other: Terms) -> Terms:
        ulps = dict(self.ulps)
        for name, count in other.ulps.items():
            ulps[name] = max(count, ulps.get(name, 0))
        return Terms(self.freedoms | other.freedoms, ulps, {**self.open_cases, **other.open_cases})

    def about(self, graph: Program) -> Terms:
        """Less what is said of ops and formats that `graph` lacks."""
        if not (self.ulps or self.open_cases):
            return self
        ops = {(op.name, var.format) for op in graph.body.walk() for var in op.results}
        keys = {key for name, format in ops for key in (name, f"{name} {format}")}
        ulps = {key: count for key, count in self.ulps.items() if key in keys}
        open_cases = {name: where for name, where in self.open_cases.items() if name in keys}
        return Terms(self.freedoms, ulps, open_cases)

    def evaluate(self, graph: Program, inputs: Sequence[Array]) -> list[Enclosure]:
        return evaluate(
            graph, inputs, allow=self.freedoms, ulps=self.ulps, open_cases=self.open_cases
        )

    def clauses(self) -> Iterator[tuple[str, Terms]]:
        """Each thing that these terms allow, in words and alone."""
        for name in sorted(self.freedoms):
            yield f"the freedom {name}", Terms(frozenset([name]))
        for name, count in self.ulps.items():
            yield f"{count:g} ULP in {name}", Terms(ulps={name: count})
        for name, case in self.open_cases.items():
            words = f"a case of {name} that it leaves open"
            if isinstance(case, Leeway):
                words = f"{case.words}, which it leaves open"
            yield words, Terms(open_cases={name: case})
