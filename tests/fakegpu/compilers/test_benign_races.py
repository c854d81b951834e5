"""Races that cannot change a result pass in CUDA C, and each one's faulty twin does not.

Inputs are constant, so that a twin cannot be told by its values.
"""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import accy
import fakegpu

pytest.importorskip("cuda.bindings.nvrtc")
SAME, UNUSED, GUESS = "store the same value", "never used", "first guess"


def kernel(body):
    """`t` is the thread's index in its block, and `i` in the grid. The body starts on line 3."""
    return fakegpu.from_cuda(
        "__global__ void f(float *o, float *x, int *n, float zero) { __shared__ float s[64];\n"
        f"int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n{body} }}"
    )


def run(body, grid=1, block=64, *, fill=1):
    """What a collecting launch finds, and `o`. A plain launch must come to the same verdict."""

    def launch():
        o, x = np.full((2, 256), fill, np.float32)
        emu.run(module, grid=grid, block=block, args=[o, x, np.zeros(256, np.int32), 0.0])
        return o

    emu = accy.device("emu")
    module = emu.load(kernel(body))
    with emu.collecting() as found:
        o = launch()
    if found.errors:
        with pytest.raises(accy.AccyError) as caught:
            launch()
        assert caught.value.key in [error.key for error in found.errors]
    else:
        assert_array_equal(launch(), o)
    return found, o


SUM = "float v = x[t % 32]; for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);"
COUNT = "int count = 0; for (float v = x[0] + 9; v > 1; v /= 2) count++;"
READ = 'float v = *(o + min(i, 19)); asm volatile("" :: "f"(v));'
CAS = """unsigned *p = (unsigned *)o, first = __ldcg(p), old = first, seen;
    do { seen = old; old = atomicCAS(p, seen, __float_as_uint(__uint_as_float(seen) + 1)); }
    while (old != seen);"""

# What is benign about the body, the body, its grid, and the change that makes it faulty.
TWINS = [
    (SAME, "if (x[i] >= 0) o[0] = 1;", 3, "= 1", "= t"),
    (SAME, "o[0] = 1;", 3, "= 1", "= blockIdx.x"),
    (SAME, "o[0] = x[0] + 1;", 1, "x[0]", "o[0]"),
    (SAME, "if (!t) o[0] = x[0] + 1;", 2, "x[0]", "x[blockIdx.x]"),
    (SAME, "o[0] = x[0] * 3;", 2, "* 3", "+ zero * t"),
    (SAME, "o[0] = x[0] > 0 ? 1 : 2;", 1, "x[0]", "x[t]"),
    (SAME, COUNT + "o[0] = count;", 1, "x[0]", "x[t]"),
    (SAME, "o[i / 2] = x[i / 2];", 2, "x[i / 2]", "x[i]"),
    (SAME, "o[n[i]] = 2 * x[n[i]];", 2, "x[n[i]]", "x[i]"),
    (SAME, "o[n[i]] = n[i];", 2, "o[n[i]]", "o[n[i] / 2]"),
    (SAME, SUM + "s[0] = v; __syncthreads(); o[t] = s[0];", 1, "d = 16", "d = 8"),
    (SAME, SUM + "s[0] = v; __syncthreads(); o[t] = s[0];", 1, "x[t % 32]", "x[t]"),
    (SAME, "if (t == 0) o[0] = x[0];\n__syncwarp(); if (t == 40) o[0] = x[0] ;", 1, "0] ;", "1];"),
    (SAME, "s[t] = x[t]; __syncthreads(); if (!t) o[0] = s[5];", 2, "x[t]", "x[i]"),
    (
        SAME,
        "for (int j = blockDim.x / 64; j < 2; j++) { if (t == 0) o[0] = j; __syncwarp(); }\n"
        "if (t == 40) o[0] = 1;",
        1,
        "/ 64",
        "/ 65",
    ),
    (UNUSED, READ + "if (i < 20) o[i] = 2 * v;", 2, "2 * v;", "2 * v; if (i == 33) x[0] = v;"),
    (UNUSED, READ + "x[i] = i < 20 ? v : 0; if (i < 20) o[i] = 2;", 2, "i < 20 ?", "i < 21 ?"),
    (UNUSED, READ + "if (i < 20) o[i] = v;", 1, "= v;", "= v; if (t == 33 && v > 5) x[0] = 1;"),
    (
        UNUSED,
        READ + "v = __shfl_sync(~0u, v, 19); if (i < 20) o[i] = v;",
        1,
        "v, 19)",
        "v, 20)",
    ),
    (
        UNUSED,
        'o[i] = 2; float v = *(o + (i ^ 1)); asm volatile("" :: "f"(v)); x[i] = n[i] ? v : 0;',
        2,
        "n[i] ?",
        "n[i] == i - 33 ?",
    ),
    (GUESS, CAS, 2, "while (old != seen);", "while (old != seen); x[i] = first;"),
    (GUESS, CAS.replace("ldcg", "ldg"), 2, "do {", "x[i] = first; do {"),
    (GUESS, CAS.replace("ldcg", "ldcs") + "x[i] = old;", 2, "while (old != seen)", "while (0)"),
    (GUESS, CAS.replace("__ldcg", "*"), 2, "do {", "if (i == 70) *p = 0; do {"),
]


