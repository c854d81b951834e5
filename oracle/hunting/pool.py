"""Spreading mutation runs over worker processes, so that a crash loses only one result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oracle.executors.registry import DEFAULT_EXECUTORS
from oracle.hunting.mutants import Mutant
from oracle.hunting.runs import MutationRun, hunt
from oracle.hunting.sampling import MutantRun, run_mutant
from oracle.running.pool import Death, Ended, Mark
from oracle.running.runner import Runner
from properties.faults import PlantedFault

# For the case that is under way when the budget ends, and for reducing it.
_GRACE_SECONDS = 300


@dataclass(frozen=True)
class _Job:
    position: int
    fault: PlantedFault
    seed: int
    budget: float

    @property
    def on(self) -> Sequence[str]:
        return (self.fault.device,)

    @property
    def timeout(self) -> float:
        return self.budget + _GRACE_SECONDS

    def results(self, mark: Mark) -> Iterator[MutationRun]:
        mark(self.fault.name)
        yield hunt(self.fault, self.seed, self.budget)

    def resumed(self, done: int, death: Death | None) -> _Job | None:
        return None if death or done else self


def hunt_all(
    faults: Sequence[PlantedFault], *, seed: int, budget: float, jobs: int
) -> Iterator[MutationRun]:
    """The mutation run of each fault, in order, until a signal interrupts them."""
    work = (_Job(position, fault, seed, budget) for position, fault in enumerate(faults))
    ended: dict[int, MutationRun] = {}
    given = 0
    with Runner.local(jobs) as runner:
        for job, result in filter(None, runner.events(work)):
            assert isinstance(job, _Job)
            if not isinstance(result, Ended):
                ended[job.position] = result
            elif result.error:
                ended[job.position] = MutationRun(job.fault, error=str(result.error))
            while given in ended:
                yield ended[given]
                given += 1
    yield from (ended[position] for position in sorted(ended) if position > given)


@dataclass(frozen=True)
class _MutantJob:
    mutant: Mutant
    sample: tuple[Mutant, ...]
    seed: int
    budget: float
    patience: float
    on: Sequence[str] = DEFAULT_EXECUTORS
    timeout: float = math.inf  # it keeps to its budget itself

    def results(self, mark: Mark) -> Iterator[MutantRun]:
        yield run_mutant(self.mutant, self.sample, self.seed, self.budget, self.patience)

    def resumed(self, done: int, death: Death | None) -> _MutantJob | None:
        return None if death or done else self


def run_mutants(
    sample: Sequence[Mutant], *, seed: int, budget: float, patience: float, jobs: int
) -> Iterator[tuple[Mutant, MutantRun | Exception]]:
    """Each mutant's run or what ended it, as they finish, until a signal interrupts them."""
    work = (_MutantJob(mutant, tuple(sample), seed, budget, patience) for mutant in sample)
    with Runner.local(jobs) as runner:
        for job, result in filter(None, runner.events(work)):
            assert isinstance(job, _MutantJob)
            if ended := result.error if isinstance(result, Ended) else result:
                yield job.mutant, ended
