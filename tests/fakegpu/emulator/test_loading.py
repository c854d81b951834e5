import random
import re

import numpy as np
import pytest

import accy
import fakegpu
from accy.backends.ptx import BACKEND
from accy.passes.lowering import lower
from properties import SUITES
from tests.fakegpu.emulator.running import HEADER, damaged, fault, module, run

SCALE = f"""// As people write it.
{HEADER}
.file 1 "scale.cu", 0, 0
.global .align 4 .s32 offsets[2] = {{-1, 0x10}};
.entry other() {{ ret; }}
.visible .entry scale(.param .u64 .ptr .global .align 4 data, .param .s32 factor)
.maxntid 64, 1, 1
{{
    .reg .u32 i, value; /* two
    lines */ .reg .u64 at;
    ld.param.u64 at, [data];
    mov.u32 i, %tid.x;
    mad.wide.u32 at, i, 4, at;
    .loc 1 7 3
    ld.s32 value, [at];
    ld.param.s32 i, [factor];
    mul.lo.s32 value, value, i;
    ld.global.s32 i, [offsets+4];
    add.s32 value, value, i;
    st.s32 [at], value;
}}
"""


def scale(text=SCALE, entry="scale", block=3, factor=np.int32(-2)):  # noqa: B008
    x = np.int32([1, 2, 3])
    accy.device("emu").run(text, entry=entry, grid=1, block=block, args=[x, factor])
    return x.tolist()


@pytest.mark.parametrize(
    "text",
    [SCALE, "\ufeff" + SCALE, SCALE.replace("\n", "\r\n"), SCALE.replace("\n", "\r"), SCALE + "\0"],
)
def test_hand_written_text_runs_however_it_was_saved(text):
    assert scale(text) == scale(fakegpu.from_ptx(text, "scale"), factor=-2) == [14, 12, 10]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"entry": None}, "no_kernel", "other, scale"),
        ({"entry": "shift"}, "no_kernel", "'shift'"),
        ({"entry": "other"}, "bad_arity", "0 arguments"),
        ({"factor": np.int64(2)}, "format_mismatch", "'factor' of scale: it has 8 bytes"),
        ({"block": 65}, "bad_launch", "at most 64"),
        ({"block": 4}, "out_of_bounds", "scale.cu:7: in kernel 'scale', thread 3 .* data.3."),
    ],
)
def test_a_bad_launch_is_refused_in_the_users_terms(options, kind, words):
    with pytest.raises(accy.AccyError, match=words) as caught:
        scale(**options)
    assert caught.value.kind == kind


def test_a_module_global_has_its_declared_type():
    emu = accy.device("emu")
    offsets = emu.module_global(emu.load(SCALE, entry="scale"), "offsets")
    assert emu.download(offsets).tolist() == [-1, 16]


def test_targets_that_cannot_run_the_text_are_refused():
    with pytest.raises(accy.AccyError, match="sm_90, not sm_80"):
        accy.device("emu", target="sm_80").load(SCALE, entry="scale")
    with pytest.raises(accy.AccyError, match="avx2 is not a GPU"):
        accy.device("emu", target="avx2")


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("wgmma.fence.sync.aligned;", "wgmma.fence"),
        ("tex.1d.v4.s32.s32 {%r1, %r2, %r3, %r4}, [%rd0, {%r0}];", "tex.1d"),
        ("barrier.cluster.arrive;", ".cluster"),
        ("fence.proxy.async;", "fence.proxy.async"),
        ("cp.async.bulk.commit_group;", ".bulk"),
        ("mbarrier.init.shared.b64 [%r0], 1;", "mbarrier.init"),
        ("add.sat.u32 %r1, %r0, 1;", ".sat"),
        ("add.rz.f16 %h1, %h0, %h0;", ".rz"),
        ("fma.rz.bf16x2 %r1, %r0, %r0, %r0;", "fma.rz.bf16x2"),
        ("add.rn.ftz.f64 %rd2, %rd1, %rd1;", ".ftz"),
        ("ld.shared::cluster.u32 %r1, [%rd0];", ".shared::cluster"),
        ("ld.global.global.u32 %r1, [%rd0];", ".global"),
        ("mov.u32 %r1, %clock;", "%clock"),
        ("call helper;", "calls"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name_and_line(code, name):
    error = fault(f"ret;\n{code}")
    assert error.kind == "unsupported"
    assert error.message.startswith("line 11 of the PTX")
    assert name in error.message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("add.u32 %r8, %r0, 1;", "%r8 is not a declared register"),
        ("add.u32 %r1, %r0;", "takes 3 operands"),
        ("add.u32 %r1, %rd0, 1;", "%rd0 is the wrong size"),
        ("add.f32 %r1, %r0, 1;", "integer literal"),
        ("add.u32 %r1, %r0, 1 ret;", "expected ';'"),
        ("bra nowhere;", "no label nowhere"),
        ("@%r0 ret;", "not a declared predicate"),
        ("ld.param.u64 %rd2, [x+4];", "does not fit x"),
        (".reg .b32 twice, twice;", "declared twice"),
        ("mov.u64 %rd2, 0x10000000000000000;", "at most 64 bits"),
    ],
)
def test_malformed_text_is_refused_with_its_line(code, words):
    error = fault(f"ret;\n{code}")
    assert error.kind == "bad_ptx"
    assert re.match(f"line 11 of the PTX: .*{re.escape(words)}", error.message)