@pytest.mark.parametrize(("words", "body", "grid", "old", "new"), TWINS)
def test_a_benign_race_is_counted_and_its_twin_is_a_fault(words, body, grid, old, new):
    found, _ = run(body, grid)
    assert not found.errors
    assert [line for line in found.benign if words in line and "kernel.cu:" in line]
    assert old in body
    for fill in 0, 1:
        found, _ = run(body.replace(old, new), grid, fill=fill)
        assert {error.kind for error in found.errors} == {"race"}


def test_a_replayed_launch_has_its_effects_once(capsys):
    found, o = run('o[i] += 1; if (!i) printf("x"); o[255] = 7;', 2)
    assert list(o) == [2] * 128 + [1] * 127 + [7]
    assert capsys.readouterr().out == "xx"  # `run` makes two launches
    assert dict(found.benign) == {"threads store the same value to o at kernel.cu:3": 1}


def test_a_replayed_launch_is_counted_once():
    emu, args = accy.device("emu"), [*np.ones((2, 1), np.float32), np.zeros(1, np.int32), 0.0]
    with emu.counting() as launches:
        emu.run(kernel("o[0] = 1;"), grid=1, block=32, args=args)
    assert [counts.global_requests for counts in launches] == [{4: 1}]


def test_one_used_racy_value_hides_no_other():
    found, _ = run("s[t] = o[t] = 2;\nfloat a = s[t ^ 1];\nfloat b = o[t ^ 1];\nx[t] = a + b;")
    lines = {error.buffer: [place.line for place in error.places] for error in found.errors}
    assert lines == {"s": [3, 4], "o": [3, 5]}


def test_a_race_in_a_long_loop_is_found():
    found, _ = run("for (int j = 0; j < 700 + n[0]; j++) { o[0] += 1; __threadfence_block(); }")
    assert [error.buffer for error in found.errors] == ["o"]


VOLATILE = """volatile float *v = s; v[t] = x[t]; __syncthreads();
    if (t < 32) for (int d = 32; d; d /= 2) v[t] += v[t + d];
    if (!t) o[blockIdx.x] = v[0];"""


@pytest.mark.parametrize(
    ("body", "old", "new", "words"),
    [
        (VOLATILE, "__syncthreads();", "", "in a race"),
        ("volatile float *v = o; v[i] += 1;", "v[i]", "v[i / 2]", "not atomically"),
        ("volatile float *v = o; if (!t) v[i] += 1;", "v[i]", "v[0]", "not atomically"),
        ("o[i] = 2; __syncthreads(); x[i] = __ldg(o + 128 + i);", "128 + i", "(i ^ 1)", "cache"),
        (
            "__shared__ float4 q[64]; float4 v; v.x = x[t]; v.y = 1; v.z = 2; q[t] = v;"
            "__syncthreads(); o[i] = q[t ^ 1].x;",
            "1].x",
            "1].w",
            "uninitialised",
        ),
    ],
)
def test_an_idiom_hides_no_fault(body, old, new, words):
    assert not run(body, 2)[0].errors
    assert words in run(body.replace(old, new), 2)[0].errors[0].message


def test_volatile_accesses_may_hand_data_over():
    body = """volatile float *v = s; if (!t) v[0] = 0; __syncthreads();
        if (t == 40) { v[1] = 5; __threadfence_block(); v[0] = 1; }
        if (t == 0) { while (!v[0]); o[0] = v[1]; }"""
    found, o = run(body)
    assert (found.errors, o[0]) == ([], 5)
