"""Taint says how far a value can be trusted. A result takes the highest of its operands'."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from accy.arithmetic import Lanes

DECIDED = 0
# A NaN on every executor, but of any sign and payload.
ANY_NAN = 1
# An executor may legally give another value.
UNDECIDED = 2
# Memory holds exactly this. A loaded value has a higher taint, which encodes the load.
UNINITIALIZED = 3
# From here up, the value comes from a load that is in a race. The excess is the race's number.
RACY = 1 << 62


def filled(taint: Sequence[Lanes | None]) -> list[Lanes]:
    return [np.int64(DECIDED) if each is None else each for each in taint]


def merge(*taint: Lanes | None) -> Lanes | None:
    """The taint of a value computed from others. None means that no lane is tainted."""
    present = [each for each in taint if each is not None]
    return functools.reduce(np.maximum, present) if present else None
