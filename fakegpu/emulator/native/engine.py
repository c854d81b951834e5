"""One program's native code, and the runs of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from accy.ir import AccyError
from accy.ir.targets import TensorCore
from accy.sanitizer import Storage
from fakegpu.emulator.execution.frames import Context
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.native.control import dispatcher_text
from fakegpu.emulator.native.handlers import handler_text, load
from fakegpu.emulator.native.lowering import lower
from fakegpu.emulator.native.regions import GlobalMemory
from fakegpu.emulator.native.shadow import MOST_BLOCKS
from fakegpu.emulator.native.state import Status
from fakegpu.emulator.native.values import Untraceable
from fakegpu.emulator.native.workers import Dispatcher, Linked, Run


class Engine:
    def __init__(self, linked: Linked) -> None:
        self._linked = linked
        # The names of the buffers that earlier runs have written.
        self._written: set[str] = set()

    def run(self, context: Context, originals: Mapping[Storage, Storage] = {}) -> Run | None:
        """The run, if the launch has no fault. Otherwise memory is as it was.

        `context` is that of the first block alone, and `originals` are as for `GlobalMemory`.
        """
        grid, granule = context.batch.grid, self._linked.lowered.granules["global"]
        status = Status.UNSHADOWED
        while (
            status == Status.UNSHADOWED
            and grid.cluster_size == 1
            and grid.block_count <= MOST_BLOCKS
        ):
            run = Run(
                self._linked, context, GlobalMemory(context, originals, self._written, granule)
            )
            if (status := run.run()) == Status.DONE:
                return run
            run.memory.undo()
            self._written |= run.written
        return None


def build(program: Program, core: TensorCore, is_wanted: Callable[[], bool]) -> Engine | None:
    """None if the program or the host does not allow it, or as soon as it is not wanted."""
    try:
        lowered = lower(program, core)
        texts = {
            each: handler_text(each) for each in dict.fromkeys(lowered.signatures) if is_wanted()
        }
        addresses = {signature: load(text) for signature, text in texts.items() if is_wanted()}
        if not is_wanted():
            return None
        dispatch = Dispatcher(load(dispatcher_text()))
    except Untraceable:
        return None
    except AccyError as error:
        if error.kind != "no_device":
            raise
        return None
    words = lowered.words.copy()
    words[lowered.places] = [addresses[each] for each in lowered.signatures]
    return Engine(Linked(program, lowered, words, dispatch))
