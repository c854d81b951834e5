"""One program's native code, and the runs of it."""

from __future__ import annotations

from collections.abc import Generator

from accy.backends.cpu.toolchain import host_target
from accy.ir import AccyError
from accy.ir.targets import TensorCore
from fakegpu.emulator.execution.engines import Estimate
from fakegpu.emulator.execution.frames import Context
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.native.control import dispatcher_text
from fakegpu.emulator.native.handlers import Signature, handler_text, load
from fakegpu.emulator.native.lowering import lower
from fakegpu.emulator.native.regions import GlobalMemory
from fakegpu.emulator.native.shadow import MOST_BLOCKS
from fakegpu.emulator.native.state import Status
from fakegpu.emulator.native.values import Untraceable
from fakegpu.emulator.native.workers import Dispatcher, Linked, Run

# About the seconds that a handler takes to be written and loaded, and to be compiled as well.
_CACHED_SECONDS, _COLD_SECONDS = 0.003, 0.015

_addresses: dict[Signature, int] = {}


class Engine:
    def __init__(self, linked: Linked) -> None:
        self._linked = linked
        # The names of the buffers that earlier runs have read and then written.
        self._written: set[str] = set()

    def run(self, context: Context) -> Run | None:
        """The run, if the launch has no fault. Otherwise memory is as it was.

        `context` is that of the first block alone.
        """
        grid, granule = context.batch.grid, self._linked.lowered.granules["global"]
        if grid.cluster_size > 1 or grid.block_count > MOST_BLOCKS:
            return None
        while True:
            run = Run(self._linked, context, GlobalMemory(context, self._written, granule))
            if (status := run.run()) == Status.DONE:
                return run
            run.memory.undo()
            if status != Status.UNSHADOWED:
                return None
            self._written |= run.written


def build(program: Program, core: TensorCore) -> Generator[Estimate, None, Engine | None]:
    """Yields before each handler that this process lacks. Returns None if one cannot be made."""
    try:
        host_target()
    except AccyError:
        return None
    try:
        lowered = lower(program, core)
        missing = [each for each in dict.fromkeys(lowered.signatures) if each not in _addresses]
        for i, signature in enumerate(missing):
            yield Estimate(_CACHED_SECONDS, _COLD_SECONDS * (len(missing) - i))
            _addresses[signature] = load(handler_text(signature))
    except Untraceable:
        return None
    words = lowered.words.copy()
    words[lowered.places] = [_addresses[each] for each in lowered.signatures]
    return Engine(Linked(program, lowered, words, Dispatcher(load(dispatcher_text()))))
