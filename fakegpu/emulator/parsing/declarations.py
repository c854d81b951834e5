"""The grammar of PTX's declarations, and the scopes that they fill."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from accy.ir import AccyError
from accy.limits import check
from fakegpu.emulator import limits
from fakegpu.emulator.errors import expected, malformed, unmodelled
from fakegpu.emulator.parsing.syntax import TYPE_BITS, Group, Register, Relocation, Variable
from fakegpu.emulator.parsing.tokens import Tokens, is_name, literal_bits

SPACES = (".global", ".const", ".shared", ".local", ".param")
_STORED = ("global", "const")
_COMPONENTS = {letter: i for letters in ("xyzw", "rgba") for i, letter in enumerate(letters)}


class _Declared(NamedTuple):
    """A declaration's type, alignment, and the length of its vectors."""

    type: str
    align: int
    length: int

    def register(self, name: str) -> Register | Group:
        bits = TYPE_BITS[self.type]
        if self.length == 1:
            return Register(name, bits)
        return Group("{", tuple(Register(f"{name}.{x}", bits) for x in "xyzw"[: self.length]))


class _Family(NamedTuple):
    size: int
    declared: _Declared


class Declarations:
    """`stored` are the global and constant variables of every scope.

    `dynamic_shared` are the arrays that name dynamic shared memory.
    """

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.stored: list[Variable] = []
        self.dynamic_shared: list[Variable] = []
        # The module's names whose declarations the emulator lacks. Using one is refused.
        self.refused: dict[str, AccyError] = {}
        self._stored_bytes = 0
        # Innermost last. A family of registers such as %r<8> is kept under "%r<".
        self._scopes: list[dict[str, Register | Group | Variable | _Family]] = [{}]

    @property
    def depth(self) -> int:
        """The braces that are open. The module and a function's parameters have scopes too."""
        return len(self._scopes) - 2

    def open(self) -> None:
        self._scopes.append({})
        check("levels of braces", self.depth, limits.NESTING)

    def close(self) -> None:
        self._scopes.pop()

    def lookup(self, name: str) -> Register | Group | Variable | None:
        for scope in reversed(self._scopes):
            found = scope.get(name)
            if found is not None and not isinstance(found, _Family):
                return found
            prefix = name.rstrip("0123456789")
            family, digits = scope.get(prefix + "<"), name[len(prefix) :]
            if isinstance(family, _Family) and 0 < len(digits) < 20 and int(digits) < family.size:
                register = scope[name] = family.declared.register(name)
                return register
        base, _, component = name.rpartition(".")
        vector = self.lookup(base) if component in _COMPONENTS and "." not in base else None
        if isinstance(vector, Group) and _COMPONENTS[component] < len(vector.items):
            element = vector.items[_COMPONENTS[component]]
            assert isinstance(element, Register)
            return element
        if name in self.refused:
            raise self.refused[name]
        return None

    def registers(self) -> None:
        tokens, declared = self.tokens, self._type()

        def register() -> None:
            name = tokens.name()
            if tokens.accept("<"):
                self._declare(name + "<", _Family(tokens.integer(), declared))
                tokens.expect(">")
            else:
                self._declare(name, declared.register(name))

        tokens.separated(register)
        tokens.expect(";")

    def variables(self, space: str) -> None:
        declared = self._type()
        self.tokens.separated(lambda: self._variable(space, declared))
        self.tokens.expect(";")

    def parameters(self) -> tuple[Variable | Register, ...]:
        tokens = self.tokens

        def parameter() -> Variable | Register:
            if not tokens.accept(".reg"):
                tokens.expect(".param")
                return self._variable("param", self._type())
            declared, name = self._type(), tokens.name()
            if isinstance(register := declared.register(name), Group):
                raise unmodelled("a vector register as a parameter")
            self._declare(name, register)
            return register

        return tuple(tokens.enclosed(parameter, ")")) if tokens.accept("(") else ()

    def _declare(self, name: str, meaning: Register | Group | Variable | _Family) -> None:
        if name != "_" and self._scopes[-1].setdefault(name, meaning) is not meaning:
            raise malformed(f"{name} is declared twice")

    def _type(self) -> _Declared:
        tokens, type, align, length = self.tokens, None, 1, 1
        while tokens.next.startswith("."):
            word = tokens.take()
            if word == ".align":
                if (align := tokens.integer()) < 1 or align.bit_count() != 1:
                    raise malformed(f"an alignment of {align} is not a power of two")
            elif word in (".v2", ".v4"):
                length = int(word[2])
            elif word == ".attribute":
                for token in ("(", ".managed", ")"):
                    tokens.expect(token)
            elif word[1:] in TYPE_BITS and type is None:
                type = word[1:]
            elif type is None or word not in (".ptr", *SPACES):
                raise unmodelled(f"{word} in a declaration")
        if type is None:
            raise expected("a type", tokens.take())
        return _Declared(type, max(align, length * TYPE_BITS[type] // 8), length)

    def _extents(self) -> list[int]:
        """Those of an array, with 0 for one that is left open."""
        tokens, extents = self.tokens, []
        while tokens.accept("["):
            extents.append(0 if tokens.next == "]" else tokens.integer())
            tokens.expect("]")
            check("dimensions of an array", len(extents), limits.NESTING)
        return extents

    def _variable(self, space: str, declared: _Declared) -> Variable:
        tokens, name, extents = self.tokens, self.tokens.name(), self._extents()
        if declared.length > 1:
            extents.append(declared.length)
        size, count = TYPE_BITS[declared.type] // 8, math.prod(extents)
        if not size or min(extents, default=1) < 0 or 0 in extents[1:]:
            raise malformed(f"{name} is not a valid variable")
        check(f"bytes in {name}", max(count, math.prod(extents[1:])) * size, limits.VARIABLE_BYTES)
        initial, relocations = bytearray(), list[Relocation]()
        if tokens.accept("="):
            self._initializer(declared.type, extents, initial, relocations)
        if not count and initial:
            row = math.prod(extents[1:])
            count = -(-len(initial) // (size * row)) * row
        if len(initial) > count * size or (initial and space not in _STORED):
            raise malformed(f"{name} cannot hold its initial values")
        if not (count or space == "shared"):
            raise unmodelled(f"{name}, whose size is open")
        contents = bytes(initial), tuple(relocations)
        variable = Variable(name, space, declared.type, count or None, declared.align, *contents)
        self._declare(name, variable)
        if space in _STORED:
            self._require_room(variable.nbytes)
            self.stored.append(variable)
            self._stored_bytes += variable.nbytes
        elif not count:
            self.dynamic_shared.append(variable)
        return variable

    def _require_room(self, nbytes: int) -> None:
        check("bytes in a module's variables", self._stored_bytes + nbytes, limits.VARIABLE_BYTES)

    def _initializer(
        self, type: str, extents: Sequence[int], data: bytearray, relocations: list[Relocation]
    ) -> None:
        """Add to `data`. A row that is cut short is filled with zeros when the next begins."""
        tokens, size, start = self.tokens, TYPE_BITS[type] // 8, len(data)

        def item() -> None:
            if tokens.next == "{" and len(extents) > 1:
                row = size * math.prod(extents[1:])
                padding = (start - len(data)) % row
                self._require_room(len(data) + padding + row)
                data.extend(bytes(padding))
                self._initializer(type, extents[1:], data, relocations)
            else:
                element()

        def element() -> None:
            if is_name(tokens.next) and tokens.next != "WARP_SZ":
                relocations.append(self._relocation(len(data), size, 0))
                data.extend(bytes(size))
                return
            literal = tokens.literal()
            if tokens.accept("("):
                # A mask, such as 0xFF00(name), takes one byte of an address.
                shift = max(literal.value.bit_length() - 8, 0)
                relocations.append(self._relocation(len(data), 1, shift))
                tokens.expect(")")
            data.extend(literal_bits(literal, type).to_bytes(size, "little"))

        if not tokens.accept("{"):
            element()
            return
        tokens.enclosed(item, "}")
        if 0 < size * math.prod(extents) < len(data) - start:
            raise malformed("there are more initial values than elements")

    def _relocation(self, at: int, size: int, shift: int) -> Relocation:
        tokens = self.tokens
        name = tokens.name()
        if is_generic := name == "generic" and tokens.accept("("):
            name = tokens.name()
            tokens.expect(")")
        target = self.lookup(name) or name
        if isinstance(target, Register | Group) or (
            isinstance(target, Variable) and target.space not in _STORED
        ):
            raise malformed(f"an initializer cannot hold the address of {name}")
        addend = tokens.integer() if tokens.next in ("+", "-") else 0
        return Relocation(at, size, shift, target, addend, is_generic, tokens.line)
