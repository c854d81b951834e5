"""The race detector against a plain model, in which each thread keeps the set of all it knows."""

import functools
import random
from collections import defaultdict

import numpy as np
import pytest

import accy
from accy.ir import Source
from accy.sanitizer.checker import Checker
from accy.sanitizer.findings import Findings
from accy.sanitizer.memory import Memory
from accy.sanitizer.storage import Storage
from accy.sanitizer.threads import Access, Batch, Grid

THREADS = 34
ACTORS = [block * THREADS + rank for block in range(3) for rank in (0, 1, 2, 33)]
CONFLICTS = {
    "read": {"write", "update"},
    "write": {"read", "write", "update", "poll"},
    "update": {"read", "write"},
    "poll": {"write"},
}


class Model:
    def __init__(self):
        self.known, self.released, self.seen, self.offered = (defaultdict(set) for _ in range(4))
        self.accesses = []

    def races(self, kind, threads, cell):
        if kind == "write" and len(threads) > 1:
            return True
        rivals = {n for n, (k, c) in enumerate(self.accesses) if c == cell and k in CONFLICTS[kind]}
        return any(rivals - self.known[thread] for thread in threads)

    def access(self, kind, threads, cell):
        for thread in threads:
            self.known[thread].add(len(self.accesses))
            self.accesses.append((kind, cell))
            if kind in ("update", "poll"):
                self.seen[thread] |= self.offered[cell]
            if kind == "update":
                self.offered[cell] |= self.released[thread]
            if kind == "write":
                self.offered[cell] = set()

    def fence(self, thread, scope):
        for events, block, its_scope in self.seen[thread]:
            if block == thread // THREADS or scope == its_scope == "device":
                self.known[thread] |= events
        self.released[thread].add((frozenset(self.known[thread]), thread // THREADS, scope))

    def meet(self, threads, tables):
        for table in tables:
            union = set().union(*(table[thread] for thread in threads))
            table.update({thread: set(union) for thread in threads})


class Subject:
    """Three blocks in two batches, on four words of global memory."""

    def __init__(self, checker=None):
        grid, storage = Grid("fuzz", (3, 1, 1), (THREADS, 1, 1), checker), Storage(16)
        storage.upload(np.zeros(4, np.int32))
        self.batches = Batch(grid, 0, 2), Batch(grid, 2, 1)
        self.memory = Memory.of("x", storage, np.int32)

    def who(self, threads, site=None):
        batch = self.batches[threads[0] >= 2 * THREADS]
        return Access(batch, np.array(threads) - batch.first_thread, site)

    def access(self, kind, threads, cell, site=None):
        who, index, one = self.who(threads, site), np.int64(cell), np.int32(1)
        {
            "read": lambda: self.memory.load(who, index),
            "write": lambda: self.memory.store(who, index, one),
            "update": lambda: self.memory.atomic(who, "add", index, one),
            "poll": lambda: self.memory.atomic_load(who, index),
        }[kind]()


def synchronize(rng, model, subject, thread):
    block = list(range(thread - thread % THREADS, thread - thread % THREADS + THREADS))
    warp = block[:32] if thread in block[:32] else block[32:]
    batch, lanes, *_ = subject.who([thread])
    choice = rng.choice(["barrier", "warp_barrier", "meet", "all fence", "block", *["device"] * 3])
    if choice in ("block", "device"):
        model.fence(thread, choice)
        batch.fence(lanes, choice)
    elif choice == "all fence":
        for each in block:
            model.fence(each, "device")
        batch.fence(subject.who(block).lanes)
    elif choice == "meet":
        pair = sorted(rng.sample([each for each in ACTORS if each in block], 2))
        model.meet(pair, [model.known])
        batch.partial_barrier(subject.who(pair).lanes, np.zeros(2, int))
    else:
        threads = block if choice == "barrier" else warp
        model.meet(threads, [model.known, model.released, model.seen])
        getattr(batch, choice)(subject.who(threads).lanes)


def play(seed):
    """Race-free steps, which must pass, and then a race, which must not."""
    rng, model, subject = random.Random(seed), Model(), Subject()
    actors, calm = sorted(rng.sample(ACTORS, rng.randint(2, 6))), rng.randint(5, 150)
    for step in range(400):
        thread = rng.choice(actors)
        if rng.random() < 0.4:
            synchronize(rng, model, subject, thread)
            continue
        cell = rng.randrange(3)
        kinds = ["update", "poll"] if cell else ["read", "read", "write", *CONFLICTS]
        mates = [each for each in actors if (each < 2 * THREADS) == (thread < 2 * THREADS)]
        threads = sorted({thread, *(each for each in mates if rng.random() < 0.15)})
        access = rng.choice(kinds), threads, cell
        if not model.races(*access):
            model.access(*access)
            subject.access(*access)
        elif step > calm:
            with pytest.raises(accy.AccyError, match="in a race"):
                subject.access(*access)
            return True
    return False


def test_races_are_those_of_the_plain_model():
    assert sum(play(seed) for seed in range(50)) > 35


def play_on(seed, checker, expected):
    """Steps that may race, each from one of a few lines. `expected` gets the pairs that do."""
    rng, model, subject, lines = random.Random(seed), Model(), Subject(checker), []
    actors = sorted(rng.sample(ACTORS, rng.randint(2, 6)))
    for _ in range(60):
        thread = rng.choice(actors)
        if rng.random() < 0.6:
            synchronize(rng, model, subject, thread)
            continue
        kind, cell = rng.choice([*CONFLICTS, "update", "poll"]), rng.randrange(2)
        line = Source(kind, rng.randrange(3))
        for n, (earlier, its_cell) in enumerate(model.accesses):
            if its_cell == cell and earlier in CONFLICTS[kind] and n not in model.known[thread]:
                expected.add(tuple(sorted([line, lines[n]])))
        lines.append(line)
        model.access(kind, [thread], cell)
        subject.access(kind, [thread], cell, line)


def test_collected_races_are_all_those_of_the_plain_model():
    for seed in range(40):
        found, expected = Findings(), set()
        checker = Checker(found)
        checker.run(functools.partial(play_on, seed, checker, expected))
        assert {error.places for error in found.errors} == expected, seed
