"""An entry and the functions that it calls, as one list of instructions.

Each call gets its own copy of the callee, so barriers and loops need to know nothing of calls.
A scalar parameter becomes a register, and an array becomes local memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from accy.ir import AccyError
from accy.limits import check
from fakegpu.emulator import limits
from fakegpu.emulator.errors import at_line, malformed, unmodelled
from fakegpu.emulator.linking.architectures import require_target
from fakegpu.emulator.parsing.syntax import (
    TYPE_BITS,
    Address,
    Cell,
    Fault,
    Function,
    Group,
    Instruction,
    Label,
    Literal,
    Name,
    Negated,
    Operand,
    Places,
    Register,
    Unit,
    Variable,
)

_SYSTEM_CALLS = ("vprintf", "__assertfail")
# Each thread has one counter for all its clocks. These are the shifts that read it.
_CLOCKS = {
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), 0),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), 32),
    **{f"%pm{i}{width}": 0 for i in range(8) for width in ("", "_64")},
}
_TICKS_PER_READ = 1000
# Recursion is unrolled to the first of these depths at which the code is not too long.
_DEPTHS = (48, 24, 16, 12, 8, 6, 4, 2, 1)
_UNROLLED_INSTRUCTIONS = 20_000


class _TooLong(Exception):
    """Recursion has been unrolled too far."""


def link(unit: Unit, entry: Function) -> list[Instruction]:
    code = (
        each for function in (entry, *unit.functions.values()) for each in function.instructions
    )
    reads_clock = any(map(_is_clock, code))
    for depth in _DEPTHS:
        linker = _Linker(unit, depth)
        linker.require_room(linker.size_of(entry))
        try:
            if reads_clock:
                start = linker.clock, Literal(0)
                linker.code.append(Instruction("mov.u64", start, None, entry.line, ()))
            _Copy(linker, entry, None, ()).write()
        except _TooLong:
            continue
        require_target(linker.code, unit)
        return linker.code
    raise AssertionError("nothing is unrolled at a depth of 1")


class _Linker:
    def __init__(self, unit: Unit, depth: int) -> None:
        self.unit = unit
        self.depth = depth
        self.code: list[Instruction] = []
        self.calls = self.operands = self.unrolled = 0
        self.sizes: dict[str, int] = {}
        self.clock = Register("the clock", 64)

    def require_room(self, more: int) -> None:
        """Refuse an entry that is too long. A call counts even if it inlines to nothing."""
        check("instructions in a kernel", len(self.code) + self.calls + more, limits.INSTRUCTIONS)
        check("operands in a kernel", self.operands, limits.OPERANDS)

    def size_of(self, function: Function, depth: int = 0) -> int:
        """Its instructions with those of its direct calls, so that too many are refused at once."""
        check("levels of calls", depth, limits.NESTING)
        if function.refusal:
            raise function.refusal
        if function.name not in self.sizes:
            self.sizes[function.name] = len(function.instructions)
            calls = (each for each in function.instructions if each.opcode.startswith("call"))
            names = (x.text for each in calls for x in each.operands if isinstance(x, Name))
            callees = filter(None, map(self.unit.functions.get, names))
            self.sizes[function.name] += sum([self.size_of(each, depth + 1) for each in callees])
        return self.sizes[function.name]

    @functools.cached_property
    def pointed_at(self) -> list[Function]:
        """The functions whose addresses are taken."""
        unit = self.unit
        names = {each.target for variable in unit.variables for each in variable.relocations}
        for function in (*unit.entries.values(), *unit.functions.values()):
            moves = (each for each in function.instructions if each.opcode.startswith("mov"))
            names.update(x.text for each in moves for x in each.operands if isinstance(x, Name))
        return [each for each in unit.functions.values() if each.name in names and each.is_defined]


class _Copy:
    """One function's instructions as they are written out, with registers of their own."""

    def __init__(
        self, linker: _Linker, function: Function, caller: _Copy | None, called_at: Places
    ) -> None:
        self.linker = linker
        self.function = function
        self.stack: tuple[Function, ...] = (*(caller.stack if caller else ()), function)
        self.called_at = called_at[-limits.NESTING :]
        self.is_entry = caller is None
        self.places: list[int] = []
        self.own: dict[Register | Variable, Register | Variable] = {}
        if self.is_entry:
            self.own = {param: param for param in function.params}

    def write(self) -> None:
        code = self.linker.code
        for instruction in self.function.instructions:
            self.places.append(len(code))
            try:
                self._translate(instruction)
            except AccyError as error:
                raise at_line(instruction.line, error) from None
        self.places.append(len(code))
        self.linker.require_room(0)

    def _translate(self, given: Instruction) -> None:
        name = given.opcode.partition(".")[0]
        is_special = name in ("bra", "brx", "call", "mov") or ".param" in given.opcode
        if self.is_entry and not is_special:
            self.linker.code.append(given)
            return
        self.linker.require_room(0)
        guard = given.guard and self._renamed(given.guard)
        assert guard is None or isinstance(guard, Register | Negated)
        operands = tuple(map(self._renamed, given.operands))
        at = Instruction(given.opcode, operands, guard, given.line, given.places + self.called_at)
        if name in ("call", "brx"):
            following = Label(self.places, len(self.places))
            if guard:
                skips = guard.predicate if isinstance(guard, Negated) else Negated(guard)
                self._emit(at, "bra", following, guard=skips)
            if name == "call":
                self._call(at, following)
            else:
                self._switch(at)
        elif given.opcode in ("ret", "ret.uni") and not operands:
            self._emit(at, "bra", Label(self.places, len(self.function.instructions)), guard=guard)
        elif name == "mov" and _is_clock(at):
            self._read_clock(at)
        elif name == "bra":
            self._emit(at, at.opcode, *map(self._label, operands), guard=guard)
        elif name in ("ld", "st") and ".param" in at.opcode:
            self.linker.code.append(self._parameter_access(at, given))
        else:
            for old, new in zip(given.operands, operands, strict=True):
                if isinstance(old, Variable) and isinstance(new, Register):
                    raise unmodelled(f"the address of {old.name}, a function's scalar parameter")
            self.linker.code.append(at._replace(operands=tuple(map(self._valued, operands))))

    def _emit(
        self,
        at: Instruction,
        opcode: str,
        *operands: Operand,
        guard: Register | Negated | None = None,
    ) -> None:
        self.linker.code.append(Instruction(opcode, operands, guard, at.line, at.places))

    def _read_clock(self, at: Instruction) -> None:
        """Time passes only when it is read, so a loop that waits for it is one that counts."""
        clock, (to, name) = self.linker.clock, at.operands
        bits, shifted = 64 if at.opcode.endswith("64") else 32, Register("the time", 64)
        self._emit(at, "add.u64", clock, clock, Literal(_TICKS_PER_READ), guard=at.guard)
        self._emit(at, "shr.u64", shifted, clock, Literal(_CLOCKS[cast(Name, name).text]))
        self._emit(at, f"cvt.u{bits}.u64", to, shifted, guard=at.guard)

    def _renamed(self, operand: Operand) -> Operand:
        self.linker.operands += 1
        match operand:
            case Register() | Variable():
                return self._own(operand)
            case Address(base, offset) if base:
                return Address(self._own(base), offset)
            case Negated(predicate):
                return Negated(cast(Register, self._own(predicate)))
            case Group(mark, items):
                return Group(mark, tuple(map(self._renamed, items)))
        return operand

    def _own(self, thing: Register | Variable) -> Register | Variable:
        if thing in self.own:
            return self.own[thing]
        if isinstance(thing, Register):
            own: Register | Variable = thing if self.is_entry else replace(thing)
        elif thing.space == "param" and thing.count == 1:
            own = Register(thing.name, TYPE_BITS[thing.type])
        elif thing.space == "param" or (thing.space == "local" and not self.is_entry):
            own = replace(thing, space="local")
        else:
            own = thing
        return self.own.setdefault(thing, own)

    def _valued(self, operand: Operand) -> Operand:
        """Replace a function's name with its address."""
        addresses = self.linker.unit.function_addresses
        if isinstance(operand, Name) and operand.text in addresses:
            return Literal(addresses[operand.text])
        return operand

    def _label(self, operand: Operand) -> Label:
        place = operand.labels.get(operand.text) if isinstance(operand, Name) else None
        if not isinstance(place, int):
            raise malformed(f"there is no label {getattr(operand, 'text', 'there')}")
        return Label(self.places, place)

    def _parameter_access(self, at: Instruction, given: Instruction) -> Instruction:
        operands = list(at.operands)
        for i, (old, new) in enumerate(zip(given.operands, operands, strict=True)):
            if not (isinstance(old, Address) and isinstance(new, Address)):
                continue
            if isinstance(old.base, Variable) and isinstance(new.base, Register):
                if new.offset:
                    raise unmodelled(f"{at.opcode} on part of the scalar {old.base.name}")
                operands[i] = Cell(new.base)
            elif getattr(new.base, "space", "param" if self.is_entry else "local") == "local":
                opcode = at.opcode.replace(".param::func", ".param").replace(".param", ".local")
                at = at._replace(opcode=opcode)
        return at._replace(operands=tuple(operands))

    def _switch(self, at: Instruction) -> None:
        if at.opcode not in ("brx.idx", "brx.idx.uni"):
            raise unmodelled(at.opcode)
        index, table = at.operands if len(at.operands) == 2 else (None, None)
        targets = table.labels.get(table.text) if isinstance(table, Name) else None
        if index is None or not isinstance(targets, tuple):
            raise malformed("brx.idx takes an index and the label of a .branchtargets")
        is_chosen = Register("the index", 1)
        for i, target in enumerate(targets):
            self._emit(at, "setp.eq.u32", is_chosen, index, Literal(i))
            self._emit(at, "bra", self._label(target), guard=is_chosen)
        self._emit(at, "trap", Fault("out_of_bounds", "branches past the end of a table"))

    def _call(self, at: Instruction, following: Label) -> None:
        if at.opcode not in ("call", "call.uni"):
            raise unmodelled(at.opcode)
        rest = list(at.operands)
        results = _listed(rest)
        callee = rest.pop(0) if rest else None
        arguments = _listed(rest)
        unit = self.linker.unit
        if isinstance(callee, Register) and len(rest) == 1:
            self._call_through(at, callee, results, arguments, following)
        elif not isinstance(callee, Name) or rest:
            raise malformed("a call takes its results, a function and its arguments")
        elif callee.text in unit.functions and unit.functions[callee.text].is_defined:
            self._inline(at, unit.functions[callee.text], results, arguments)
        elif callee.text in _SYSTEM_CALLS:
            self._emit(at, "call", Group("(", results), callee, Group("(", arguments))
        else:
            raise unmodelled(f"calls to {callee.text}, which the module does not define")

    def _call_through(
        self,
        at: Instruction,
        pointer: Register,
        results: Sequence[Operand],
        arguments: Sequence[Operand],
        following: Label,
    ) -> None:
        """Compare the pointer with each function that it could be."""
        linker, is_other = self.linker, Register("the pointer", 1)
        linker.operands += len(linker.pointed_at)
        for function in linker.pointed_at:
            if function.refusal:
                raise function.refusal
            if _fit(function.params, arguments) and _fit(function.results, results):
                after: list[int] = []
                address = Literal(linker.unit.function_addresses[function.name])
                self._emit(at, "setp.ne.u64", is_other, pointer, address)
                self._emit(at, "bra", Label(after, 0), guard=is_other)
                self._inline(at, function, results, arguments)
                self._emit(at, "bra", following)
                after.append(len(linker.code))
        self._emit(at, "trap", Fault("out_of_bounds", "calls through a bad pointer"))

    def _inline(
        self,
        at: Instruction,
        function: Function,
        results: Sequence[Operand],
        arguments: Sequence[Operand],
    ) -> None:
        linker = self.linker
        if not (_fit(function.params, arguments) and _fit(function.results, results)):
            raise malformed(f"the call does not fit the parameters of {function.name}")
        times = sum(each is function for each in self.stack)
        if times >= linker.depth or (times and len(self.stack) >= limits.NESTING):
            deed = (
                f"recurses into {function.name} more than {times} deep, the most for this kernel,"
            )
            self._emit(at, "trap", Fault("limit", deed))
            return
        check("levels of calls", len(self.stack), limits.NESTING)
        linker.calls += 1
        linker.require_room(linker.size_of(function))
        linker.unrolled += len(function.instructions) * bool(times)
        if linker.unrolled > _UNROLLED_INSTRUCTIONS:
            raise _TooLong
        callee = _Copy(linker, function, self, at.places)
        formals = (*function.params, *function.results)
        for formal, actual in zip(formals, (*arguments, *results), strict=True):
            if isinstance(actual, Variable):
                callee.own[formal] = actual
        for formal, actual in zip(function.params, arguments, strict=True):
            self._move(at, callee._own(formal), actual)
        callee.write()
        for formal, actual in zip(function.results, results, strict=True):
            self._move(at, actual, callee._own(formal))

    def _move(self, at: Instruction, to: Operand, source: Operand) -> None:
        if isinstance(to, Register) and to.bits == 1:
            self._emit(at, "mov.pred", to, source)
        elif isinstance(to, Register):
            is_float = isinstance(source, Literal) and source.float_bits and to.bits >= 32
            self._emit(at, f"st.param.{'f' if is_float else 'b'}{to.bits}", Cell(to), source)


def _is_clock(move: Instruction) -> bool:
    source = move.operands[1] if len(move.operands) == 2 else None
    return isinstance(source, Name) and source.text in _CLOCKS


def _listed(operands: list[Operand]) -> tuple[Operand, ...]:
    """Take a list in parentheses from the front, if there is one."""
    first = operands[0] if operands else None
    if isinstance(first, Group) and first.mark == "(":
        del operands[0]
        return first.items
    return ()


def _size(operand: Operand) -> tuple[bool, int]:
    """Whether it is in memory, and its bits."""
    if isinstance(operand, Variable):
        return operand.count != 1 or operand.space != "param", 8 * operand.nbytes
    return False, operand.bits if isinstance(operand, Register) else 0


def _fit(formals: Sequence[Operand], actuals: Sequence[Operand]) -> bool:
    return len(formals) == len(actuals) and all(
        _size(formal) == _size(actual) or (isinstance(actual, Literal) and not _size(formal)[0])
        for formal, actual in zip(formals, actuals, strict=True)
    )
