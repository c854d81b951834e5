"""Parsing MLIR with jaxlib's bindings, into the plain data of `syntax`."""

import functools
import os
import re
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

from accy.interop.stablehlo import syntax
from accy.interop.stablehlo.reading.text_limits import check_limits
from accy.interop.stablehlo.syntax import MlirBlock, Nested, Statement, unsupported
from accy.ir import FORMATS, AccyError, Constant, Format, Source, Type
from accy.ir.table import check_type

_FORMATS = {syntax.format_name(format): format for format in FORMATS.values()}
# The attributes whose fields become attributes of the op itself.
_RECORDS = (
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotAlgorithm,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.ScatterDimensionNumbers,
)
_ENUMS = (stablehlo.ComparisonDirectionAttr, stablehlo.ComparisonTypeAttr)
# CHLO defines these functions by formulas in StableHLO, which jaxlib can spell out.
_FUNCTIONS = (
    "acos acosh asin asinh atan atanh cosh erf erf_inv erfc is_inf is_neg_inf is_pos_inf "
    "next_after sinh square"
)
_FORMULAS = frozenset(f"chlo.{name}" for name in _FUNCTIONS.split())
_RETURNS = ("func.return", "stablehlo.return")
_CALLEES = ("callee", "decomposition")
# An escaped backslash, or a run of escaped bytes that are not ASCII.
_ESCAPES = re.compile(r"\\\\|((?:\\[89A-Fa-f][0-9A-Fa-f])+)")
_UNKNOWN_OP = re.compile(
    r"custom op '(.+?)' is unknown|(?:for custom op|unregistered operation) '(.+?)'"
)
# jaxlib lacks the dialect of these types, so an op that has one does not verify.
_QUANTIZED = re.compile(r"'(.+?)' op .*!quant\.")
# What MLIR calls the text that it is given.
_THE_TEXT = "-"
# JAX mistakes the frames of `from_jax` for the user's.
_PACKAGE = f"{Path(__file__).parents[3]}{os.sep}"

stablehlo.register_stablehlo_passes()


def parse(text: str, file: str) -> ir.Module:
    """The verified module that `text` spells."""
    check_limits(text, file)
    context = make_ir_context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True  # so that such an op is refused like any other
    try:
        return ir.Module.parse(_ESCAPES.sub(_decoded, text).encode(errors="replace"), context)
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        # Unlike an op's location, a diagnostic's does not come as the class that it is.
        source = _source(ir.Location.from_attr(first.location.attr, context), file)
        message = first.message.strip().partition("\n")[0]
        if unknown := _UNKNOWN_OP.search(message):
            raise unsupported(f"{unknown[1] or unknown[2]} is not supported", source) from None
        if op := _QUANTIZED.match(message):
            raise unsupported(f"{op[1]}: quantized types are not supported", source) from None
        raise AccyError("syntax", message, source) from None


def _decoded(escapes: re.Match[str]) -> str:
    """jaxlib aborts on a name that is not UTF-8. No op that is imported needs a string of bytes."""
    if not escapes[1]:
        return escapes[0]
    return bytes.fromhex(escapes[1].replace("\\", "")).decode(errors="replace")


def _source(location: Any, file: str) -> Source | None:
    """The innermost line. With debug information, that is of the code that the module came from."""
    if isinstance(location, ir.FileLineColLoc):
        name = location.filename
        if name.startswith(_PACKAGE):
            return None
        return Source(file if name == _THE_TEXT else name, location.start_line)
    if isinstance(location, ir.NameLoc):
        inner = [location.child_loc]
    elif isinstance(location, ir.CallSiteLoc):
        inner = [location.callee, location.caller]
    else:
        inner = location.locations if isinstance(location, ir.FusedLoc) else []
    return next(filter(None, (_source(each, file) for each in inner)), None)


def _children(parent: ir.Operation) -> Iterator[ir.Operation]:
    return (op.operation for region in parent.regions for block in region for op in block)


