"""However the interpreter interleaves a race-free kernel's threads, decided results stay put."""

import random

import numpy as np

from accy.backends.interp import launch as launching
from accy.runtime.handles import Buffer
from accy.runtime.interp import InterpreterDevice
from accy.sanitizer import LoopMonitor, Verdict
from accy.sanitizer.taint import DECIDED
from accy.tracing import rewrite
from properties.kernels.suite import cases


def without_active_mask(trace, op):
    """Lanes that have been made to yield are no longer active together."""
    return trace.emit("block_size", axis="x") if op.name == "active_mask" else None


def decided(case):
    """The decided elements of each buffer after the launch."""
    launch, device = case.function, InterpreterDevice(tracks_exemptions=True)
    args = launch.arguments(case.inputs[0].arrays)
    for position, arg in enumerate(args):
        if isinstance(arg, np.ndarray) and arg.ndim:
            args[position] = device.alloc(arg.dtype, arg.size)
            device.upload(args[position], arg)
    module = device.load(rewrite(launch.kernel, without_active_mask))
    shape = {"grid": launch.grid, "block": launch.block, "shared_bytes": launch.shared_bytes}
    device.launch(module, args=args, **shape)
    buffers = [arg for arg in args if isinstance(arg, Buffer)]
    return [device.download(x)[device.exemptions(x) == DECIDED].tobytes() for x in buffers]


def compare(batch, monkeypatch):
    rng, verdicts = random.Random(batch), [Verdict.GO_ON, Verdict.YIELD]
    for case in cases(0, batch):
        in_step = decided(case)
        with monkeypatch.context() as patch:
            patch.setattr(LoopMonitor, "trip", lambda monitor, view: rng.choice(verdicts))
            patch.setattr(launching, "_BATCH_LANES", rng.choice([1, 100, 10_000]))
            assert decided(case) == in_step, case.name
        yield in_step


def test_yielding_at_random_in_small_batches_changes_no_decided_result(monkeypatch):
    digests = [buffers[0] for batch in range(2) for buffers in compare(batch, monkeypatch)]
    assert sum(map(bool, digests)) > len(digests) / 2
