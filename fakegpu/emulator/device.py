"""The emulator as a device."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from accy.backends import Code
from accy.backends.ptx import BACKEND
from accy.backends.ptx.entries import choose_entry, declared_format
from accy.backends.ptx.symbols import global_identifier, user_name
from accy.host.memory import room_for
from accy.ir import TARGETS, AccyError, Array, Format, GpuTarget, Target
from accy.ir.targets import DYNAMIC_SHARED_ALIGNMENT, MAX_STATIC_SHARED_BYTES
from accy.limits import check
from accy.runtime.handles import Buffer, Dispatch, Module, Param
from accy.runtime.interp import SanitizedDevice
from fakegpu.emulator import limits
from fakegpu.emulator.errors import at_line
from fakegpu.emulator.execution.counters import Counts
from fakegpu.emulator.execution.launch import Loaded, initial_bytes, run
from fakegpu.emulator.execution.spaces import global_addresses
from fakegpu.emulator.linking.decoder import Program, decode
from fakegpu.emulator.ordering import Stream, Timeline, Work
from fakegpu.emulator.parsing.parser import parse
from fakegpu.emulator.parsing.syntax import Unit, Variable


def _static_shared_bytes(unit: Unit, program: Program) -> int:
    """ptxas pads up to the alignment of any dynamic array in the module, even an unused one."""
    total = program.bytes_in("shared")
    aligns = [max(each.align, DYNAMIC_SHARED_ALIGNMENT) for each in unit.dynamic_shared]
    return total + -total % max(aligns, default=1)


def _check_memory(unit: Unit, program: Program) -> None:
    check("bytes of static shared memory", program.bytes_in("shared"), MAX_STATIC_SHARED_BYTES)
    check("bytes of local memory", program.bytes_in("local"), limits.LOCAL_BYTES)
    regions = {*unit.variables, *program.params, *program.variables}
    check("variables and parameters", len(regions), limits.REGIONS)


class EmulatedDevice(SanitizedDevice):
    """Runs PTX text with every check of the sanitizer. A launch raises its own fault.

    A thread that skips a barrier or a warp op is a fault in an accy kernel. In PTX that is given
    as text, a thread that has exited counts as having arrived, as the ISA says.

    A kernel that has `griddepcontrol.wait` is taken for a dependent launch if it directly follows
    one that has `griddepcontrol.launch_dependents`.
    """

    name = "emu"
    backend = BACKEND
    target: GpuTarget

    def __init__(self, target: Target | None = None) -> None:
        target = target or TARGETS["sm_90"]
        if not isinstance(target, GpuTarget):
            raise AccyError("unsupported", f"emu runs PTX, and {target.name} is not a GPU")
        self.target = target
        self._counted: list[Counts] | None = None
        # The launches so far, if the last one lets a dependent launch start early.
        self._previous: tuple[Timeline, Stream] | None = None

    @contextlib.contextmanager
    def counting(self) -> Iterator[list[Counts]]:
        """A list that gains the `Counts` of each launch made inside the `with`."""
        outer, counted = self._counted, list[Counts]()
        self._counted = counted
        try:
            yield counted
        finally:
            self._counted = outer
            if outer is not None:
                outer += counted

    def _load(self, code: Code) -> tuple[Loaded, Mapping[str, Buffer]]:
        declared = {
            global_identifier(code.entry, op.attrs["name"]): op
            for op in code.kernel.body.walk()
            if op.name == "global"
        }
        formats = {symbol: op.result.format for symbol, op in declared.items()}
        loaded = self._decode(code.text, code.entry, formats, is_structured=True)
        if len(loaded.program.function.params) != len(code.kernel.param_names):
            raise AccyError("bad_ptx", f"{code.entry} does not have its kernel's parameters")
        return loaded, {
            declared[variable.name].attrs["name"]: buffer
            for variable, buffer in loaded.storage.items()
            if variable.name in declared
        }

    def _load_text(self, text: str, entry: str | None) -> Module:
        loaded = self._decode(text, entry, {}, is_structured=False)
        function = loaded.program.function
        return Module(
            self,
            user_name(function.name),
            tuple(Param(user_name(param.name), None) for param in function.params),
            loaded,
            {user_name(variable.name): buffer for variable, buffer in loaded.storage.items()},
            block=function.required_block,
            static_shared_bytes=loaded.static_shared_bytes,
        )

    @room_for("this module of PTX")
    def _decode(
        self, text: str, entry: str | None, formats: Mapping[str, Format], is_structured: bool
    ) -> Loaded:
        unit = parse(text)
        unit.require_entry()
        if unit.sm > self.target.sm or (unit.is_specific and unit.sm != self.target.sm):
            name = f"sm_{unit.sm}{'a' * unit.is_specific}"
            newer = AccyError("unsupported", f"it is for {name}, not {self.target.name}")
            raise at_line(unit.target_line, newer)
        function = unit.entries[choose_entry(list(unit.entries), entry)]
        try:
            program = decode(unit, function, is_structured)
            _check_memory(unit, program)
        except AccyError as error:
            raise at_line(function.line, error) from None
        addresses = dict(zip(unit.variables, global_addresses(len(unit.variables)), strict=True))
        storage = {
            each: self._variable(each, initial_bytes(unit, each, addresses), formats.get(each.name))
            for each in unit.variables
        }
        return Loaded(program, storage, _static_shared_bytes(unit, program), tuple(storage))

    def _variable(self, variable: Variable, initial: bytes, format: Format | None) -> Buffer:
        contents = np.zeros(variable.nbytes, np.uint8)
        contents[: len(initial)] = np.frombuffer(initial, np.uint8)
        buffer = self.wrap(contents.view((format or declared_format(variable.type)).dtype))
        buffer.is_borrowed = True
        return buffer

    def _launch(self, dispatch: Dispatch) -> None:
        counts = None
        if self._counted is not None:
            self._counted.append(counts := Counts(dispatch.module.name))
        module, previous, self._previous = dispatch.module, self._previous, None
        # A driver, which lays out memory itself, also knows which launches are dependent.
        opcodes = () if module.loaded.layout else {*itertools.chain(*module.loaded.program.opcodes)}
        waits, triggers = (f"griddepcontrol.{x}" in opcodes for x in ("wait", "launch_dependents"))
        if not (triggers or (waits and previous)):
            run(dispatch, self.target, counts, self._found)
            return
        loaded = replace(module.loaded, logs={})
        logged = replace(dispatch, module=replace(module, loaded=loaded))
        run(logged, self.target, counts, self._found)
        timeline, stream = previous if previous and waits else (Timeline(), Stream("the stream"))
        work = Work.of_launch(module.name, loaded.program, loaded.logs)
        races = timeline.submit(stream, work, is_dependent=True)
        self._previous = (timeline, stream) if triggers else None
        if self._found is not None:
            self._found.add(races, ())
        elif races:
            raise races[0]

    def _upload(self, buffer: Buffer, array: Array) -> None:
        """A copy to what a launch has used comes after it, and before the next."""
        timeline, _ = self._previous or (Timeline(), None)
        if any(buffer.storage in work.uses for work in timeline.pending()):
            self._previous = None
        super()._upload(buffer, array)