@pytest.mark.parametrize("expression", ["(3 > 2) ? 4 : 5", "(.s64) 4"])
def test_a_constant_that_is_not_modelled_is_not_called_malformed(expression):
    assert fault(f"mov.u32 %r1, {expression};").kind == "unsupported"


def test_the_oldest_targets_flush_subnormals():
    text = """.version 1.4 .target sm_13 .entry f(.param .u64 x) { .reg .u64 p; .reg .f32 v;
        ld.param.u64 p, [x]; ld.global.f32 v, [p];
        mad.f32 v, v, 2.0, 0.0; st.global.f32 [p], v; }"""
    for given, expected in (3, 6), (2.0**-140, 0):
        x = np.float32([given])
        accy.device("emu").run(text, grid=1, block=1, args=[x])
        assert x == expected


def test_the_last_instruction_need_not_return():
    assert run("st.global.u32 [%rd0], 3; end:") == [3]


@pytest.mark.parametrize(
    ("body", "declarations"),
    [
        ("{" * 64 + "}" * 64, ""),
        ("mov.u32 %r1, " + "(" * 65 + "1" + ")" * 65 + ";", ""),
        ("mov.u32 %r1, " + "-" * 9999 + "1;", ""),
        ("", ".global .b8 a[1 << 27], b[1 << 27], c;"),
        ("", ".global .b8 a[][1 << 28] = {{1}, {1}};"),
        ("", ".global .b8 a" + "[1]" * 65 + ";"),
        (".local .b8 a[1 << 20]; st.local.u8 [a], 0;", ""),
        ("".join(f"a{i}: @%p0 bra a{i};" for i in range(2001)), ""),
        (".reg .b64 w<17000>;" + "".join(f"st.u64 [%rd0], w{i};" for i in range(17000)), ""),
        ("call f65;", ".func f0 {}" + "".join(f".func f{i + 1} {{call f{i};}}" for i in range(65))),
        (
            "call f40;",
            ".func f0 {}" + "".join(f".func f{i + 1} {{call f{i}; call f{i};}}" for i in range(40)),
        ),
        (" " * 2**25, ""),
    ],
    ids=range(12),
)
def test_text_past_a_limit_is_refused(body, declarations):
    assert fault(body, declarations=declarations).kind == "limit"


def test_text_at_a_limit_is_accepted():
    body = "{" * 63 + ".reg .b32 many<4000000000>; st.u32 [%rd0], " + "(" * 64 + "1" + ")" * 64
    assert run(body + ";" + "}" * 63) == [1]


def test_damaged_text_loads_or_is_refused_with_a_line():
    emu, rng, refused = accy.device("emu"), random.Random(0), 0
    kernels = [case.function.kernel for case in SUITES["kernels"].cases(0, 0)]
    generated = min((lower(kernel, emu.target, BACKEND).text for kernel in kernels), key=len)
    for text in [SCALE.replace(".entry other() { ret; }", ""), module("ret;"), generated] * 60:
        try:
            emu.load(damaged(text, rng))
        except accy.AccyError as error:
            refused += 1
            assert re.match(r"line \d+ of the PTX", error.message)  # noqa: PT017
    assert refused > 60
