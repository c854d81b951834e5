"""Text to IR: reads what `printer` writes, and verifies it."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast, get_args

from accy.ir import limits
from accy.ir.errors import AccyError, Source, require
from accy.ir.formats import Format, as_format
from accy.ir.freedoms import as_freedoms
from accy.ir.functions import Dim3, Kernel, Port, Program, TileRecord
from accy.ir.nodes import Dialect, Op, Region, Var
from accy.ir.printer import FORMAT_VERSION
from accy.ir.table import conforms, infer
from accy.ir.trees import Tree
from accy.ir.types import BufferType, Constant, Space, Type
from accy.ir.verifier import verify

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*)
      | (?P<string>"(?:[^"\\\n]|\\.)*+")
      | (?P<number>0x[0-9a-fA-F]+|-?inf\b|-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)
      | (?P<value>%\w+)
      | (?P<word>[A-Za-z_]\w*)
      | (?P<mark>.)""",
    re.VERBOSE,
)
_WORDS = {"True": True, "False": False, "None": None}

# What makes a function of a dialect ready to run. The tile language adds its lowering.
FINISHERS: dict[Dialect, Callable[[Any], Kernel]] = {}


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def parse(text: str, *, file: str = "<text>") -> Program | Kernel:
    """The program or kernel that `text` spells. Errors name `file` and the line."""
    parser = _Parser(text.removeprefix("\N{BYTE ORDER MARK}"))
    try:
        function = parser.function()
    except AccyError as error:
        raise error.at(Source(file, parser.line)) from None
    except ValueError as error:  # from int, float, json and base64
        raise AccyError("syntax", f"bad literal: {error}", Source(file, parser.line)) from None
    try:
        verify(function)
        return FINISHERS[function.dialect](function) if function.dialect in FINISHERS else function
    except AccyError as error:
        raise AccyError(error.kind, f"{file}: {error}") from None