def _walk(parent: ir.Operation) -> Iterator[ir.Operation]:
    for op in _children(parent):
        yield op
        yield from _walk(op)


class Reader:
    """Reads a module's functions as they are asked for. Only `known` ops have rules."""

    def __init__(self, module: ir.Module, file: str, known: Collection[str]) -> None:
        self._modules = [module]  # which own the ops
        self._file = file
        self.known = known
        self._functions = {
            op.attributes["sym_name"].value: op
            for op in module.body
            if op.operation.name == "func.func" and len(op.regions[0].blocks)
        }
        self.function = functools.cache(self._function)

    def entries(self) -> list[str]:
        """`main`, or else every public function."""
        if "main" in self._functions:
            return ["main"]
        return [
            name
            for name, op in self._functions.items()
            if "sym_visibility" not in op.attributes
            or op.attributes["sym_visibility"].value == "public"
        ]

    def has_any(self, names: Collection[str]) -> bool:
        """Whether some function has an op of one of these names."""
        return any(_name(op) in names for each in self._functions.values() for op in _walk(each))

    def as_main(self, entry: str) -> str:
        """The module's text, with `entry` as its public `main`."""
        module = self._modules[0].operation.clone()
        symbols = ir.SymbolTable(module)
        if entry != "main":
            names = {"main": "_".join(self._functions)} if "main" in symbols else {}
            for old, new in (*names.items(), (entry, "main")):
                ir.SymbolTable.replace_all_symbol_uses(old, new, module)
                ir.SymbolTable.set_symbol_name(symbols[old], new)
        main = ir.SymbolTable(module)["main"]
        main.attributes["sym_visibility"] = ir.StringAttr.get("public", main.context)
        return str(module)

    def require_known(self, entry: str) -> None:
        """Refuse the first unknown op that `entry` reaches, before its types are refused."""
        seen, waiting = {entry}, deque[tuple[str, Source | None]]([(entry, None)])

        def visit(parent: ir.Operation, outer: Source | None) -> None:
            for op in _children(parent):
                # JAX gives no line to the ops of its own library's functions.
                name, source = _name(op), _source(op.location, self._file) or outer
                if not (name in self.known or name in _FORMULAS or name in _RETURNS):
                    raise unsupported(f"{name} is not supported", source)
                callees = {_plain(op.attributes[key]) for key in _CALLEES if key in op.attributes}
                waiting.extend((callee, source) for callee in callees - seen)
                seen.update(callees)
                visit(op, source)

        while waiting:
            name, source = waiting.popleft()
            if name in self._functions:
                visit(self._functions[name], source)

    def _function(self, name: str) -> MlirBlock:
        if name not in self._functions:
            raise AccyError("no_function", f"it does not define a function @{name}")
        op = self._functions[name]
        try:
            return self._block(op.regions[0])
        except AccyError as error:
            if error.source:
                raise
            source = _source(op.location, self._file)
            raise AccyError(error.kind, f"func.func @{name}: {error.message}", source) from None

    def _block(self, region: ir.Region) -> MlirBlock:
        if len(region.blocks) != 1:
            raise unsupported(f"a region has {len(region.blocks)} blocks, not one")
        *ops, last = (op.operation for op in region.blocks[0])
        params = _typed(region.blocks[0].arguments)
        return MlirBlock(params, tuple(map(self._statement, ops)), tuple(last.operands))

    def _statement(self, op: ir.Operation) -> Statement:
        name, source = _name(op), _source(op.location, self._file)
        try:
            results = _typed(op.results)
            if name not in self.known:
                return Statement(
                    syntax.FORMULA, tuple(op.operands), results, {}, (self._formula(op),), source
                )
            regions = tuple(map(self._block, op.regions))
            return Statement(name, tuple(op.operands), results, _attributes(op), regions, source)
        except AccyError as error:
            if error.source:
                raise
            raise AccyError(error.kind, f"{name}: {error.message}", source) from None

    def _formula(self, op: ir.Operation) -> MlirBlock:
        """CHLO's own definition of `op`. Its statements have no lines, and so take the op's."""
        types = [str(x.type) for x in op.operands]
        names = [f"%{at}" for at in range(len(types))]
        params = ", ".join(map(": ".join, zip(names, types, strict=True)))
        result = op.result.type
        module = ir.Module.parse(
            f"func.func @formula({params}) -> {result} {{"
            f'  %y = "{op.name}"({", ".join(names)}) : ({", ".join(types)}) -> {result}'
            f"  return %y : {result} }}",
            op.context,
        )
        pipeline = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        try:
            PassManager.parse(pipeline, op.context).run(module.operation)
        except ir.MLIRError:
            raise unsupported(f"it is not supported on {types[0]}") from None
        self._modules.append(module)
        block = self._block(module.body.operations[0].regions[0])
        return replace(block, statements=tuple(replace(s, source=None) for s in block.statements))


