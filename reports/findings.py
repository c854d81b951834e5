"""A finding: one thing that went wrong, with the case that shows it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from accy.ir import Array, Kernel, Program
from accy.ptx_kernel import PtxKernel
from reports.evidence import Answer, Listing, Mismatch

_INSTANCE = re.compile(r"(?<=-[0-9a-f]{8})-[0-9a-f]{8}$")


class Cause(StrEnum):
    """Why a value is wrong."""

    FLUSH = "subnormal flushed to zero"
    CONTRACTION = "contraction"
    DOUBLE_ROUNDING = "double rounding"
    ROUNDING = "wrong rounding mode"
    EXCESS = "excess precision"
    MISSING_WRAP = "missing wrap"
    UNWRITTEN = "unwritten output"
    NEVER_WRITTEN = "output never written"
    OVERWRITTEN = "overwritten input"
    TAIL = "tail only"
    LOST_NAN = "lost NaN"
    UNEXPECTED_NAN = "unexpected NaN"
    NAN_BITS = "NaN's bits changed"
    SIGN_OF_ZERO = "sign of zero"
    UNKNOWN = "wrong value"
    INACCURATE = "error too large"
    TF32 = "TF32 precision"
    ACCUMULATOR = "narrow accumulator"
    NOT_FINITE = "NaN or infinity"

    @classmethod
    def statistical(cls) -> tuple[Cause, ...]:
        """The causes that the statistical test of accuracy gives."""
        return cls.INACCURATE, cls.TF32, cls.ACCUMULATOR, cls.NOT_FINITE

    @classmethod
    def incidental(cls) -> tuple[Cause, ...]:
        """The causes that almost any fault can resemble by chance on some inputs."""
        return cls.LOST_NAN, cls.UNEXPECTED_NAN, cls.NAN_BITS, cls.SIGN_OF_ZERO


class Size(NamedTuple):
    """A case's size: its ops, not counting constants, and its input elements."""

    ops: int
    elements: int


@dataclass(frozen=True, eq=False)
class Finding:
    """`what` is the op or kind of kernel at fault, and `origin` where the case came from.

    `inputs` has an array for each of the program's inputs, or for each of a kernel's parameters;
    `settings` has the rest: the target, a kernel's grid. `agreeing` executors got it right, and
    it was seen `also_on` others. `site` tells it from other faults of its stage, and in a user's
    code `instance` tells it from others at that site. The freedoms in `allowed_by` would together
    have allowed it. `reduced` is its case's size before and after.

    `reference` is a launch's, and `reproducer` a script that shows the fault without accy. Of
    findings with one signature, the lowest `sort_key` is kept; it is fixed before any reducing, so
    that shards agree with a whole run. One that was read from a file keeps its `saved_signature`.
    """

    kind: str
    executor: str
    stage: str
    cause: str
    what: str
    program: Program | Kernel | PtxKernel
    inputs: tuple[Array, ...] = field(repr=False)
    origin: str = ""
    detail: str = ""
    mismatch: Mismatch | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    agreeing: tuple[str, ...] = ()
    occurrences: int = 1
    site: str = ""
    allowed_by: tuple[str, ...] = ()
    also_on: frozenset[str] = frozenset()
    is_generated: bool = False
    reduced: tuple[Size, Size] | None = None
    answers: tuple[Answer, ...] = ()
    code: tuple[Listing, ...] = field(default=(), repr=False)
    reference: Program | None = None
    reproducer: str = field(default="", repr=False)
    sort_key: tuple[int, ...] = ()
    saved_signature: str = ""
    instance: str = ""
    # For a launch that `accy emulate` saw, a snapshot of the memory that its `inputs` point into.
    memory: Mapping[str, Array] = field(default_factory=dict, repr=False)

    @property
    def executors(self) -> tuple[str, ...]:
        """Every executor that it was seen on, starting with the case's own."""
        return self.executor, *sorted(self.also_on - {self.executor})

    @property
    def signature(self) -> str:
        """A name that is safe as a folder's, and is the same for any case and machine."""
        if self.saved_signature:
            return self.saved_signature
        identity = f"{self.stage}\n{self.site}"
        words = re.findall("[a-z0-9]+", identity.lower())
        general = f"{'-'.join(words)[:48].strip('-')}-{_digest(identity)}"
        return f"{general}-{_digest(self.instance)}" if self.instance else general

    def may_replace(self, signature: str) -> bool:
        """Whether that is another signature of the same stage and site, as before an edit."""
        own = _INSTANCE.sub("", self.signature)
        return signature != self.signature and _INSTANCE.sub("", signature) == own

    @property
    def preference(self) -> tuple[tuple[int, ...], str, str]:
        """A total order on the cases of one signature."""
        return self.sort_key, self.origin, self.executor

    @property
    def named_inputs(self) -> dict[str, Array]:
        return dict(zip(input_names(self.program), self.inputs, strict=True))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def input_names(function: Program | Kernel | PtxKernel) -> tuple[str, ...]:
    if isinstance(function, Program):
        return tuple(port.name for port in function.inputs)
    return function.param_names
