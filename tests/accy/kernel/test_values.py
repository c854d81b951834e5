"""Parameters, ids, scalar ops and vectors."""

import itertools
import math

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.ir import FORMATS, SCALAR_OPS
from accy.tracing import apply
from properties import values
from tests.accy.kernel.running import per_thread, refused, run


def test_scalars_and_buffers_of_every_format_keep_every_bit(device):
    formats = list(FORMATS.values())
    tables = [values.edges(format).copy() for format in formats]
    scalars = [values.specials(format)[-1] for format in formats]
    outputs = [np.zeros(table.size + 1, table.dtype) for table in tables]
    fixed = [k.buffer(table.dtype, table.size) for table in tables]

    @k.define(*map(k.buffer, formats), *fixed, *map(k.scalar, formats), grid=1, block=1)
    def copy(*args):
        for out, table, scalar in zip(args[:15], args[15:30], args[30:], strict=True):
            out[table.size] = scalar
            with k.loop(0, table.size) as i:
                out[i] = table[i]

    device.run(copy, args=[*outputs, *tables, *scalars])
    for out, table, scalar in zip(outputs, tables, scalars, strict=True):
        assert out.tobytes() == table.tobytes() + scalar.tobytes(), out.dtype


def test_a_buffer_of_fixed_size_takes_no_other(device):
    kernel = k.define(k.buffer(accy.f32, 4))(lambda x: None)
    with refused("shape_mismatch", "5 elements, but must have 4"):
        device.run(kernel, grid=1, block=1, args=[np.zeros(5, np.float32)])


