"""Of the many loads that one line makes, the one that races with a later store is found."""

import numpy as np
import pytest

from accy.ir import Source
from accy.sanitizer import (
    Access,
    Batch,
    Checker,
    Findings,
    Grid,
    Memory,
    Storage,
    require_initialized,
    shadow,
)

LOADS = 5


def launch(*, stored, used, is_narrow=False, loads_before_barrier=0):
    """Thread 0 loads each word in turn and uses one of them. Then thread 40 stores to one."""
    found, storage = Findings(), Storage(4 * LOADS)
    storage.upload(np.zeros(LOADS, np.uint32))
    checker = Checker(found, allows_benign=True)

    def once():
        batch = Batch(Grid("k", (1, 1, 1), (64, 1, 1), checker), 0, 1)
        reader = Access(batch, np.array([0]), Source("k.cu", 1))
        writer = Access(batch, np.array([40]), Source("k.cu", 2))
        memory = Memory.of("x", storage, np.uint32)
        if loads_before_barrier:
            memory = Memory.shared("x", storage.nbytes, batch, np.uint32)
            memory.allocation.storage.upload(np.zeros(LOADS, np.uint32))
            for _ in range(loads_before_barrier):
                memory.load(reader, np.array([stored]))
            batch.barrier(batch.lanes)
        for i in range(LOADS):
            _, taint = memory.load(reader, np.array([i]))
            if i == used:
                require_initialized(reader, taint, "branches on")
        if is_narrow:
            memory.view(np.uint8).store(writer, np.array([4 * stored + 3]), np.ones(1, np.uint8))
        else:
            memory.store(writer, np.array([stored]), np.ones(1, np.uint32))

    checker.run(once)
    return [error.kind for error in found.errors], len(found.benign)


FAULT, BENIGN = (["race"], 0), ([], 1)


@pytest.mark.parametrize("options", [{}, {"is_narrow": True}, {"loads_before_barrier": 3}], ids=str)
def test_a_race_is_a_fault_exactly_if_the_load_in_it_is_used(options):
    for stored, used in np.ndindex(LOADS, LOADS):
        expected = FAULT if stored == used else BENIGN
        assert launch(stored=stored, used=used, **options) == expected, (stored, used)


def test_a_race_with_a_forgotten_load_is_a_fault_since_its_value_may_be_used(monkeypatch):
    monkeypatch.setattr(shadow, "_HISTORY_LIMIT", 2 * (1 + shadow._ENTRY_COST))
    verdicts = [launch(stored=stored, used=None) for stored in range(LOADS)]
    assert verdicts == [FAULT] * (LOADS - 2) + [BENIGN] * 2
