"""What the instructions look like, where speed depends on it."""

import re

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.cpu import BACKEND, toolchain
from accy.backends.cpu.pool_text import pool_text
from accy.ir import TARGETS, f32, i64, u32
from accy.passes.lowering import lower


def assembly(kernel, name):
    return toolchain.assembly(lower(kernel, TARGETS[name], BACKEND).text, TARGETS[name])


@pytest.mark.parametrize(
    ("name", "columns", "fma"),
    [("avx512", 4, "vfmadd"), ("avx2", 2, "vfmadd"), ("neon", 4, "fmla")],
)
def test_a_tile_of_accumulators_stays_in_registers(name, columns, fma):
    lanes, rows = TARGETS[name].vector_bytes // 4, 4 if name == "neon" else 6

    @k.define(*[k.buffer(f32)] * 3, k.scalar(i64))
    def tile(a, b, c, depth):
        def step(p, sums):
            panel = [b.load((p * columns + j) * lanes, lanes=lanes) for j in range(columns)]
            scalars = [a[p * rows + i] for i in range(rows)]
            factors = [(x, y) for x in scalars for y in panel]
            return [accy.fma(x, y, total) for (x, y), total in zip(factors, sums, strict=True)]

        zeros = [k.constant(f32, [0] * lanes)] * (rows * columns)
        for i, total in enumerate(k.for_loop(0, depth, 1, zeros, step)):
            c[i * lanes] = total

    (loop,) = (block for block in re.split(r"\n\.LBB", assembly(tile, name)) if fma in block)
    assert loop.count(fma) == rows * columns
    assert not re.search(r"\(%rsp\)|\[sp", loop)


@pytest.mark.parametrize(("name", "register"), [("avx512", "zmm"), ("avx2", "ymm")])
def test_an_authored_saxpy_moves_whole_vectors(name, register):
    @k.define(k.scalar(f32), k.buffer(f32), k.buffer(f32), k.scalar(u32))
    def saxpy(a, x, y, n):
        i = k.global_id("x")
        with k.when(i < n):
            y[i] = a * x[i] + y[i]

    text = assembly(saxpy, name)
    moves = re.findall(r"vmovups.*\(%\w+,%\w+,4\)", text)
    assert len(moves) == 3 * 64 // TARGETS[name].vector_bytes
    assert re.search(rf"vmulps.*{register}", text)
    assert "vfmadd" not in text


@pytest.mark.parametrize("name", ["avx2", "neon"])
def test_the_pool_compiles_for_each_architecture(name):
    assert "pthread_cond_wait" in toolchain.assembly(pool_text(TARGETS[name]), TARGETS[name])


def test_names_and_messages_cannot_change_the_code():
    def text(name, message):
        @k.define(k.buffer(f32), name=name)
        def kernel(x):
            k.assert_(x[0] > 0, message)
            k.print(message + "{}", k.module_global(message, x.format.dtype.type([1]))[0])

        code = lower(kernel, TARGETS["avx2"], BACKEND)
        assert re.fullmatch(r"\w+", code.entry, re.ASCII)
        return code.text.replace(code.entry, "")

    hostile = '"\n} ret void ; é %v1 $x'
    assert text(hostile, hostile) == text("plain", "plain")


@pytest.mark.parametrize(
    ("triple", "features", "names"),
    [
        ("x86_64-unknown-linux-gnu", "avx512f avx512bw avx512cd avx512dq avx512vl", "avx512 avx2"),
        ("x86_64-unknown-linux-gnu", "avx512f avx512cd", "avx2"),
        ("arm64-apple-darwin", "", "neon"),
    ],
)
def test_a_processor_runs_the_targets_whose_features_it_has(triple, features, names):
    has = frozenset(f"avx avx2 bmi bmi2 f16c fma lzcnt movbe {features}".split())
    assert [target.name for target in toolchain.targets_for(triple, has)] == names.split()


@pytest.mark.parametrize(("system", "lack"), [("linux-gnu", "FMA"), ("windows-msvc", "POSIX")])
def test_a_machine_that_cannot_run_the_code_is_refused(system, lack):
    with pytest.raises(accy.AccyError, match=lack) as refusal:
        toolchain.targets_for(f"x86_64-pc-{system}", frozenset({"avx", "sse4.2"}))
    assert refusal.value.kind == "no_device"


@pytest.mark.parametrize(("wide", "narrow"), [("i32", "i8"), ("i32", "i16"), ("i64", "i32")])
def test_a_narrowing_store_of_one_lane_is_not_as_wide_as_its_source(wide, narrow):
    @k.define(k.buffer(narrow), k.buffer(wide))
    def tail(out, x):
        is_inside = k.constant(i64, np.arange(8)) + 1024 < 1025
        out.store(0, x.load(0, lanes=8).astype(narrow), mask=is_inside)

    assert re.search(r"vpmov[dq][bwd]\s.*\) \{%k", assembly(tail, "avx512"))