def _name(op: ir.Operation) -> str:
    is_custom = op.name == "stablehlo.custom_call"
    return f"{op.name} @{op.attributes['call_target_name'].value}" if is_custom else op.name


def _typed(values: Iterable[ir.Value]) -> dict[Hashable, Nested]:
    return {value: _type(value.type) for value in values}


def _type(type: ir.Type) -> Nested:
    if isinstance(type, ir.TupleType):
        return tuple(_type(type.get_type(at)) for at in range(type.num_types))
    return tensor_type(type)


def tensor_type(type: ir.Type) -> Type:
    if not isinstance(type, ir.RankedTensorType) or not type.has_static_shape:
        raise unsupported(f"{type} is not supported: it is not a tensor of a static shape")
    tensor = Type(_format(type.element_type), tuple(type.shape))
    check_type(tensor, "graph")
    return tensor


def _format(type: ir.Type) -> Format:
    if str(type) not in _FORMATS:
        raise unsupported(f"{type} is not supported. The formats are: {' '.join(_FORMATS)}.")
    return _FORMATS[str(type)]


def _attributes(op: ir.Operation) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for key in op.attributes:
        attribute = op.attributes[key]
        record = next((kind for kind in _RECORDS if kind.isinstance(attribute)), None)
        if record:
            fields = [name for name, member in vars(record).items() if isinstance(member, property)]
            attrs |= {name: _plain(getattr(record(attribute), name)) for name in fields}
        else:
            attrs["callee" if key in _CALLEES else key] = _plain(attribute)
    return attrs


def _plain(value: Any) -> Any:
    if isinstance(value, ir.DenseElementsAttr):
        return _constant(value)
    if isinstance(value, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(value)
    if isinstance(value, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return value.value
    if isinstance(value, ir.Type):
        return _FORMATS.get(str(value), str(value))
    if isinstance(value, ir.Attribute):
        return next((kind(value).value for kind in _ENUMS if kind.isinstance(value)), None)
    return value


def _constant(value: ir.DenseElementsAttr) -> Constant:
    """A splat stays one element, however large its shape."""
    type = tensor_type(value.type)
    if type.size == 0:
        return Constant.full(type, 0)
    if type.format.dtype.isbuiltin == 1:
        array = np.asarray(value)
        stored = array[(0,) * type.rank] if value.is_splat else array
        return Constant(type, Constant.of(stored).data)
    # The bindings give no buffer for bf16 or fp8, but MLIR prints every value exactly.
    spelled = str(value).removeprefix("dense<").partition(">")[0]
    if spelled.startswith('"0x'):
        return Constant(type, bytes.fromhex(spelled[3:-1]))
    bits = [
        int(word, 16) if word.startswith("0x") else type.format.encode(float(word))
        for word in re.findall(r"[^\[\], ]+", spelled)
    ]
    return Constant(type, np.array(bits, type.format.unsigned.dtype).tobytes())
