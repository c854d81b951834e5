"""Launches on a chosen engine, with all that can be seen of them afterwards."""

from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

import accy
from fakegpu.emulator.native import engine, workers


class Uninitialized(NamedTuple):
    """An argument: a buffer that nothing has written."""

    nbytes: int


@contextmanager
def using(setting, threads=1):
    """A list that says of each launch that the native engine tries whether it finished.

    With several `threads`, they all start at once, and pause often.
    """
    finished, run = [], engine.Engine.run

    def noting(self, context):
        result = run(self, context)
        finished.append(result is not None)
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCY_EMULATOR_ENGINE", setting)
        patch.setenv("ACCY_NUM_THREADS", str(threads))
        patch.setattr(engine.Engine, "run", noting)
        if threads > 1:
            patch.setattr(workers, "_BUDGET", 256)
        yield finished


class Outcome(NamedTuple):
    findings: list
    memory: list
    logs: list


def outcome(module, args, *, is_logged=False, **shape):
    """An array that is passed twice is one buffer."""
    device, buffers, logs = module.device, {}, {}
    for each in args:
        if isinstance(each, Uninitialized):
            buffers[id(each)] = device.alloc(np.uint8, each.nbytes)
        elif isinstance(each, np.ndarray):
            buffers[id(each)] = device.alloc(each.dtype, each.size)
            device.upload(buffers[id(each)], each)
    if is_logged:
        module = replace(module, loaded=replace(module.loaded, logs=logs))
    fatal = []
    with device.collecting() as found:
        try:
            device.launch(module, args=[buffers.get(id(x), x) for x in args], **shape)
        except accy.AccyError as error:
            fatal.append(error)
    storages = [each.storage for each in buffers.values()]
    return Outcome(
        [*(f"{x.kind}: {x.message}" for x in (*found.errors, *fatal)), *found.benign],
        [*map(contents, storages)],
        [_ranges(logs[each]) for each in storages if each in logs],
    )


def contents(storage):
    taint = storage.taint_of(span := slice(0, storage.nbytes))
    return storage.data[span].tobytes(), bytes(storage.nbytes) if taint is None else taint.tobytes()


def _ranges(log):
    return {use: [each.tolist() for each in runs] for use, runs in log.ranges().items()}


def agreed(text, args, *, threads=(1,), **options):
    """The findings, and whether the native engine finished. No engine may differ from another."""
    module, verdicts = accy.device("emu").load(text), set()
    with using("reference"):
        expected = outcome(module, args, **options)
    for count in threads:
        with using("native", count) as finished:
            found = outcome(module, args, **options)
        assert found.findings == expected.findings
        assert found.logs == expected.logs
        is_same = found.memory == expected.memory
        assert is_same, "the engines leave different bytes or taint"
        verdicts.add(finished == [True])
    assert len(verdicts) == 1, "the number of threads decides whether the native engine finishes"
    return expected.findings, verdicts.pop()
