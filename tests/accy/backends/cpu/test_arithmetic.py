"""Every scalar op, as machine code: its bits, and that it needs nothing from outside."""

import struct

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.cpu import BACKEND, toolchain
from accy.backends.cpu.arithmetic import RULES
from accy.backends.cpu.prepare import REWRITTEN
from accy.backends.cpu.threads import STATEMENTS
from accy.expand import is_core
from accy.ir import FORMATS, OPS, ROUNDINGS, SCALAR_OPS, TARGETS, f16, f32, f64, i64, u8
from accy.ir.kernel_ops import ID_OPS
from accy.passes.lowering import lower
from accy.tracing import apply
from accy.tracing.rewrite import prune
from properties import values
from tests.accy.backends.cpu.support import assert_matches_interpreter
from tests.accy.backends.support import always_expanded

DIRECT = [format for format in FORMATS.values() if not format.is_narrow]
CPU_TARGETS = [TARGETS[name] for name in ("avx2", "avx512", "neon")]


def every_op(x, y, z):
    rows = [row for row in SCALAR_OPS.values() if x.format in row.formats]
    results = [apply(row.name, *(x, y, z)[: row.arity]) for row in rows]
    return results + [x.astype(to) for to in FORMATS.values() if to is not x.format]


def direct_ops(x, y, z):
    """The ops that are emitted as they stand; the rest are expansions into these."""
    ops = {result.trace.producers[result.var]: result for result in every_op(x, y, z)}
    return [value for op, value in ops.items() if is_core(op) or BACKEND.is_native(op, None)]


def storing(format, lanes, compute):
    """A kernel that stores each result as bits, with every NaN made the same."""

    @k.define(k.buffer(accy.u64), *[k.buffer(format)] * 3, k.scalar(i64), block=1)
    def kernel(out, xs, ys, zs, n):
        i = k.block_id().astype(i64) * (lanes or 1)
        results = compute(*(each.load(i, lanes=lanes) for each in (xs, ys, zs)))
        for row, result in enumerate(results):
            if result.format.is_float:
                bits = result.bitcast(result.format.unsigned)
                result = accy.select(accy.isnan(result), 0x7F, bits)
            out[row * n + i] = result.astype(accy.u64)

    return prune(kernel)


def check(cpu, format, lanes, compute):
    x, y = values.cross([values.edges(format), values.specials(format)])
    x, y = np.concatenate([x, y, x]), np.concatenate([y, x, x[::-7].repeat(7)[: len(x)]])
    blocks = -(-len(x) // (lanes or 1))
    n = blocks * (lanes or 1)
    operands = (np.resize(each, n) for each in (x, y, x[::-1]))
    args = [np.zeros(64 * n, np.uint64), *operands, n]
    assert_matches_interpreter(cpu, storing(format, lanes, compute), args, grid=blocks)


@pytest.mark.parametrize("lanes", [None, 3, 16])
@pytest.mark.parametrize("format", [*DIRECT, f16], ids=str)
def test_emitted_ops_match_the_interpreter_on_edges(cpu, format, lanes):
    check(cpu, format, lanes, direct_ops)


@pytest.mark.parametrize("lanes", [None, 8])
@pytest.mark.parametrize("format", [accy.i8, accy.i32, accy.u32, i64], ids=str)
def test_constant_divisors_and_shift_amounts_keep_the_edge_cases(cpu, format, lanes):
    constants = (0, 1, 7, format.bits, format.min, format.max, -1 if format.is_signed else 2)

    def compute(x, y, z):
        return [apply(op, x, c) for op in ("div", "rem", "shl", "shr", "ushr") for c in constants]

    check(cpu, format, lanes, compute)


@pytest.mark.parametrize("lanes", [None, 8])
@pytest.mark.parametrize("format", [f32, f64], ids=str)
def test_extremes_with_a_constant_keep_nans_and_zeros(cpu, format, lanes):
    def compute(x, y, z):
        pairs = [pair for c in (0.0, -0.0, 1.0, -np.inf, np.nan) for pair in ((x, c), (c, x))]
        return [apply(op, *pair) for op in ("minimum", "maximum", "fmin", "fmax") for pair in pairs]

    check(cpu, format, lanes, compute)


def undefined_symbols(elf):
    """The names that a 64-bit ELF object needs from elsewhere."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [struct.unpack_from("<IIQQQQI", elf, table + 64 * i) for i in range(count)]
    *_, start, size, link = next(section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<IBBHQQ", elf[start + 24 : start + size])
    names = elf[sections[link][4] :]
    return [names[name:].split(b"\0")[0] for name, _, _, home, *_ in symbols if home == 0]


def undefined_in(kernel, target):
    return undefined_symbols(toolchain.compile_object(lower(kernel, target, BACKEND).text, target))


def test_a_call_to_the_math_library_would_be_seen():
    text = "define float @f(float %x) {\n  %y = frem float %x, 3.0\n  ret float %y\n}"
    assert undefined_symbols(toolchain.compile_object(text, TARGETS["avx2"])) == [b"fmodf"]


@pytest.mark.parametrize("target", CPU_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("format", [*DIRECT, f16], ids=str)
def test_emitted_ops_call_no_helper(format, target):
    for lanes in (None, 3, target.vector_bytes // 4):
        assert undefined_in(storing(format, lanes, direct_ops), target) == []


@pytest.mark.parametrize("target", CPU_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("format", accy.ir.FLOATS, ids=str)
def test_expanded_ops_call_no_helper(format, target):
    def compute(x, y, z):
        directed = [accy.fma(x, y, z, rounding=rounding) for rounding in ROUNDINGS[1:]]
        return every_op(x, y, z) + directed

    assert undefined_in(storing(format, target.vector_bytes // 8, compute), target) == []


@pytest.mark.parametrize("target", CPU_TARGETS, ids=lambda target: target.name)
def test_threads_atomics_and_warp_ops_call_no_helper(target):
    formats = accy.i16, accy.u32, i64, f16, f32, f64

    @k.define(k.buffer(u8), *map(k.buffer, formats))
    def kernel(flags, *buffers):
        i = k.thread_id()
        for buffer in buffers:
            for kind in ("add", "max", "exchange"):
                buffer[i] = k.shuffle("up", k.atomic(kind, buffer, 0, buffer[i]), 1)
        k.barrier()
        k.assert_(flags[k.ballot(i > 1)] > 0)
        k.print("{}", k.active_mask())
        a, b, c = buffers[3].load(0, lanes=8), buffers[3].load(0, lanes=4), buffers[4]
        c[0] = k.mma(a, b, c.load(0, lanes=4))

    assert undefined_in(kernel, target) == []


def test_every_kernel_op_has_a_rule_or_is_always_expanded():
    declarations = {"shared", "dynamic_shared", "scratch", "global"}
    covered = {*RULES, *STATEMENTS, *REWRITTEN, *ID_OPS, *declarations}
    expanded = {*always_expanded(BACKEND, TARGETS["avx512"]), "load_matrix", "length"}
    kernel_ops = {name for name, row in OPS.items() if "kernel" in row.dialects}
    assert kernel_ops - covered - expanded == {"estimate"}


def test_a_gpu_estimate_is_refused():
    @k.define(k.buffer(f32))
    def kernel(x):
        x[0] = k.values.emit("estimate", x[0], function="sin")

    with pytest.raises(accy.AccyError, match="estimate") as refusal:
        accy.device("cpu").load(kernel)
    assert refusal.value.kind == "unsupported"
