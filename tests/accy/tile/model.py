"""A tile record run block by block on whole NumPy arrays: what its lowering must come to.

The oracle's reference does the arithmetic. Nothing here knows of threads.
"""

import itertools

import numpy as np

from accy.ir import OPS, Op, Program, Region, Var
from oracle.truth import evaluate

UNSIGNED = {"ult": np.less, "ule": np.less_equal, "ugt": np.greater, "uge": np.greater_equal}
COMBINERS = {
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "minimum": np.minimum,
    "fmin": np.minimum,
    "maximum": np.maximum,
    "fmax": np.maximum,
}


def run(record, grid, args):
    """Updates the arrays among `args`. Scans and products are right only for integers."""
    for block in itertools.product(*map(range, grid)):
        ids = {"block_id": block, "grid_size": grid}
        run_region(record.body, list(map(np.asarray, args)), {}, ids)


def run_region(region, arguments, values, ids):
    values.update(zip(region.params, arguments, strict=True))
    for op in region.ops:
        operands = [values[var] for var in op.operands]
        if op.regions:
            results = steer(op, operands, lambda r, *xs: run_region(r, xs, values, ids))
        elif op.name in ids:
            results = [np.uint32(ids[op.name]["xyz".index(op.attrs["axis"])])]
        else:
            results = [compute(op, *operands)][: len(op.results)]
        values.update(zip(op.results, map(np.asarray, results), strict=True))
    return [values[var] for var in region.yields]


def steer(op, operands, enter):
    if op.name == "if":
        return enter(op.regions[0 if operands[0] else 1])
    if op.name == "while":
        while enter(op.regions[0], *operands)[0]:
            operands = enter(op.regions[1], *operands)
        return operands
    lower, upper, step, *carries = operands
    for i in range(lower, upper, step) if step > 0 else ():
        carries = enter(op.regions[0], np.array(i, lower.dtype), *carries)
    return carries


def compute(op, *operands):
    attrs = op.attrs
    match op.name, operands:
        case "shared", _:
            return np.zeros(attrs["size"], attrs["format"].dtype)
        case "global", _:
            return attrs["value"].array.copy()
        case "length", (buffer,):
            return np.int64(buffer.size)
        case "read", (buffer, offsets):
            return buffer[offsets]
        case "read", (buffer, offsets, mask, other):
            return np.where(mask, buffer[np.where(mask, offsets, 0)], other)
        case "write", (buffer, offsets, value, *masks):
            chosen = masks[0] if masks else np.ones(offsets.shape, bool)
            buffer[offsets[chosen]] = value[chosen]
        case "assert", (condition,):
            assert condition
        case "subtile", (x, *indices):
            sizes = zip(indices, attrs["shape"], x.shape, strict=True)
            spans = [(np.clip(i, 0, whole // n - 1) * n, n) for i, n, whole in sizes]
            return x[tuple(slice(start, start + n) for start, n in spans)]
        case "prefix", (x,):
            flips = [attrs["axis"]] * attrs["reverse"]
            scan = COMBINERS[attrs["op"]].accumulate(np.flip(x, flips), attrs["axis"], x.dtype)
            return np.flip(scan, flips)
        case "matmul", (a, b, c):
            return a.astype(c.dtype) @ b.astype(c.dtype) + c
        case name, _ if name in UNSIGNED:
            return UNSIGNED[name](*(x.view(op.operands[0].format.unsigned.dtype) for x in operands))
        case _:
            assert "graph" in OPS[op.name].dialects
            params = tuple(Var(var.type) for var in op.operands)
            alone = Region(params, (Op(op.name, params, op.results, attrs),), op.results)
            return np.array(evaluate(Program.of(op.name, alone), operands)[0].lo)
    return None
