"""Text to IR: reads what `printer` writes, and verifies it."""

from __future__ import annotations

import base64
import math
import os
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast, get_args

from accy import limits
from accy.errors import AccyError, Source, require
from accy.host.files import read_text
from accy.host.float_mode import in_default_mode
from accy.ir.formats import Format, as_format, i32
from accy.ir.freedoms import Freedoms, as_freedoms
from accy.ir.functions import Dim3, Kernel, Port, Program, TileRecord
from accy.ir.launches import as_block, as_grid
from accy.ir.nodes import Dialect, Op, Region, Var
from accy.ir.printer import FORMAT_VERSION
from accy.ir.table import check_type, conforms, infer
from accy.ir.tokens import Tokens
from accy.ir.trees import Tree, flatten
from accy.ir.types import BufferType, Constant, Space, Type, check_shape
from accy.ir.verifier import verify_signature

_WORDS = {"True": True, "False": False, "None": None}
_SPACES = get_args(Space)
# In these attributes `f32` is the type of a scalar. In all others it is a format.
_TYPED = ("type", "results")

# What makes a function of a dialect ready to run. The tile language adds its lowering.
FINISHERS: dict[Dialect, Callable[[Any], Kernel]] = {}


@in_default_mode
def parse(text: str, *, file: str = "<text>") -> Program | Kernel:
    """The program or kernel that `text` spells. Errors name `file`, the line and the column."""
    require(isinstance(text, str), "bad_operand", "parse takes text. For a file: accy.load(path).")
    limits.check(f"characters in {file}", len(text), limits.FILE_BYTES)
    parser = _Parser(text.removeprefix("\N{BYTE ORDER MARK}"))
    try:
        return parser.function()
    except AccyError as error:
        line, column = parser.place()
        raise AccyError(error.kind, str(error), Source(file, line), column) from None


def load(path: str | os.PathLike[str]) -> Program | Kernel:
    """The program or kernel stored in a UTF-8 file."""
    return parse(read_text(path), file=str(path))


