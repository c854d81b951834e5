"""Formats, targets and freedoms, and the one SSA form that graphs and kernels share."""

# These imports are the interface of the package.
# ruff: noqa: F401
# mypy: implicit-reexport
from accy.errors import AccyError, Source, require
from accy.ir import control_ops, graph_ops, kernel_ops, tile_ops
from accy.ir.custom import find_custom_call, register_custom_call
from accy.ir.formats import (
    FLOATS,
    FORMATS,
    INTEGERS,
    Array,
    Format,
    FormatLike,
    Number,
    as_format,
    bf16,
    f8e4m3,
    f8e5m2,
    f16,
    f32,
    f64,
    i1,
    i8,
    i16,
    i32,
    i64,
    index,
    u8,
    u16,
    u32,
    u64,
)
from accy.ir.freedoms import APPROX_BOUNDS, FREEDOMS, Freedoms, Math, as_freedoms
from accy.ir.functions import Dim3, Function, Kernel, Port, Program, TileRecord
from accy.ir.graph_ops import COMBINERS, other_axes
from accy.ir.nodes import Dialect, Op, Region, Var, reachable
from accy.ir.parser import load, parse
from accy.ir.scalar_ops import ELEMENTWISE, ROUNDINGS, SCALAR_OPS, Rounding
from accy.ir.table import OPS, infer
from accy.ir.targets import TARGETS, WARP, CpuTarget, GpuTarget, Target, as_target
from accy.ir.trees import Tree, flatten
from accy.ir.types import BufferType, Constant, Shape, Type
from accy.ir.verifier import verify
