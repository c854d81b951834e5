"""The grammar of PTX. What an instruction means is no concern here."""

from __future__ import annotations

import math
import re
from collections import ChainMap
from collections.abc import Callable
from typing import TypeVar

from accy.backends.ptx.symbols import unquoted
from accy.ir import AccyError
from accy.ir.launches import as_block
from fakegpu.emulator.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Name,
    Negated,
    Operand,
    Register,
    Unit,
    Variable,
    at_line,
    malformed,
    unmodelled,
)
from fakegpu.emulator.tokens import END, Tokens, expected, is_name, literal_bits

T = TypeVar("T")

_LINKAGES = (".visible", ".extern", ".weak", ".common")
_SPACES = (".global", ".const", ".shared", ".local", ".param")
_TUNING = (".maxnreg", ".maxntid", ".reqntid", ".minnctapersm", ".maxnctapersm")
_CLOSERS = {"{": "}", "(": ")"}
_LARGEST_VARIABLE = 2**30


def parse(text: str) -> Unit:
    tokens = Tokens(text)
    try:
        return _Parser(tokens).unit()
    except AccyError as error:
        raise at_line(tokens.line, error) from None


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        # Innermost last. A family of registers such as %r<8> is kept under "%r<".
        self.scopes: list[dict[str, Register | Variable | tuple[int, int]]] = [{}]
        self.labels: ChainMap[str, int] = ChainMap()
        self.files: dict[int, str] = {}
        self.location: tuple[int, int] | None = None

    def unit(self) -> Unit:
        tokens = self.tokens
        sm = self.header()
        variables: list[Variable] = []
        entries: dict[str, Function] = {}
        while tokens.next is not END:
            directive = tokens.take()
            while directive in _LINKAGES:
                directive = tokens.take()
            if directive in (".entry", ".func"):
                function = self.function(is_entry=directive == ".entry")
                if function and entries.setdefault(function.name, function) is not function:
                    raise malformed(f"the entry {function.name} is defined twice")
            elif directive in _SPACES[:3]:
                variables += self.variables(directive[1:])
            else:
                self.annotation(directive)
        return Unit(sm, self.files, tuple(variables), entries)

    def header(self) -> int:
        tokens = self.tokens
        tokens.expect(".version")
        if not re.fullmatch(r"\d+\.\d+", version := tokens.take()):
            raise expected("a version such as 8.0", version)
        tokens.expect(".target")
        architecture, *options = self.separated(tokens.name)
        if not (match := re.fullmatch(r"sm_(\d{2,3})[af]?", architecture)):
            raise expected("a target such as sm_80", architecture)
        if unknown := set(options) - {"debug"}:
            raise unmodelled(f"the target option {min(unknown)}")
        if not tokens.accept(".address_size") or tokens.integer() != 64:
            raise unmodelled("32-bit addresses; write .address_size 64")
        return int(match[1])

    def annotation(self, directive: str) -> None:
        """A directive that does not change what the code does."""
        tokens = self.tokens
        if directive == ".file":
            number = tokens.integer()
            self.files[number] = unquoted(tokens.string())
            tokens.skip_line()
        elif directive == ".loc":
            self.location = tokens.integer(), tokens.integer()
            tokens.integer()
            if tokens.next == ",":
                tokens.skip_line()
        elif directive == ".pragma":
            self.separated(tokens.string)
            tokens.expect(";")
        elif directive == ".section":
            while tokens.take() != "}":
                pass
        elif directive.startswith("."):
            raise unmodelled(f"the directive {directive} here")
        else:
            raise expected("a directive", directive)

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.tokens.accept(","):
            items.append(item())
        return items

    def enclosed(self, item: Callable[[], T], closer: str) -> list[T]:
        items = [] if self.tokens.next == closer else self.separated(item)
        self.tokens.expect(closer)
        return items

    def declare(self, name: str, meaning: Register | Variable | tuple[int, int]) -> None:
        if self.scopes[-1].setdefault(name, meaning) is not meaning:
            raise malformed(f"{name} is declared twice")

    def lookup(self, name: str) -> Register | Variable | None:
        for scope in reversed(self.scopes):
            found = scope.get(name)
            if isinstance(found, Register | Variable):
                return found
            prefix = name.rstrip("0123456789")
            family, digits = scope.get(prefix + "<"), name[len(prefix) :]
            if isinstance(family, tuple) and 0 < len(digits) < 20 and int(digits) < family[0]:
                register = scope[name] = Register(name, family[1])
                return register
        return None

    def type(self) -> tuple[str, int]:
        """A declaration's type and alignment."""
        tokens, type, align = self.tokens, None, 1
        while tokens.next.startswith("."):
            word = tokens.take()
            if word == ".align":
                if (align := tokens.integer()) < 1 or align.bit_count() != 1:
                    raise malformed(f"an alignment of {align} is not a power of two")
            elif word[1:] in TYPE_BITS and type is None:
                type = word[1:]
            elif type is None or word not in (".ptr", *_SPACES):
                raise unmodelled(f"{word} in a declaration")
        if type is None:
            raise expected("a type", tokens.take())
        return type, max(align, TYPE_BITS[type] // 8)

    def registers(self) -> None:
        tokens, bits = self.tokens, TYPE_BITS[self.type()[0]]

        def register() -> None:
            name = tokens.name()
            if tokens.accept("<"):
                self.declare(name + "<", (tokens.integer(), bits))
                tokens.expect(">")
            else:
                self.declare(name, Register(name, bits))

        self.separated(register)
        tokens.expect(";")

    def variables(self, space: str) -> list[Variable]:
        type = self.type()
        variables = self.separated(lambda: self.variable(space, *type))
        self.tokens.expect(";")
        return variables

    def variable(self, space: str, type: str, align: int) -> Variable:
        tokens, name = self.tokens, self.tokens.name()
        extents = []
        while tokens.accept("["):
            extents.append(0 if tokens.next == "]" else tokens.integer())
            tokens.expect("]")
        size, count = TYPE_BITS[type] // 8, math.prod(extents)
        if not size or min(extents, default=0) < 0:
            raise malformed(f"{name} is not a valid variable")
        initial = self.initializer(type) if tokens.accept("=") else b""
        count = count or len(initial) // size
        if len(initial) > count * size or (initial and space not in ("global", "const")):
            raise malformed(f"{name} cannot hold its initial values")
        if count * size > _LARGEST_VARIABLE or not (count or space == "shared"):
            raise unmodelled(f"{name}, whose size is open or more than 1 GiB")
        variable = Variable(name, space, type, count or None, align, initial)
        self.declare(name, variable)
        return variable

    def initializer(self, type: str) -> bytes:
        tokens = self.tokens

        def element() -> bytes:
            if tokens.next == "{" or is_name(tokens.next):
                raise unmodelled(f"{tokens.take()!r} in an initializer")
            return literal_bits(tokens.literal(), type).to_bytes(TYPE_BITS[type] // 8, "little")

        return b"".join(self.enclosed(element, "}")) if tokens.accept("{") else element()

    def parameters(self) -> list[Variable]:
        def parameter() -> Variable:
            if self.tokens.accept(".reg"):
                raise unmodelled("parameters in registers")
            self.tokens.expect(".param")
            return self.variable("param", *self.type())

        return self.enclosed(parameter, ")") if self.tokens.accept("(") else []

    def function(self, is_entry: bool) -> Function | None:
        """An entry. A device function is read and set aside; a call to it is refused."""
        tokens = self.tokens
        self.scopes.append({})
        self.location = None
        if not is_entry:
            self.parameters()
        name, params = tokens.name(), self.parameters()
        tuning = {}
        while tokens.next.startswith("."):
            directive = tokens.take()
            if directive in _TUNING:
                tuning[directive] = self.separated(tokens.integer)
            elif directive != ".noreturn":
                self.annotation(directive)
        variables, instructions = ([], []) if not is_entry and tokens.accept(";") else self.body()
        self.scopes.pop()
        most, required = tuning.get(".maxntid"), tuning.get(".reqntid")
        limits = math.prod(most) if most else None, as_block(required) if required else None
        function = Function(name, tuple(params), tuple(variables), instructions, *limits)
        return function if is_entry else None

    def body(self) -> tuple[list[Variable], list[Instruction]]:
        tokens = self.tokens
        variables: list[Variable] = []
        instructions: list[Instruction] = []
        depth = len(self.scopes)
        if tokens.next != "{":
            raise expected("'{'", tokens.take())
        while True:
            token = tokens.take()
            if token == "{":
                self.scopes.append({})
                self.labels = self.labels.new_child()
            elif token == "}":
                self.scopes.pop()
                self.labels = self.labels.parents
                if len(self.scopes) == depth:
                    return variables, instructions
            elif token == ".reg":
                self.registers()
            elif token in _SPACES:
                variables += self.variables(token[1:])
            elif token.startswith("."):
                self.annotation(token)
            elif tokens.accept(":"):
                if token in self.labels.maps[0] or not is_name(token):
                    raise malformed(f"{token} is not a new label")
                self.labels[token] = len(instructions)
            else:
                instructions.append(self.instruction(token))

    def instruction(self, opcode: str) -> Instruction:
        tokens, line = self.tokens, self.tokens.line
        guard: Register | Negated | None = None
        if opcode == "@":
            guard = Negated(self.predicate()) if tokens.accept("!") else self.predicate()
            opcode = tokens.take()
        if not is_name(opcode):
            raise expected("an instruction", opcode)
        operands = self.enclosed(self.operand, ";")
        return Instruction(opcode, tuple(operands), guard, line, self.location)

    def predicate(self) -> Register:
        name = self.tokens.name()
        register = self.lookup(name)
        if not isinstance(register, Register) or register.bits != 1:
            raise malformed(f"{name} is not a declared predicate")
        return register

    def operand(self) -> Operand:
        tokens = self.tokens
        token = tokens.next
        if token in _CLOSERS:
            return Group(tokens.take(), tuple(self.enclosed(self.simple, _CLOSERS[token])))
        if token == "[":
            return self.address()
        if token == "!":
            tokens.take()
            return Negated(self.predicate())
        first = self.simple()
        if tokens.next == "+" and isinstance(first, Variable):
            raise unmodelled("a variable's address plus an offset, outside brackets")
        return Group("|", (first, self.simple())) if tokens.accept("|") else first

    def simple(self) -> Operand:
        token = self.tokens.next
        if not is_name(token) or token == "WARP_SZ":
            return self.tokens.literal()
        return self.lookup(self.tokens.take()) or Name(token, self.labels)

    def address(self) -> Address:
        tokens = self.tokens
        tokens.expect("[")
        base = None
        if is_name(tokens.next):
            name = tokens.take()
            if (base := self.lookup(name)) is None:
                raise malformed(f"{name} is not declared")
        has_offset = base is None or tokens.accept("+") or tokens.next == "-"
        offset = tokens.integer() if has_offset else 0
        if tokens.next == ",":
            raise unmodelled("textures, surfaces or tensor maps")
        tokens.expect("]")
        return Address(base, offset)
