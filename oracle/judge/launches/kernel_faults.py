"""The faults of a kernel's author: collecting the sanitizer's, and giving each a signature."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from accy.ir import AccyError, Array, Kernel, Source
from accy.ptx_kernel import PtxKernel
from accy.runtime.device import Device
from accy.runtime.interp import SanitizedDevice
from oracle.judge.identity import identify, ranks
from oracle.judge.outcomes import (
    AUTHOR,
    Fault,
    FaultError,
    Trial,
    as_fault,
)
from oracle.truth import Enclosure
from properties import Launch
from reports.settings import Identity

# The faults that end a launch at a line of their own. Any line of an endless loop may be its last.
AT_ONE_LINE = ("out_of_bounds", "misaligned", "assertion")
# The kinds of error that mean a wrong call, and no fault of the kernel.
_USAGE = ("bad_ptx", "bad_launch", "bad_arity", "format_mismatch", "no_kernel", "limit")

# By position, what a buffer holds on the interpreter, and what it may hold elsewhere.
Results: TypeAlias = Mapping[int, tuple[Array, Enclosure]]


@dataclass
class Run:
    """The result of one launch. Nothing is `observed` if a fault stopped it."""

    observed: dict[int, Array] = field(default_factory=dict)
    interpreted: Results = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    benign: Sequence[str] = ()


def in_kernel(
    fault: Fault,
    identity: Identity | None,
    kernel: Kernel | PtxKernel,
    places: Sequence[Source],
    buffer: str,
) -> Fault:
    """`fault` with its signature. One at known lines is the same in any launch of the kernel."""
    instance = ""
    if identity:
        lines = ranks(identity, kernel, places)
        instance = f"{identity.code} {buffer} {lines}" if lines else identity.case
    return replace(fault, stage=AUTHOR, site=f"{fault.cause} in {fault.what}", instance=instance)


class KernelFaults:
    def __init__(self, trial: Trial, launch: Launch, what: str) -> None:
        self.trial, self.launch, self.what = trial, launch, what

    @contextmanager
    def collecting(self, run: Run, device: Device) -> Iterator[None]:
        """Let a launch run past its races and uninitialised values, so that none hides another."""
        if not isinstance(device, SanitizedDevice):
            yield
            return
        with device.collecting() as found:
            try:
                yield
            finally:
                run.benign = list(found.benign)
                for error in found.errors:
                    fault = as_fault(error, AUTHOR, self.what)
                    run.faults.append(self._in_kernel(fault, error.places, error.buffer))

    @contextmanager
    def stopping(self, run: Run) -> Iterator[None]:
        """Record the fault that stops the launch, if any does."""
        try:
            yield
        except FaultError as error:
            cause, places = error.__cause__, []
            if isinstance(cause, AccyError):
                if cause.kind in _USAGE and isinstance(self.launch.kernel, PtxKernel):
                    raise cause from None
                places = [cause.source] if cause.source and cause.kind in AT_ONE_LINE else []
            run.faults.append(self._in_kernel(error.fault, places))

    def _in_kernel(self, fault: Fault, places: Sequence[Source], buffer: str = "") -> Fault:
        named = replace(fault, what=self.what)
        return in_kernel(named, self._identity, self.launch.kernel, places, buffer)

    def in_buffer(self, fault: Fault, cause: str, position: int) -> Fault:
        name = self.launch.kernel.param_names[position]
        instance = f"{self._identity.case} {name}" if self._identity else ""
        return replace(fault, stage=AUTHOR, site=f"{cause} in {self.what}", instance=instance)

    @functools.cached_property
    def _identity(self) -> Identity | None:
        return self.trial.identity or (identify(self.launch) if self.trial.must_decide else None)