def test_ids_count_along_x_then_y_then_z(device):
    grid, block = (2, 3, 2), (5, 3, 4)
    width, height, depth = np.multiply(grid, block).tolist()
    out = np.zeros((depth, height, width, 14), np.uint32)

    def ids(out):
        x, y, z = map(k.global_id, "xyz")
        sources = (k.thread_id, k.block_id, k.block_size, k.grid_size)
        found = [source(axis) for source in sources for axis in "xyz"]
        for i, value in enumerate([*found, k.lane_id(), k.warp_id()]):
            out[((z * height + y) * width + x) * 14 + i] = value

    run(device, ids, out, grid=grid, block=block)
    for z, y, x in np.ndindex(depth, height, width):
        blocks, threads = np.divmod((x, y, z), block)
        rank = threads @ (1, 5, 15)
        assert out[z, y, x].tolist() == [*threads, *blocks, *block, *grid, rank % 32, rank // 32]


ON_FLOATS = {
    "add": (1.5, 2, 3.5), "sub": (1.5, 2, -0.5), "mul": (1.5, 2, 3), "div": (3, 2, 1.5),
    "sqrt": (9, 3), "fma": (2, 3, 4, 10), "neg": (2, -2), "abs": (-2, 2), "rem": (-7, 4, -3),
    "floor": (-1.5, -2), "ceil": (-1.5, -1), "trunc": (1.5, 1), "round": (2.5, 3),
    "round_even": (2.5, 2), "copysign": (2, -1, -2), "fmin": (math.nan, 1, 1), "fmax": (1, 2, 2),
    "minimum": (1, 2, 1), "maximum": (1, 2, 2), "eq": (1, 1, True), "ne": (1, 1, False),
    "lt": (1, 2, True), "le": (2, 1, False), "gt": (1, 2, False), "ge": (2, 2, True),
    "isnan": (math.nan, True), "tf32_round": (1 + 2**-11, 1 + 2**-10), "exp": (0, 1),
    "exp2": (3, 8), "expm1": (-math.inf, -1), "log": (1, 0), "log2": (8, 3),
    "log1p": (-1, -math.inf), "tanh": (math.inf, 1), "erf": (-math.inf, -1), "sin": (0, 0),
    "cos": (0, 1), "tan": (0, 0), "rsqrt": (4, 0.5), "pow": (-2, 5, -32), "atan2": (0, 1, 0),
}  # fmt: skip
ON_INTEGERS = {
    "ult": (-1, 1, False), "ule": (1, -1, True), "ugt": (-1, 1, True), "uge": (1, -1, False),
    "shl": (3, 2, 12), "shr": (-8, 1, -4), "ushr": (-1, 28, 15), "umulhi": (-1, 4, 3),
    "and": (6, 3, 2), "or": (6, 3, 7), "xor": (6, 3, 5), "not": (0, -1), "popcount": (-1, 32),
    "clz": (1, 31),
}  # fmt: skip


@pytest.mark.parametrize(
    ("table", "dtype"), [(ON_FLOATS, "f4"), (ON_INTEGERS, "i4")], ids=["f", "i"]
)
def test_a_kernel_has_every_scalar_op(device, table, dtype):
    assert {*ON_FLOATS, *ON_INTEGERS} == set(SCALAR_OPS)
    operands = np.array([x for row in table.values() for x in row[:-1]], dtype)
    out = np.zeros(len(table), dtype)

    def each_op(out, operands):
        loaded = map(operands.load, itertools.count())
        for i, (name, row) in enumerate(table.items()):
            out[i] = apply(name, *itertools.islice(loaded, len(row) - 1)).astype(out.format)

    run(device, each_op, out, operands)
    assert dict(zip(table, out.tolist(), strict=True)) == {op: r[-1] for op, r in table.items()}


def test_python_division_floors(device):
    a, b = np.array([7, -7, 7, -7, 5], np.int32), np.array([2, 2, -2, -2, 0], np.int32)
    assert per_thread(device, divmod, a, b) == [[3, -4, -4, 3, -1], [1, 1, -1, -1, 5]]


@pytest.mark.parametrize("format", [accy.f32, accy.i8, accy.bf16, accy.u64], ids=str)
def test_vectors_are_loaded_rearranged_and_stored(device, format):
    out = np.zeros((8, 4), format.dtype)

    def vectors(out, x):
        v = x.load(4, lanes=4, aligned=True)
        rows = [
            k.splat(x[1], 4),
            k.pack(x[3], 9, v[2], x[0]),
            k.insert(v, 1, 20),
            k.permute(v, [7, 0, 0, 5], x.load(1, lanes=4)),
            v * 2 + x.load(0, lanes=4),
            accy.select(v > k.splat(x[5], 4), v, x[1]),
            x[k.constant(accy.i32, [7, 2, 2, 0])],
            x.load(6, lanes=4, mask=k.constant(accy.i1, [1, 1, 0, 0]), other=11),
        ]
        for i, row in enumerate(rows):
            out[4 * i] = row

    run(device, vectors, out, np.arange(8).astype(format.dtype))
    assert out.tolist() == [
        [1, 1, 1, 1],
        [3, 9, 6, 0],
        [4, 20, 6, 7],
        [4, 4, 4, 2],
        [8, 11, 14, 17],
        [1, 1, 6, 7],
        [7, 2, 2, 0],
        [6, 7, 11, 11],
    ]


def test_lanes_that_share_an_index_land_in_ascending_order(device):
    out = np.zeros(3, np.int32)

    def scatter(out):
        index, mask = k.constant(accy.i32, [1, 1, 2, 1]), k.constant(accy.i1, [1, 1, 1, 0])
        out.store(index, k.constant(accy.i32, [5, 6, 7, 8]), mask=mask)

    run(device, scatter, out)
    assert out.tolist() == [0, 6, 7]


def test_scalar_arguments_keep_every_bit_and_compare_by_their_own_sign(device):
    formats = [accy.i64, accy.u32, accy.u64, accy.i32]

    @k.define(*map(k.scalar, formats), k.buffer(accy.u64), k.buffer(accy.i1), grid=1, block=1)
    def echo(a, b, c, d, bits, below):
        for i, x in enumerate((a, b, c, d)):
            bits[i] = x.bitcast(x.format.unsigned).astype(accy.u64)
            below[i] = x < 1

    module = device.load(echo)
    bits, below = device.alloc(accy.u64, 4), device.alloc(accy.i1, 4)
    for pattern in (0, 1, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1):
        numbers = [values.from_bits(format, pattern).item() for format in formats]
        device.launch(module, args=[*numbers, bits, below])
        assert device.download(bits).tolist() == [pattern % 2**f.bits for f in formats]
        assert device.download(below).tolist() == [number < 1 for number in numbers]


@pytest.mark.parametrize(
    ("dtype", "sums"),
    [("i1", [-128, -2]), ("u1", [0, 254]), ("i2", [-32768, -2]), ("u2", [0, 65534])],
)
def test_a_narrow_sum_wraps_and_then_widens_by_its_own_sign(device, dtype, sums):
    most = np.iinfo(dtype).max
    a, b = np.array([most, most], dtype), np.array([1, most], dtype)
    widened = per_thread(device, lambda a, b: [(a + b).astype(f) for f in ("i32", "i64")], a, b)
    assert widened == [sums, sums]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8"])
def test_a_signed_index_is_clamped_as_signed(device, dtype):
    ids = np.array([np.iinfo(dtype).min, -1, 2, np.iinfo(dtype).max], dtype)

    def look_up(i):
        table = k.module_global("table", np.array([10, 11, 12, 13], np.int32))
        by_select = accy.select(i < 0, 0, accy.select(i > 3, 3, i))
        return table[accy.minimum(accy.maximum(i, 0), 3)], table[by_select]

    assert per_thread(device, look_up, ids) == [[10, 10, 12, 13]] * 2
