"""What an executor is held to: the contract, loosened by all that is granted or declared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from accy.ir import Array, Freedoms, Program
from oracle.truth import Enclosure, evaluate
from oracle.truth.latitude import OpenCases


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
        for name, where in self.open_cases.items():
            yield f"a case of {name} that it leaves open", Terms(open_cases={name: where})
