"""The assertions that a file makes with `check.*` calls, which the judge evaluates."""

from dataclasses import dataclass

from accy.ir import Constant

# For each call, the attribute that sets its tolerance, and the tolerance without one.
TOLERANCES: dict[str, tuple[str, float]] = {
    "check.expect_eq": ("", 0),
    "check.expect_close": ("max_ulp_difference", 3),
    "check.expect_almost_eq": ("tolerance", 1e-3),
}


@dataclass(frozen=True)
class Check:
    """The call `name`, at `place`, compares an output with a recorded value or another output."""

    name: str
    place: str
    tolerance: float
    output: int
    expected: Constant | int

    @property
    def is_absolute(self) -> bool:
        """Otherwise the tolerance is in ULP."""
        return self.name == "check.expect_almost_eq"
