"""The grammar of PTX's declarations, and the scopes that they fill."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fakegpu.emulator.syntax import (
    MAX_NESTING,
    MAX_VARIABLE_BYTES,
    TYPE_BITS,
    Group,
    Register,
    Relocation,
    Variable,
    malformed,
    too_large,
    unmodelled,
)
from fakegpu.emulator.tokens import Tokens, expected, is_name, literal_bits

SPACES = (".global", ".const", ".shared", ".local", ".param")
_COMPONENTS = {letter: i for letters in ("xyzw", "rgba") for i, letter in enumerate(letters)}


class Declared(NamedTuple):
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
    declared: Declared


class Declarations:
    """`stored` are the global and constant variables of every scope."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.stored: list[Variable] = []
        self._stored_bytes = 0
        # Innermost last. A family of registers such as %r<8> is kept under "%r<".
        self.scopes: list[dict[str, Register | Group | Variable | _Family]] = [{}]

    def open(self) -> None:
        if len(self.scopes) > MAX_NESTING + 1:
            raise too_large(f"braces nest at most {MAX_NESTING} deep")
        self.scopes.append({})

    def lookup(self, name: str) -> Register | Group | Variable | None:
        for scope in reversed(self.scopes):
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
        if name != "_" and self.scopes[-1].setdefault(name, meaning) is not meaning:
            raise malformed(f"{name} is declared twice")

    def _type(self) -> Declared:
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
        return Declared(type, max(align, length * TYPE_BITS[type] // 8), length)

    def _variable(self, space: str, declared: Declared) -> Variable:
        tokens, name = self.tokens, self.tokens.name()
        extents = []
        while tokens.accept("["):
            extents.append(0 if tokens.next == "]" else tokens.integer())
            tokens.expect("]")
            if len(extents) > MAX_NESTING:
                raise too_large(f"an array has at most {MAX_NESTING} dimensions")
        extents += [declared.length] * (declared.length > 1)
        size, count = TYPE_BITS[declared.type] // 8, math.prod(extents)
        if not size or min(extents, default=1) < 0 or 0 in extents[1:]:
            raise malformed(f"{name} is not a valid variable")
        self._require_room(max(count, math.prod(extents[1:])) * size)
        initial, relocations = bytearray(), list[Relocation]()
        if tokens.accept("="):
            self._initializer(declared.type, extents, initial, relocations)
        if not count and initial:
            row = math.prod(extents[1:])
            count = -(-len(initial) // (size * row)) * row
        if len(initial) > count * size or (initial and space not in ("global", "const")):
            raise malformed(f"{name} cannot hold its initial values")
        if not (count or space == "shared"):
            raise unmodelled(f"{name}, whose size is open")
        contents = bytes(initial), tuple(relocations)
        variable = Variable(name, space, declared.type, count or None, declared.align, *contents)
        self._declare(name, variable)
        if space in ("global", "const"):
            self._require_room(variable.nbytes)
            self.stored.append(variable)
            self._stored_bytes += variable.nbytes
        return variable

    def _require_room(self, nbytes: int) -> None:
        if self._stored_bytes + nbytes > MAX_VARIABLE_BYTES:
            raise too_large(f"a module's variables hold at most {MAX_VARIABLE_BYTES >> 20} MiB")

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
        if not isinstance(target, str) and getattr(target, "space", "") not in ("global", "const"):
            raise malformed(f"an initializer cannot hold the address of {name}")
        assert isinstance(target, Variable | str)
        addend = tokens.integer() if tokens.next in ("+", "-") else 0
        return Relocation(at, size, shift, target, addend, is_generic, tokens.line)
