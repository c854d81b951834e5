"""From the tables' rows to cases.

A default run has the same programs for every seed, and only their inputs differ. Later batches go
round the rows again, with each extent moved a little.
"""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace

from properties.cases import Case
from properties.inputs import choose_inputs
from properties.thresholds import attention, convolutions, elementwise, graphs, matmuls, reductions
from properties.thresholds.rows import Row

ROWS = tuple(
    row
    for table in (graphs, elementwise, reductions, matmuls, convolutions, attention)
    for row in table.ROWS
)
BATCHES = 48

_LEAST_MOVED = 8
# The sums of the first are exact at any length. The second has every digit, and a NaN or the like.
_KINDS = "small_integers", "one_special"


def _moved(row: Row, rng: random.Random) -> Row:
    extents = (n + rng.randint(-2, 2) * (n >= _LEAST_MOVED) for n in row.extents)
    return replace(row, extents=tuple(extents))


def cases(seed: int, batch: int) -> Iterator[Case]:
    rng = random.Random(repr(("thresholds", seed, batch)))
    for fixed in ROWS[batch % BATCHES :: BATCHES]:
        row = fixed if batch < BATCHES else _moved(fixed, rng)
        program = row.program()
        kinds = _KINDS[:1] if row.devices.is_large else _KINDS
        inputs = choose_inputs(program, seed=rng.getrandbits(64), kinds=kinds)
        yield Case(str(row), program, inputs, devices=row.devices)