def load(path: str | os.PathLike[str]) -> Program | Kernel:
    """The program or kernel stored in a UTF-8 file."""
    try:
        text = Path(path).read_text(encoding="utf-8")
    except OSError as error:
        raise AccyError("bad_file", f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise AccyError("bad_file", f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return parse(text, file=str(path))


def _tokens(text: str) -> Iterator[_Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "space":
            line += match.group().count("\n")
        else:
            yield _Token(str(match.lastgroup), match.group(), line)
    while True:
        yield _Token("end", "", line)


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = _tokens(text)
        self.next = next(self.tokens)
        self.line = self.next.line
        self.vars: dict[str, Var] = {}
        self.dialect: Dialect = "graph"
        self.depth = -1
        self.ops = 0

    def take(self, kind: str, text: str | None = None) -> str:
        token, self.line = self.next, self.next.line
        if token.kind != kind or text not in (None, token.text):
            wanted = repr(text) if text else "the end" if kind == "end" else f"a {kind}"
            found = repr(token.text[:40]) if token.text else "the end of the text"
            raise AccyError("syntax", f"expected {wanted}, but found {found}")
        self.next = next(self.tokens)
        return token.text

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.take(self.next.kind))

    def listed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        self.take("mark", brackets[0])
        items = []
        while self.next.text != brackets[1]:
            items.append(item())
            if not self.accept(","):
                break
        self.take("mark", brackets[1])
        return items

    @contextmanager
    def nested(self, limit: int) -> Iterator[None]:
        self.depth += 1
        limits.check("levels of nesting", self.depth, limit)
        yield
        self.depth -= 1

    def function(self) -> Program | Kernel:
        self.take("word", "accy")
        version = int(self.take("number"))
        if version != FORMAT_VERSION:
            raise AccyError(
                "bad_version", f"this is format {version}, and accy reads format {FORMAT_VERSION}"
            )
        if self.next.text in get_args(Dialect):
            self.dialect = cast(Dialect, self.next.text)
        self.take("word", self.dialect)
        header: dict[str, Any] = {}
        while self.next.text != "region":
            self.option(header)
        body = self.region()
        self.take("end")
        return _assemble(self.dialect, header, body)

    def region(self) -> Region:
        with self.nested(limits.NESTING):
            self.take("word", "region")
            params = self.listed("()", self.definition)
            self.take("mark", "{")
            ops = []
            while not self.accept("yield"):
                require(self.next.text != "}", "missing_yield", "the region has no yield")
                ops.append(self.op())
            yields = self.listed("()", self.use)
            self.take("mark", "}")
        return Region(tuple(params), tuple(ops), tuple(yields))

    def op(self) -> Op:
        self.ops += 1
        limits.check("ops", self.ops, limits.OPS)
        results = []
        while self.next.kind == "value":
            results.append(self.definition())
            if not self.accept(","):
                self.take("mark", "=")
                break
        name, line = self.take("word"), self.line
        attrs: dict[str, Any] = {}
        items = self.listed(
            "()", lambda: self.use() if self.next.kind == "value" else self.option(attrs)
        )
        operands = tuple(item for item in items if item is not None)
        source = self.source() if self.accept("@") else None
        regions = []
        while self.next.text == "region":
            regions.append(self.region())
        self.line = line
        types, attrs = infer(name, self.dialect, [var.type for var in operands], attrs, regions)
        declared = [var.type for var in results]
        require(declared == list(types), "bad_type", f"{name}: it gives {list(types)}")
        return Op(name, operands, tuple(results), attrs, tuple(regions), source)

    def source(self) -> Source:
        file = json.loads(self.take("string"))
        self.take("mark", ":")
        return Source(file, self.integer())

    def definition(self) -> Var:
        name = self.take("value")
        require(name not in self.vars, "bad_ssa", f"{name} is defined twice")
        self.take("mark", ":")
        self.vars[name] = Var(self.type())
        return self.vars[name]

    def use(self) -> Var:
        name = self.take("value")
        require(name in self.vars, "bad_ssa", f"{name} is not defined")
        return self.vars[name]

    def option(self, options: dict[str, Any]) -> None:
        key = self.take("word")
        require(key not in options, "syntax", f"{key} is given twice")
        self.take("mark", "=")
        options[key] = self.literal(plain_format=key != "type" and key != "results")

    def integer(self) -> int:
        return int(self.take("number"))

    def type(self) -> Type | BufferType:
        word = self.take("word")
        if word in get_args(Space):
            self.take("mark", "<")
            format = as_format(self.take("word"))
            size = self.integer() if self.accept(",") else None
            self.take("mark", ">")
            return BufferType(format, size, cast(Space, word))
        shape = self.listed("[]", self.integer) if self.next.text == "[" else ()
        return Type(as_format(word), tuple(shape))

    def literal(self, plain_format: bool = True) -> Any:
        """An attribute's value. `f32` is a format if `plain_format`, and else a scalar type."""
        if self.next.kind == "string":
            return json.loads(self.take("string"))
        if self.next.kind == "number":
            return self.integer()
        if self.next.text in _WORDS:
            return _WORDS[self.take("word")]
        if self.next.kind == "mark":
            with self.nested(2 * limits.NESTING):
                if self.next.text == "{":
                    return dict(self.listed("{}", self.entry))
                if self.next.text == "[":
                    return self.listed("[]", self.literal)
                return tuple(self.listed("()", lambda: self.literal(plain_format)))
        type = self.type()
        if isinstance(type, Type) and self.next.text == "(":
            return Constant(type, b"".join(self.listed("()", lambda: self.element(type.format))))
        return type.format if plain_format and type == Type(type.format) else type

    def entry(self) -> tuple[str | int, Any]:
        key = json.loads(self.take("string")) if self.next.kind == "string" else self.integer()
        self.take("mark", ":")
        return key, self.literal()

    def element(self, format: Format) -> bytes:
        if self.next.kind == "string":
            return base64.b64decode(self.take("string")[1:-1], validate=True)
        text = self.take("number")
        if text.startswith("0x"):
            bits = int(text, 16)
            require(bits.bit_length() <= format.bits, "bad_number", f"{text} is not a {format}")
        else:
            bits = format.encode(float(text) if format.is_float else int(text))
        return bits.to_bytes(format.nbytes, "little")


def _assemble(dialect: Dialect, header: dict[str, Any], body: Region) -> Program | Kernel:
    def field(key: str, hint: Any) -> Any:
        value = header.pop(key, ...)
        require(value is not ..., "syntax", f"the header has no {key}")
        require(hint is None or conforms(value, hint), "syntax", f"the header's {key} is malformed")
        return value

    def ports(key: str, vars: tuple[Var, ...]) -> tuple[Port, ...]:
        rows = field(key, tuple[tuple[str, ...], ...])
        require(len(rows) == len(vars) and all(rows), "bad_arity", f"{key} must name {len(vars)}")
        return tuple(Port.of(row[0], var, row[1:]) for row, var in zip(rows, vars, strict=True))

    def extents(key: str) -> Dim3 | None:
        value = field(key, None)
        fits = value is None or (conforms(value, tuple[int, ...]) and len(value) == 3)
        require(fits, "syntax", f"the header's {key} is malformed")
        return cast(Dim3 | None, value)

    common = field("name", str), body, as_freedoms(field("math", tuple[str, ...]))
    function: Program | Kernel
    if dialect != "graph":
        names, kind = field("params", tuple[str, ...]), TileRecord if dialect == "tile" else Kernel
        function = kind(*common, names, extents("grid"), extents("block"))
    else:
        trees = Tree.of(field("arguments", None)), Tree.of(field("results", None))
        inputs, outputs = ports("inputs", body.params), ports("outputs", body.yields)
        function = Program(*common, inputs, outputs, *trees)
    require(not header, "syntax", f"the header has an unknown field: {', '.join(header)}")
    return function