class _Parser(Tokens):
    """Each rule is checked as soon as its text has been read, so that an error has a place."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.dialect: Dialect = "graph"
        self.header: dict[str, Any] = {}
        self.header_offsets: dict[str, int] = {}
        self.defined: set[str] = set()
        self.visible: ChainMap[str, Var] = ChainMap()
        self.depth = -1
        self.op_count = 0

    def function(self) -> Program | Kernel:
        start = self.offset
        self.first_line()
        while self.next.text != "region":
            self.header_offsets[self.next.text] = self.next.offset
            self.option(self.header)
        body = self.region()
        self.take("end")
        common = self.field("name", str), body, as_freedoms(self.field("math", tuple[str, ...]))
        function = self.program(*common) if self.dialect == "graph" else self.kernel(*common)
        if unknown := next(iter(self.header), None):
            self.offset = self.header_offsets[unknown]
            raise AccyError("syntax", f"the header has an unknown field: {unknown}")
        self.offset = start
        verify_signature(function)
        return FINISHERS[self.dialect](function) if self.dialect in FINISHERS else function

    def first_line(self) -> None:
        self.take("word", "accy")
        if (version := self.integer()) != FORMAT_VERSION:
            raise AccyError(
                "bad_version", f"this is format {version}, and accy reads format {FORMAT_VERSION}"
            )
        dialect = self.take("word")
        require(dialect in get_args(Dialect), "syntax", f"{dialect} is not graph, kernel or tile")
        self.dialect = cast(Dialect, dialect)

    def program(self, name: str, body: Region, math: Freedoms) -> Program:
        ports = self.ports("inputs", body.params), self.ports("outputs", body.yields)
        return Program(name, body, math, *ports, self.tree("arguments"), self.tree("results"))

    def kernel(self, name: str, body: Region, math: Freedoms) -> Kernel:
        names = self.field("params", tuple[str, ...])
        launch = self.extents("grid", as_grid), self.extents("block", as_block)
        return (TileRecord if self.dialect == "tile" else Kernel)(name, body, math, names, *launch)

    def field(self, key: str, hint: Any = None) -> Any:
        """Take a field out of the header, and point at it."""
        self.offset = self.header_offsets.get(key, 0)
        require(key in self.header, "syntax", f"the header has no {key}")
        value = self.header.pop(key)
        require(hint is None or conforms(value, hint), "syntax", f"the header's {key} is malformed")
        return value

    def ports(self, key: str, vars: tuple[Var, ...]) -> tuple[Port, ...]:
        rows = self.field(key, tuple[tuple[str, ...], ...])
        require(len(rows) == len(vars) and all(rows), "bad_arity", f"{key} must name {len(vars)}")
        return tuple(Port.of(row[0], var, row[1:]) for row, var in zip(rows, vars, strict=True))

    def tree(self, key: str) -> Tree:
        leaves, tree = flatten(self.field(key))
        is_in_order = leaves == list(range(len(leaves)))
        require(is_in_order, "bad_structure", f"{key} must number its ports in order, from 0")
        return tree

    def extents(self, key: str, checked: Callable[[Any], Dim3]) -> Dim3 | None:
        value = self.field(key)
        fits = value is None or (conforms(value, tuple[int, ...]) and len(value) == 3)
        require(fits, "syntax", f"the header's {key} must be None or three integers")
        return None if value is None else checked(value)

    @contextmanager
    def nested(self, limit: int) -> Iterator[None]:
        self.depth += 1
        limits.check("levels of nesting", self.depth, limit)
        yield
        self.depth -= 1

    def region(self) -> Region:
        self.take("word", "region")
        with self.nested(limits.NESTING):
            params, outer = dict(self.listed("()", self.definition)), self.visible
            inherited = [] if self.dialect == "graph" else outer.maps
            self.visible = ChainMap(dict(params), *inherited)
            self.take("mark", "{")
            ops = []
            while not self.accept("yield"):
                require(not self.accept("}"), "missing_yield", "the region has no yield")
                ops.append(self.op())
            yields = self.listed("()", self.use)
            self.take("mark", "}")
            self.visible = outer
        return Region(tuple(params.values()), tuple(ops), tuple(yields))

    def op(self) -> Op:
        self.op_count += 1
        limits.check("ops", self.op_count, limits.OPS)
        results = dict(self.separated(self.definition, "=")) if self.next.kind == "value" else {}
        name, offset = self.take("word"), self.offset
        attrs: dict[str, Any] = {}
        items = self.listed(
            "()", lambda: self.use() if self.next.kind == "value" else self.option(attrs)
        )
        operands = tuple(item for item in items if item is not None)
        source = self.source() if self.accept("@") else None
        regions = []
        while self.next.text == "region":
            regions.append(self.region())
        self.offset = offset
        types, attrs = infer(name, self.dialect, [var.type for var in operands], attrs, regions)
        if types != tuple(var.type for var in results.values()):
            raise AccyError("bad_type", f"{name}: it gives {list(types)}")
        self.visible.update(results)
        return Op(name, operands, tuple(results.values()), attrs, tuple(regions), source)

    def source(self) -> Source:
        file = self.string()
        self.take("mark", ":")
        line = self.integer()
        require(0 <= line <= i32.max, "syntax", f"no file has a line {line}")
        return Source(file, line)

    def definition(self) -> tuple[str, Var]:
        name = self.take("value")
        require(name not in self.defined, "bad_ssa", f"{name} is defined twice")
        self.defined.add(name)
        self.take("mark", ":")
        var = Var(self.type())
        check_type(var.type, self.dialect)
        return name, var

    def use(self) -> Var:
        name = self.take("value")
        try:
            return self.visible[name]
        except KeyError:
            require(name in self.defined, "bad_ssa", f"{name} is not defined")
            raise AccyError("escaped_value", f"{name} is used outside its region") from None

    def option(self, options: dict[str, Any]) -> None:
        key = self.take("word")
        require(key not in options, "syntax", f"{key} is given twice")
        self.take("mark", "=")
        options[key] = self.literal(is_type=key in _TYPED)

    def type(self) -> Type | BufferType:
        word = self.take("word")
        if word in _SPACES:
            self.take("mark", "<")
            format = as_format(self.take("word"))
            size = self.integer() if self.accept(",") else None
            self.take("mark", ">")
            return BufferType(format, size, cast(Space, word))
        format = as_format(word)
        shape = tuple(self.listed("[]", self.integer)) if self.next.text == "[" else ()
        check_shape(shape)
        return Type(format, shape)

    def literal(self, is_type: bool = False) -> Any:
        """The value of an attribute, or of a field of the header."""
        if self.next.kind == "string":
            return self.string()
        if self.next.kind == "number":
            return self.integer()
        if self.next.text in _WORDS:
            return _WORDS[self.take("word")]
        if self.next.kind == "mark":
            return self.collection(is_type)
        type = self.type()
        if isinstance(type, Type) and self.next.text == "(":
            return Constant(type, b"".join(self.listed("()", lambda: self.element(type.format))))
        return type.format if not is_type and type == Type(type.format) else type

    def collection(self, of_types: bool) -> Any:
        with self.nested(2 * limits.NESTING):
            if self.next.text == "{":
                return dict(self.listed("{}", self.entry))
            if self.next.text == "[":
                return self.listed("[]", self.literal)
            return tuple(self.listed("()", lambda: self.literal(of_types)))

    def entry(self) -> tuple[str | int, Any]:
        key = self.string() if self.next.kind == "string" else self.integer()
        self.take("mark", ":")
        return key, self.literal()

    def element(self, format: Format) -> bytes:
        """The bytes of a number, or of the many that a string holds in base64."""
        if self.next.kind == "string":
            try:
                return base64.b64decode(self.take("string")[1:-1], validate=True)
            except ValueError as error:
                raise AccyError("syntax", f"the constant is not base64: {error}") from None
        return self.bits(format).to_bytes(format.nbytes, "little")

    def bits(self, format: Format) -> int:
        if self.next.text.startswith("0x"):
            bits = int(self.take("number"), 16)
            require(bits.bit_length() <= format.bits, "bad_number", f"{bits:#x} is not a {format}")
            return bits
        if not format.is_float:
            return format.encode(self.integer())
        text = self.take("number")
        overflows = math.isinf(float(text)) and not text.endswith("inf")
        require(not overflows, "bad_number", f"{text} does not fit {format}")
        return format.encode(float(text))
