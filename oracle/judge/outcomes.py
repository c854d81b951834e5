"""The judge's input, a trial, and its result on one executor, an outcome."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, TypeAlias

from accy.interop.stablehlo.checks import Check
from accy.ir import AccyError, Array, Freedoms, Program
from oracle.executors.interface import SkipError as SkipError
from properties import Launch
from properties.cases import Devices
from properties.inputs import STABILITY_KINDS
from properties.transforms import Derivation
from reports.evidence import Listing, Mismatch
from reports.model import Cell, Verdict
from reports.settings import Identity, Standard

# Entered with an executor's name and what it is about to do, so that a crash can be placed.
Guard: TypeAlias = Callable[[str, str], AbstractContextManager[object]]
RUNNING = "running"

AUTHOR = "the kernel itself"

AGAINST_INTERPRETER = "The interpreter gives the expected bits for the same kernel and inputs."
NO_PTX = "it does not run PTX"
TOO_WIDE = "the contract allows too wide a range for some elements"

_CAUSES = {
    "race": "data race",
    "out_of_bounds": "access out of bounds",
    "misaligned": "misaligned access",
    "uninitialized": "uninitialised value",
    "divergent_barrier": "divergent barrier",
    "assertion": "failed assertion",
    "timeout": "endless loop",
    "crash": "the process died",
    "hang": "it did not finish",
}
_BACK_ENDS = {"llvm": "cpu back end", "ptx": "ptx back end", "kernel": "interp back end"}
_FRAMES_SHOWN = 3
_HARNESS = PurePath(__file__).parents[1]
_LANGUAGE = [_HARNESS.with_name("accy") / folder for folder in ("ir", "tracing", "kernel")]


@dataclass(frozen=True, eq=False)
class Trial:
    """A program or launch on one set of inputs.

    It is counted under `group`. `cells`, if given, are what each output covers. `allow` and `ulps`
    are granted to every executor. A user's own program `must_decide` each of its outputs,
    on inputs that can see something. `derivations` are the transforms that led to the program,
    and `checks` are a StableHLO file's own. If it `is_strict`, what executors declare is ignored.
    A case that came from a user's code keeps the `identity` of that, and `must_write` its outputs
    only if that is what it shows.

    The statistical test of accuracy draws its noise from `seed`. Under the default `standard` it
    backs the enclosures of a user's code, unless `only_enclosures` is set.
    """

    function: Program | Launch
    inputs: tuple[Array, ...]
    group: str
    origin: str
    cells: tuple[Cell, ...] = ()
    allow: Freedoms = frozenset()
    ulps: Mapping[str, float] = field(default_factory=dict)
    must_decide: bool = False
    is_informative: bool = True
    derivations: tuple[Derivation, ...] = ()
    checks: tuple[Check, ...] = ()
    is_strict: bool = False
    identity: Identity | None = None
    must_write: bool = False
    standard: Standard = Standard.DEFAULT
    seed: int = 0
    input_kind: str = ""
    only_enclosures: bool = False
    devices: Devices = field(default_factory=Devices)
    guard: Guard = lambda executor, phase: nullcontext()

    @property
    def is_users(self) -> bool:
        return self.must_decide or self.identity is not None

    @property
    def is_realistic(self) -> bool:
        """Whether its inputs are such as real programs meet, and not extremes of the format."""
        return self.is_informative or self.input_kind in STABILITY_KINDS

    @property
    def backs_enclosures(self) -> bool:
        return self.is_users and not self.only_enclosures

    def settings(self) -> dict[str, Any]:
        """What a saved case needs to be judged by the same rules."""
        standard = self.standard.value if self.standard is Standard.ACCURACY else ""
        settings = {"allow": sorted(self.allow), "ulps": dict(self.ulps), "standard": standard}
        return {key: each for key, each in settings.items() if each}


@dataclass(frozen=True)
class Fault:
    """A finding, before it is joined to its executor and its case. Blame fills an empty `stage`."""

    kind: str
    stage: str
    cause: str
    what: str
    detail: str = ""
    mismatch: Mismatch | None = None
    site: str = ""
    allowed_by: tuple[str, ...] = ()
    code: tuple[Listing, ...] = ()
    reproducer: str = ""
    instance: str = ""


@dataclass(frozen=True)
class Outcome:
    """A verdict for each output. `reason` says why they were skipped or inconclusive.

    `outputs` are what the executor gave, by name. `by_design` is what it declares and needed.
    `benign` describes each race that it had which cannot change a result.
    """

    verdicts: Sequence[Verdict]
    faults: Sequence[Fault] = ()
    reason: str = ""
    is_skipped: bool = False
    outputs: Mapping[str, Array] = field(default_factory=dict)
    by_design: str = ""
    benign: Sequence[str] = ()
    is_statistical: bool = False
    notes: Sequence[str] = ()

    @staticmethod
    def failed(outputs: int, *faults: Fault) -> Outcome:
        return Outcome([Verdict.FAILED] * outputs, faults)

    @staticmethod
    def skipped(outputs: int, reason: str) -> Outcome:
        return Outcome([Verdict.SKIPPED] * outputs, reason=reason, is_skipped=True)

    @property
    def verdict(self) -> Verdict:
        if self.faults:
            return Verdict.FAILED
        if self.is_skipped:
            return Verdict.SKIPPED
        return Verdict.INCONCLUSIVE if Verdict.INCONCLUSIVE in self.verdicts else Verdict.PASSED


class FaultError(Exception):
    """A fault kept an executor from giving any result."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def lines(*remarks: str) -> str:
    """Join the non-empty `remarks` into a fault's detail."""
    return "\n".join(filter(None, remarks))


