"""The grammar of PTX. What an instruction means is no concern here."""

from __future__ import annotations

import functools
import math
import re
from collections import ChainMap

from accy.backends.ptx.symbols import unquoted
from accy.ir import AccyError
from accy.ir.launches import as_block
from fakegpu.emulator.declarations import SPACES, Declarations
from fakegpu.emulator.syntax import (
    MAX_CHARACTERS,
    MAX_NESTING,
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Labels,
    Name,
    Negated,
    Operand,
    Places,
    Register,
    Unit,
    Variable,
    at_line,
    malformed,
    too_large,
    unmodelled,
)
from fakegpu.emulator.tokens import END, Tokens, expected, is_name

_LINKAGES = (".visible", ".extern", ".weak", ".common")
_TUNING = (".maxnreg", ".maxntid", ".reqntid", ".minnctapersm", ".maxnctapersm")
_HARMLESS_OPTIONS = {"debug", "texmode_unified", "texmode_independent"}


# The kernels of a program may share a module, and are loaded one after another.
@functools.lru_cache(maxsize=2)
def parse(text: str) -> Unit:
    if len(text) > MAX_CHARACTERS:
        raise too_large(f"a module of PTX has at most {MAX_CHARACTERS:,} characters")
    tokens = Tokens(text)
    try:
        unit = _Parser(tokens).unit()
    except AccyError as error:
        raise at_line(tokens.line, error) from None
    for each in (each for variable in unit.variables for each in variable.relocations):
        if isinstance(each.target, str) and each.target not in unit.functions:
            raise at_line(each.line, malformed(f"{each.target} is not declared"))
    return unit


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.names = Declarations(tokens)
        self.labels: Labels = ChainMap()
        self.files: dict[int, str] = {}
        self.places: Places = ()
        # For each file, line and column, what it was last said to be inlined into.
        self.inlined: dict[tuple[int, ...], Places] = {}

    def unit(self) -> Unit:
        tokens = self.tokens
        sm, line = self.header()
        entries: dict[str, Function] = {}
        functions: dict[str, Function] = {}
        while tokens.next is not END:
            directive = tokens.take()
            while directive in _LINKAGES:
                directive = tokens.take()
            if directive in (".entry", ".func"):
                known = entries if directive == ".entry" else functions
                function = self.function(is_entry=known is entries)
                earlier = known.get(function.name)
                if earlier and earlier.is_defined and function.is_defined:
                    raise malformed(f"{function.name} is defined twice")
                if function.is_defined or not (earlier or known is entries):
                    known[function.name] = function
            elif directive in SPACES[:3]:
                self.names.variables(directive[1:])
            else:
                self.annotation(directive)
        return Unit(sm, line, self.files, tuple(self.names.stored), entries, functions)

    def header(self) -> tuple[int, int]:
        tokens = self.tokens
        tokens.expect(".version")
        if not re.fullmatch(r"\d+\.\d+", version := tokens.take()):
            raise expected("a version such as 8.0", version)
        tokens.expect(".target")
        architecture, *options = tokens.separated(tokens.name)
        if not (match := re.fullmatch(r"(?:sm|compute)_(\d{2,3})[af]?", architecture)):
            raise expected("a target such as sm_80", architecture)
        if unknown := set(options) - _HARMLESS_OPTIONS:
            raise unmodelled(f"the target option {min(unknown)}")
        line = tokens.line
        if tokens.accept(".address_size") and tokens.integer() != 64:
            raise unmodelled("32-bit addresses; write .address_size 64")
        return int(match[1]), line

    def annotation(self, directive: str) -> None:
        """A directive that does not change what the code does."""
        tokens = self.tokens
        if directive == ".file":
            number = tokens.integer()
            self.files[number] = unquoted(tokens.string())
            while tokens.accept(","):
                tokens.integer()
        elif directive == ".loc":
            self.location()
        elif directive == ".pragma":
            tokens.separated(tokens.string)
            tokens.expect(";")
        elif directive == ".section":
            while tokens.take() != "}":
                pass
        elif directive.startswith("."):
            raise unmodelled(f"the directive {directive} here")
        else:
            raise expected("a directive", directive)

    def location(self) -> None:
        tokens = self.tokens
        here = tokens.integer(), tokens.integer(), tokens.integer()
        outer: Places = ()
        if tokens.accept(","):
            tokens.expect("function_name")
            while tokens.take() != "inlined_at":
                pass
            caller = tokens.integer(), tokens.integer(), tokens.integer()
            outer = (caller[:2], *self.inlined.get(caller, ())[-MAX_NESTING:])
        self.inlined[here] = outer
        self.places = (here[:2], *outer)

    def function(self, is_entry: bool) -> Function:
        tokens, names = self.tokens, self.names
        names.open()
        self.places = ()
        results = () if is_entry else names.parameters()
        name, params = tokens.name(), names.parameters()
        if is_entry and not all(isinstance(each, Variable) for each in params):
            raise malformed("an entry's parameters are in .param")
        tuning = {}
        while tokens.next.startswith("."):
            directive = tokens.take()
            if directive in _TUNING:
                tuning[directive] = tokens.separated(tokens.integer)
            elif directive != ".noreturn":
                self.annotation(directive)
        is_defined = not tokens.accept(";")
        instructions = self.body() if is_defined else []
        names.scopes.pop()
        most, required = tuning.get(".maxntid"), tuning.get(".reqntid")
        limits = math.prod(most[:3]) if most else None, as_block(required) if required else None
        return Function(name, params, results, instructions, is_defined, *limits)

    def body(self) -> list[Instruction]:
        tokens, names = self.tokens, self.names
        instructions: list[Instruction] = []
        depth = len(names.scopes)
        if tokens.next != "{":
            raise expected("'{'", tokens.take())
        while True:
            token = tokens.take()
            if token == "{":
                names.open()
                self.labels = self.labels.new_child()
            elif token == "}":
                names.scopes.pop()
                self.labels = self.labels.parents
                if len(names.scopes) == depth:
                    return instructions
            elif token == ".reg":
                names.registers()
            elif token in SPACES:
                names.variables(token[1:])
            elif token.startswith("."):
                if token != ".extern" or tokens.next != ".shared":
                    self.annotation(token)
            elif tokens.accept(":"):
                if token in self.labels.maps[0] or not is_name(token):
                    raise malformed(f"{token} is not a new label")
                self.labels[token] = self.labelled(len(instructions))
            elif token != ";":
                instructions.append(self.instruction(token))

    def labelled(self, place: int) -> int | tuple[Name, ...]:
        """What a label names: a place in the code, or the targets of a branch or a call."""
        tokens = self.tokens
        if tokens.accept(".branchtargets") or tokens.accept(".calltargets"):
            return tuple(Name(each, self.labels) for each in tokens.enclosed(tokens.name, ";"))
        if tokens.accept(".callprototype"):
            while tokens.take() != ";":
                pass
            return ()
        return place

    def instruction(self, opcode: str) -> Instruction:
        tokens, line = self.tokens, self.tokens.line
        guard: Register | Negated | None = None
        if opcode == "@":
            guard = Negated(self.predicate()) if tokens.accept("!") else self.predicate()
            opcode = tokens.take()
        if not is_name(opcode):
            raise expected("an instruction", opcode)
        while tokens.next.startswith("."):
            opcode += tokens.take()
        operand = self.call_operand if opcode.startswith("call") else self.operand
        return Instruction(opcode, tuple(tokens.enclosed(operand, ";")), guard, line, self.places)

    def predicate(self) -> Register:
        name = self.tokens.name()
        register = self.names.lookup(name)
        if not isinstance(register, Register) or register.bits != 1:
            raise malformed(f"{name} is not a declared predicate")
        return register

    def call_operand(self) -> Operand:
        if self.tokens.accept("("):
            return Group("(", tuple(self.tokens.enclosed(self.simple, ")")))
        return self.simple()

    def operand(self) -> Operand:
        tokens = self.tokens
        if tokens.accept("{"):
            return Group("{", tuple(tokens.enclosed(self.simple, "}")))
        if tokens.accept("["):
            return self.address()
        if tokens.accept("!"):
            return Negated(self.predicate())
        first = self.simple()
        if not isinstance(first, Variable):
            return Group("|", (first, self.simple())) if tokens.accept("|") else first
        if not tokens.accept("["):
            return Address(first, tokens.integer()) if tokens.next in ("+", "-") else first
        if is_name(tokens.next):
            raise unmodelled("a register as an array's index")
        index = tokens.integer()
        tokens.expect("]")
        return Address(first, index * TYPE_BITS[first.type] // 8)

    def simple(self) -> Operand:
        token = self.tokens.next
        if not is_name(token) or token == "WARP_SZ":
            return self.tokens.literal()
        return self.names.lookup(self.tokens.take()) or Name(token, self.labels)

    def address(self) -> Operand:
        tokens = self.tokens
        base: Register | Variable | None = None
        if is_name(tokens.next):
            name = tokens.take()
            if not isinstance(found := self.names.lookup(name), Register | Variable):
                raise malformed(f"{name} is not a declared register or variable")
            base = found
        offset = tokens.integer() if base is None or tokens.next in ("+", "-") else 0
        if tokens.next == ",":
            # The coordinates of a texture or a tensor. Their instruction is refused by its name.
            while tokens.take() != "]":
                pass
            return Group("[", ())
        tokens.expect("]")
        return Address(base, offset)
