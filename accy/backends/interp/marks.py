"""Marks say how far a value can be trusted. They travel with it, and the larger one prevails."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from accy.backends.interp.rounding import Lanes

DECIDED = 0
# A NaN on every executor, but of any sign and payload.
ANY_NAN = 1
# An executor may rightly give another value.
UNDECIDED = 2
# In memory this is the mark itself. A loaded value has a larger one, which names the load.
UNINITIALIZED = 3


def filled(marks: Sequence[Lanes | None]) -> list[Lanes]:
    return [np.int64(DECIDED) if each is None else each for each in marks]


def merge(*marks: Lanes | None) -> Lanes | None:
    """The marks of a value computed from others. None stands for no mark in any lane."""
    present = [mark for mark in marks if mark is not None]
    return functools.reduce(np.maximum, present) if present else None
