"""IR to text. `parser` reads it back."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath

import numpy as np

from accy.host.float_mode import in_default_mode
from accy.ir.formats import Format, f32
from accy.ir.nodes import Op, Region, Var
from accy.ir.table import OPS
from accy.ir.types import Constant

FORMAT_VERSION = 1
_MOST_ELEMENTS_SPELLED_OUT = 64


@in_default_mode
def print_function(
    dialect: str, header: Mapping[str, object], body: Region, *, sources: bool = True
) -> str:
    fields = [f"{key} = {_literal(value)}" for key, value in header.items()]
    lines = [f"accy {FORMAT_VERSION} {dialect}", *fields, *_Printer(sources).region(body, "")]
    return "\n".join(lines) + "\n"


class _Printer:
    def __init__(self, sources: bool) -> None:
        self.sources = sources
        self.names: dict[Var, str] = {}
        self.defined = 0

    def define(self, vars: Iterable[Var]) -> str:
        parts = []
        for var in vars:
            self.names[var] = f"%{self.defined}"
            self.defined += 1
            parts.append(f"{self.names[var]}: {var.type}")
        return ", ".join(parts)

    def use(self, vars: Iterable[Var]) -> list[str]:
        return [self.names.get(var, "%undefined") for var in vars]

    def region(self, region: Region, indent: str) -> Iterator[str]:
        yield f"{indent}region({self.define(region.params)}) {{"
        for op in region.ops:
            yield f"{indent}  {self.op(op)}"
            for inner in op.regions:
                yield from self.region(inner, indent + "    ")
        yield f"{indent}  yield({', '.join(self.use(region.yields))})"
        yield f"{indent}}}"

    def op(self, op: Op) -> str:
        defaults = OPS[op.name].defaults
        options = [f"{k}={_literal(v)}" for k, v in op.attrs.items() if v != defaults[k]]
        text = f"{op.name}({', '.join(self.use(op.operands) + options)})"
        if op.results:
            text = f"{self.define(op.results)} = {text}"
        if self.sources and op.source:
            text += f"  @{_literal(PurePath(op.source.file).name)}:{op.source.line}"
        return text


def _literal(value: object) -> str:
    match value:
        case str():
            return json.dumps(value, ensure_ascii=not value.isprintable())
        case tuple():
            return f"({', '.join(map(_literal, value))})"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case dict():
            return f"{{{', '.join(f'{_literal(k)}: {_literal(v)}' for k, v in value.items())}}}"
        case Constant():
            return f"{value.type}({_contents(value)})"
        case _:
            return repr(value)


def _contents(constant: Constant) -> str:
    format = constant.type.format
    if len(constant.data) > _MOST_ELEMENTS_SPELLED_OUT * format.nbytes:
        return f'"{base64.b64encode(constant.data).decode()}"'
    return ", ".join(_element(x, format) for x in np.frombuffer(constant.data, format.dtype))


def _element(x: np.generic, format: Format) -> str:
    bits = int(x.view(format.unsigned.dtype))
    if not format.is_float:
        return str(int(x.item()))
    with np.errstate(invalid="ignore"):
        exact = float(x.astype(np.float64))
    if math.isnan(exact):
        return hex(bits)
    # The shortest f32 spelling is read back through f64, which can round it twice.
    short = float(str(x)) if format is f32 else exact
    return repr(short if short == exact or np.float32(short) == x else exact)
