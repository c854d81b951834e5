"""Checks a whole function against the op table and the rules of SSA."""

from __future__ import annotations

from collections.abc import Iterable

from accy import limits
from accy.errors import AccyError, require
from accy.ir.functions import Function, Kernel, Port, Program
from accy.ir.launches import as_block, as_grid
from accy.ir.nodes import Dialect, Op, Region, Var
from accy.ir.table import check_type, infer
from accy.ir.targets import DYNAMIC_SHARED_ALIGNMENT, MAX_STATIC_SHARED_BYTES
from accy.ir.types import BufferType


def verify(function: Function) -> None:
    """Refuse `function`, naming the op, its source line and the broken rule, unless it is valid."""
    verify_signature(function)
    _region(function.body, function.dialect, set(), set())


def verify_signature(function: Function) -> None:
    """The rules that a trace cannot check op by op."""
    is_named = isinstance(function.name, str) and function.name
    require(is_named, "bad_name", f"the name is {function.name!r}; it must be text, and not empty")
    limits.check("characters in the name", len(function.name), limits.NAME_LENGTH)
    if isinstance(function, Program):
        _ports("input", function.inputs, function.body.params)
        _ports("output", function.outputs, function.body.yields)
        counts = len(function.arguments.paths()), len(function.results.paths())
        fits = counts == (len(function.inputs), len(function.outputs))
        require(fits and function.arguments.kind == "tuple", "bad_structure", "ports are missing")
    elif isinstance(function, Kernel):
        _kernel(function)


def _ports(what: str, ports: tuple[Port, ...], vars: tuple[Var, ...]) -> None:
    require(len(ports) == len(vars), "bad_arity", f"{len(vars)} {what}s have {len(ports)} names")
    require(len({p.name for p in ports}) == len(ports), "bad_name", f"two {what}s share a name")
    for port, var in zip(ports, vars, strict=True):
        named = len(set(port.axis_names)) == len(port.axis_names) == len(var.shape)
        typed = (port.format, port.shape) == (var.format, var.shape)
        require(named and typed, "shape_mismatch", f"{what} {port.name!r} is not {var.type}")


def _kernel(kernel: Kernel) -> None:
    params = kernel.body.params
    limits.check("kernel parameters", len(params), limits.KERNEL_PARAMETERS)
    require(len(kernel.param_names) == len(params), "bad_arity", "each parameter needs a name")
    require(not kernel.body.yields, "bad_type", "a kernel returns nothing; store to a buffer")
    for name, param in zip(kernel.param_names, params, strict=True):
        type = param.type
        passable = type.space == "global" if isinstance(type, BufferType) else not type.shape
        require(passable, "bad_type", f"parameter {name!r} is {type}, not a scalar or a buffer")
    as_grid(kernel.grid or 1)
    as_block(kernel.block or 1)
    ops = list(kernel.body.walk())
    symbols = [op.attrs["name"] for op in ops if op.name == "global"]
    require(len(set(symbols)) == len(symbols), "bad_name", "two module globals share a name")
    limits.check("bytes of static shared memory", static_shared_bytes(ops), MAX_STATIC_SHARED_BYTES)


def static_shared_bytes(ops: Iterable[Op]) -> int:
    """The bytes that the `shared` ops among `ops` take, laid out in order.

    A GPU counts the gap before dynamic shared memory, which is aligned, as static too.
    """
    total, align = 0, 1
    for op in ops:
        if op.name == "shared":
            total += -total % op.attrs["align"] + op.attrs["size"] * op.result.format.nbytes
        elif op.name == "dynamic_shared":
            align = DYNAMIC_SHARED_ALIGNMENT
    return total + -total % align


def _region(region: Region, dialect: Dialect, visible: set[Var], seen: set[Var]) -> None:
    local: list[Var] = []

    def define(vars: tuple[Var, ...]) -> None:
        for var in vars:
            require(var not in seen, "bad_ssa", "a value is defined twice")
            check_type(var.type, dialect)
            seen.add(var)
        visible.update(vars)
        local.extend(vars)

    define(region.params)
    for op in region.ops:
        try:
            _in_scope(op.name, op.operands, visible)
            for inner in op.regions:
                _region(inner, dialect, set() if dialect == "graph" else visible, seen)
            _results(op, dialect)
            define(op.results)
        except AccyError as error:
            raise error.at(op.source) from None
    _in_scope("yield", region.yields, visible)
    visible.difference_update(local)


def _in_scope(user: str, vars: tuple[Var, ...], visible: set[Var]) -> None:
    if not visible.issuperset(vars):
        raise AccyError("escaped_value", f"{user}: a value is used outside its region")


def _results(op: Op, dialect: Dialect) -> None:
    expected, _ = infer(op.name, dialect, [var.type for var in op.operands], op.attrs, op.regions)
    found = tuple(var.type for var in op.results)
    if found != expected:
        raise AccyError("bad_type", f"{op.name}: it gives {list(expected)}, not {list(found)}")
