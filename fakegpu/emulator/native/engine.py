"""When a program's launches go to the native engine."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping

import numpy as np

from accy.ir import AccyError
from accy.ir.targets import TensorCore
from accy.sanitizer import Storage
from fakegpu.emulator.execution.frames import Context
from fakegpu.emulator.linking.decoder import Program
from fakegpu.emulator.native.control import dispatcher_text
from fakegpu.emulator.native.handlers import handler_text, load
from fakegpu.emulator.native.lowering import is_supported, lower
from fakegpu.emulator.native.regions import GlobalMemory
from fakegpu.emulator.native.state import Status
from fakegpu.emulator.native.values import Untraceable
from fakegpu.emulator.native.workers import Dispatcher, Linked, Run

def chosen_engine() -> str:
    return os.environ.get("ACCY_EMULATOR_ENGINE", "").strip() or "auto"


class Engine:
    def __init__(self, program: Program, core: TensorCore) -> None:
        self._program, self._core = program, core
        self.is_possible = is_supported(program)
        self.linked: Linked | None = None
        self._written: set[str] = set()
        self.status = None

    def prepare(self) -> None:
        try:
            lowered = lower(self._program, self._core)
            texts = {each: handler_text(each) for each in set(lowered.signatures)}
        except Untraceable as error:
            self.is_possible = False
            self.status = error
            return
        addresses = {signature: load(text) for signature, text in texts.items()}
        words = lowered.words.copy()
        words[lowered.places] = [addresses[each] for each in lowered.signatures]
        self.linked = Linked(self._program, lowered, words, Dispatcher(load(dispatcher_text())))

    def run(self, context: Context, originals: Mapping[Storage, Storage]) -> bool:
        while True:
            memory = GlobalMemory(context, originals, self._written, self.linked.lowered.granules["global"])
            run = Run(self.linked, context, memory)
            self.status = run.run()
            if self.status == Status.DONE:
                run.publish_logs()
                return True
            memory.undo()
            if self.status != Status.UNSHADOWED:
                return False
            self._written |= run.written