def back_end(language: str) -> str:
    return _BACK_ENDS.get(language, f"{language} back end")


@contextmanager
def blaming(stage: str, what: str, *also: type[BaseException]) -> Iterator[None]:
    """Turn any `Exception`, and the exception types in `also`, into a fault of `stage`."""
    caught: tuple[type[BaseException], ...] = (Exception, *also)
    try:
        yield
    except (FaultError, SkipError):
        raise
    except caught as error:
        raise FaultError(as_fault(error, stage, what)) from error


@contextmanager
def skipping(*kinds: str) -> Iterator[None]:
    """Make an error of one of these kinds the reason for a skip."""
    try:
        yield
    except AccyError as error:
        if error.kind in kinds:
            raise SkipError(error.message) from None
        raise


def stopped(kind: str, stage: str, what: str, detail: str) -> Fault:
    """The fault for a run that was stopped by the sanitizer, a crash or a timeout."""
    return Fault(kind, stage, _CAUSES[kind], what, detail)


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The stack frames that show where `error` came from, with the innermost last."""
    frames, idle = list(traceback.extract_tb(error.__traceback__)), {_HARNESS}
    # The kernel language raises a refusal anew to name its line. The fault is then its caller's.
    while isinstance(error, AccyError) and isinstance(first := error.__context__, AccyError):
        if first.message != error.message:
            break
        error, idle = first, {_HARNESS, *_LANGUAGE}
        frames += traceback.extract_tb(error.__traceback__)
    frames = [each for each in frames if each.name not in ("require", "__exit__")]
    return [each for each in frames if idle.isdisjoint(PurePath(each.filename).parents)] or frames


def as_fault(error: BaseException, stage: str, what: str) -> Fault:
    if isinstance(error, AccyError) and error.kind in _CAUSES:
        is_placed = error.source is not None and f" at {error.source}" in error.message
        return stopped(error.kind, stage, what, error.message if is_placed else str(error))
    frames = _frames(error)
    label = error.kind if isinstance(error, AccyError) else type(error).__name__
    places = [
        f"in {frame.name}, {PurePath(frame.filename).name}:{frame.lineno}"
        for frame in reversed(frames[-_FRAMES_SHOWN:])
    ]
    detail = "\n".join([f"{label}: {error}", *places])
    return Fault("exception", stage, f"{label} in {frames[-1].name}", what, detail)
