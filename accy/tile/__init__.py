"""The tile language: `from accy import tile as t`. A tile kernel is the work of one block."""

from accy.kernel import scalar
from accy.tile.control import assert_, break_if, cond, for_loop, loop, print, when, while_loop
from accy.tile.definition import TileKernel, cells, define, pointer
from accy.tile.memory import Cells, Pointer, module_global, scratch
from accy.tile.values import Tile, block_id, cat, constant, full, grid_size, iota, matmul
from accy.tracing.elementwise import uge, ugt, ule, ult

__all__ = [
    "Cells",
    "Pointer",
    "Tile",
    "TileKernel",
    "assert_",
    "block_id",
    "break_if",
    "cat",
    "cells",
    "cond",
    "constant",
    "define",
    "for_loop",
    "full",
    "grid_size",
    "iota",
    "loop",
    "matmul",
    "module_global",
    "pointer",
    "print",
    "scalar",
    "scratch",
    "uge",
    "ugt",
    "ule",
    "ult",
    "when",
    "while_loop",
]
