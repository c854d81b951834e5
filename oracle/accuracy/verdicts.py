"""What the accuracy standard says of a result, as data and in words."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

from accy.ir import Array, Op

Status: TypeAlias = Literal["passed", "failed", "inconclusive"]
Pattern: TypeAlias = Literal[
    "not_finite", "row", "column", "tile_edge", "tile", "scale", "scattered", "everywhere"
]

# What each allowance is called when it explains a failure.
EXPLANATIONS = {
    "approx": "an approximate tanh",
    "flush": "flushing narrow subnormals to zero",
    "f32_accumulator": "an f32 accumulator",
    "tf32": "TF32 matmuls",
    "f16_accumulator": "an f16 accumulator",
    "bf16_accumulator": "a bf16 accumulator",
}

# For each reason to be inconclusive: what the op does, and what to try.
ADVICE = {
    "growth": (
        "loses so much precision that a wrong result could not be told from a right one",
        "Try inputs of a smaller range, a wider dtype at that op, or check the values before it.",
    ),
    "overflow": (
        "may overflow or underflow its dtype on these inputs",
        "Try smaller inputs, or write the reference in a form that stays in range.",
    ),
    "choice": (
        "depends on a choice so close that rounding can reverse it",
        "Try other inputs, or check the values that are compared.",
    ),
    "long_sum": (
        "sums so many terms that its rounding errors could hide a missing one",
        'Try small integers, which sum exactly, or standard="accuracy" to judge only the error.',
    ),
    "drift": (
        "has an error that adding so many terms one by one would explain, but so would a bug",
        "Try a shorter axis, or sum in blocks.",
    ),
    "tie": (
        "sorts equal values, which may come in any order",
        "Try inputs with no ties, sort with stable=True, or check the indices themselves.",
    ),
    "nan": (
        "gives only NaNs on these inputs, as a wrong result might",
        "Try finite inputs and weights that are in the function's domain.",
    ),
    "singular": (
        "has an operand within rounding error of a pole, a jump or the end of its domain",
        "Try inputs that keep that operand away from there.",
    ),
    "bits": (
        "reads the bits of a value that was rounded",
        "Check the value before that op.",
    ),
    "no_reference": (
        "has no reference",
        "Pass reference= to accy.register_custom_call.",
    ),
    "special": (
        "ends in a NaN or an infinity, and which of the two depends on the formula",
        "Try finite inputs.",
    ),
    "truncation": (
        "has an error that truncating tensor cores would explain, but so would a small bug",
        "Try inputs of both signs, or a larger output.",
    ),
}


@dataclass(frozen=True)
class Failure:
    """`times` is the worst statistic over its limit. It is infinite for a NaN or a wrong integer.

    `where` describes the pattern in words, and `index` is the worst element. `factor` is set for
    the pattern "scale". `explained_by` is an allowance under which the result would not fail.
    """

    times: float
    pattern: Pattern
    where: str
    index: tuple[int, ...]
    observed: float | int
    expected: float | int
    factor: float | None = None
    explained_by: str | None = None

    def __str__(self) -> str:
        size = (
            "wrong" if math.isinf(self.times) else f"the error is {self.times:.3g} times too large"
        )
        what = self.where if self.pattern == "not_finite" else f"{size} {self.where}"
        worst = f"At {list(self.index)} it is {self.observed:.9g}, not {self.expected:.9g}."
        if self.explained_by is None:
            return f"{what}. {worst}"
        cause = EXPLANATIONS[self.explained_by]
        advice = f'If that is intended, allow "{self.explained_by}".'
        return f"{what}. {worst} That is the error of {cause}. {advice}"


@dataclass(frozen=True)
class Doubt:
    """Why an output is inconclusive. `reason` is a key of `ADVICE`."""

    reason: str
    op: Op | None

    def __str__(self) -> str:
        problem, advice = ADVICE[self.reason]
        source = f" at {self.op.source}" if self.op and self.op.source else ""
        return f"{self.op.name if self.op else 'the program'}{source} {problem}. {advice}"


@dataclass(frozen=True, eq=False)
class OutputVerdict:
    """The arrays cover the elements that were judged: all of them, or `output[np.ix_(*sample)]`.

    `z` is each error in standard deviations, and is the map to show. Every element is in exactly
    one of `failed`, `passed` and `inconclusive`.
    """

    name: str
    status: Status
    sample: tuple[Array, ...] | None
    expected: Array
    sigma: Array
    z: Array
    failed: Array
    passed: Array
    inconclusive: Array
    # The worst statistic over its limit, which is at most 1 unless the output failed.
    ratio: float
    failure: Failure | None = None
    doubt: Doubt | None = None
    # For a sample, how it was chosen and how the other elements were checked.
    coverage: str = ""

    def __str__(self) -> str:
        open_ = int(self.inconclusive.sum())
        counts = f"{open_:,} of {self.inconclusive.size:,} elements are inconclusive"
        if self.failure:
            text = f"failed: {self.failure}"
        elif self.status == "inconclusive":
            text = f"is inconclusive: {self.doubt}"
        else:
            text = f"passed, though {counts}." if open_ else "passed."
        return f"{self.name} {text} {self.coverage}".rstrip()


@dataclass(frozen=True, eq=False)
class Verdict:
    outputs: tuple[OutputVerdict, ...]

    @property
    def status(self) -> Status:
        found = {output.status for output in self.outputs}
        if "failed" in found:
            return "failed"
        return "inconclusive" if "inconclusive" in found else "passed"

    @property
    def ratio(self) -> float:
        return max((output.ratio for output in self.outputs), default=0.0)

    def __str__(self) -> str:
        shown = (x for x in self.outputs if x.status == self.status != "passed" or x.coverage)
        return "\n".join([f"Accuracy (statistical): {self.status}", *map(str, shown)])
