"""The instruction forms and the emulator's refusals, against NVIDIA's assemblers.

An assembler names every line that it refuses, so each test gives it one module of many lines.
"""

import re
import shutil
import subprocess
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path

import pytest

import accy
from accy.backends.ptx import assemble
from accy.host.extras import EXTRAS
from accy.ir import TARGETS
from fakegpu.emulator.instructions.wgmma import shapes
from fakegpu.emulator.linking.architectures import first_sm, first_version
from oracle.qualify.form import Form, bank, registers
from oracle.qualify.forms import _plain, _product, all_forms
from oracle.qualify.opcodes import lanewise, refusal, types_in
from tests.fakegpu.emulator.running import HEADER, fault, module

TOOLKIT = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")


@pytest.fixture(params=["nvJitLink", "ptxas"])
def refused(request, tmp_path):
    """A function from forms, a target and a version to the opcodes that an assembler refuses."""
    if request.param == "nvJitLink" and not EXTRAS["cuda"].installed():
        pytest.skip("needs the extra cuda")
    if request.param == "ptxas":
        about = subprocess.check_output([TOOLKIT, "--version"], text=True) if TOOLKIT else ""
        if not re.search(r"release 1[3-9]", about):
            pytest.skip("needs the ptxas of CUDA 13 or later")

    def complaints(text, target):
        if request.param == "ptxas":
            Path(source := tmp_path / "a.ptx").write_text(text)
            command = [TOOLKIT, "-arch", target, source, "-o", tmp_path / "a.cubin"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            return done.stderr if done.returncode else ""
        try:
            assemble(text, replace(TARGETS["sm_90"], sm=int(target[3:])))
        except accy.AccyError as error:
            return error.message
        return ""

    def opcodes(forms, target, version):
        head = f""".version {version}\n.target {target}\n.address_size 64
            .shared .align 8 .b64 slots[32];
            .visible .entry forms() {{ .reg .b32 %lane; .reg .b64 %own, %row;\n"""
        log = complaints(head + "".join(map(as_line, forms)) + "ret; }", target)
        lines = re.findall(r"line (\d+); error", log)
        assert lines or not log, log
        assert not re.search(r"line \d+; fatal", log), log
        return {forms[int(line) - 1 - head.count("\n")].opcode for line in lines}

    return opcodes


def single_forms():
    return [form for form in all_forms().values() if not form.declarations]


def as_line(form):
    registers = [
        f".reg {bank(type)} %{letter}{i};"
        for letter, types in (("d", form.results), ("a", form.operands))
        for i, type in enumerate(types)
    ]
    return f"{{ {' '.join(registers)} {form.code} }}\n"


@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90])
def test_each_form_assembles_for_just_the_architectures_that_are_said_to_have_it(refused, sm):
    by_version = sorted(single_forms(), key=lambda form: form.ptx_version)
    for version, group in groupby(by_version, lambda form: form.ptx_version):
        forms = list(group)
        lacked = {form.opcode for form in forms if first_sm(form.opcode) > sm}
        assert refused(forms, f"sm_{sm}", version) == lacked
        assert sm < 90 or not lacked


# Instructions that have no form. %own is an address, and %lane a word.
OTHERS = """ld.relaxed.gpu.b32 %lane, [%own]; ld.mmio.relaxed.sys.global.b32 %lane, [%own];
    ld.shared::cta.b32 %lane, [slots]; ld.global.L1::evict_last.b32 %lane, [%own];
    ld.global.L2::128B.b32 %lane, [%own]; ld.global.L2::256B.b32 %lane, [%own];
    ld.global.L2::cache_hint.b32 %lane, [%own], %row; prefetch.global.L2::evict_last [%own];
    createpolicy.fractional.L2::evict_last.b64 %row, 1.0; fence.sc.gpu; bar.cta.sync 0;
    red.global.add.v2.f32 [%own], {%lane, %lane}; cp.async.wait_all; griddepcontrol.wait;
    cp.async.ca.shared.global [slots], [%own], 4; elect.sync %lane|%p, -1; activemask.b32 %lane;
    ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%lane}, [slots]; cvta.param.u64 %row, %own;
    stmatrix.sync.aligned.m8n8.x1.shared.b16 [slots], {%lane};
    movmatrix.sync.aligned.m8n8.trans.b16 %lane, %lane; lop3.or.b32 %lane|%p, 1, 2, 3, 4, %p;
    mbarrier.init.shared.b64 [slots], 1; mbarrier.test_wait.parity.shared.b64 %p, [slots], 0;
    mbarrier.try_wait.shared.b64 %p, [slots], %row; mbarrier.expect_tx.shared.b64 [slots], 16;
    mbarrier.arrive.relaxed.cta.shared.b64 %row, [slots]; cp.async.mbarrier.arrive.b64 [%own];
    mbarrier.arrive.release.cta.shared.b64 %row, [slots]; fence.proxy.async; fence.proxy.alias;
    fence.mbarrier_init.release.cluster; fence.proxy.tensormap::generic.release.gpu;
    barrier.cluster.arrive; barrier.cluster.arrive.relaxed; mapa.u64 %row, %own, 1;
    getctarank.u64 %lane, %own; ld.shared::cluster.b32 %lane, [%own]; fence.acq_rel.cluster;
    cp.async.bulk.global.shared::cta.bulk_group [%own], [slots], 16; cp.async.bulk.commit_group;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [slots], [%own], 16, [slots];
    st.async.mbarrier::complete_tx::bytes.u32 [%own], %lane, [%row]; prefetch.tensormap [%own];
    wmma.load.a.sync.aligned.row.m16n16k16.s8 {%lane, %lane}, [%own];
    wmma.load.a.sync.aligned.row.m16n16k16.bf16 {%lane, %lane, %lane, %lane}, [%own]"""


@pytest.mark.parametrize("refused", ["ptxas"], indirect=True)
@pytest.mark.parametrize(
    ("sm", "versions"),
    [(75, "6.3 6.4 6.5 7.8"), (80, "7.0"), (86, "7.1 7.3 7.5 7.6 7.7"), (89, "7.8 8.1"),
     (90, "7.8 8.0 8.1 8.3 8.6")],
)  # fmt: skip
def test_an_instruction_needs_the_version_that_the_assembler_asks_for(refused, sm, versions):
    others = [Form(x.split()[0], (), (), f".reg .pred %p; {x.strip()};") for x in OTHERS.split(";")]
    forms = [*single_forms(), *others]
    for version in versions.split():
        number = tuple(map(int, version.split(".")))
        opcodes = (form.opcode for form in forms)
        lacked = {x for x in opcodes if first_sm(x) > sm or first_version(x, sm) > number}
        assert refused(forms, f"sm_{sm}", version) == lacked, version


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (".version 7.0 .target sm_90", "line 1 .* sm_90 needs .version 7.8 or later, not 7.0"),
        (".version 7.5 .target sm_80", "line 8 .* bmsk.wrap.b32 needs .version 7.6"),
    ],
)
def test_what_is_newer_than_the_modules_version_is_bad_ptx(header, words):
    text = module("bmsk.wrap.b32 %r1, %r0, 2;").replace(HEADER, f"{header}\n")
    with pytest.raises(accy.AccyError, match=words) as caught:
        accy.device("emu").load(text)
    assert caught.value.kind == "bad_ptx"


@pytest.mark.parametrize("refused", ["ptxas"], indirect=True)
def test_wgmma_has_the_shapes_that_the_assembler_has(refused):
    forms, lacked = [], set()
    kinds = [("s32.s8.s8", 32, ""), ("s32.b1.b1.and.popc", 256, ""), ("f32.tf32.tf32", 8, ", 1, 1")]
    for (types, depth, scales), width in product(kinds, range(8, 257, 8)):
        shape, sums = f"m64n{width}k{depth}", ("b32",) * (width // 2)
        opcode = f"wgmma.mma_async.sync.aligned.{shape}.{types}"
        code = f"{opcode} {{{registers('d', 0, len(sums))}}}, %own, %row, 1{scales};"
        forms.append(Form(opcode, sums, (), code))
        lacked |= set() if shape in shapes(types.split(".")[1]) else {opcode}
    assert refused(forms, "sm_90a", "8.4") == lacked


def near_misses():
    """Each arithmetic form with another modifier, with one fewer, or with another type."""
    words = "sat satfinite relu ftz NaN rn rz rni rna approx full lo hi".split()  # noqa: SIM905
    others = "pred b16 b32 u8 u16 s16 u32 s32 u64 f16 bf16 f32 f64 f16x2 u16x2".split()  # noqa: SIM905
    for opcode, form in lanewise().items():
        types = types_in(opcode)
        head = opcode.split(".")[: -len(types)]
        if len(types) == 1 and set(head[1:]) <= set(words):
            for word in words:
                changed = [x for x in head if x != word] if word in head else [*head, word]
                yield _plain(".".join(changed + types), form.result, *form.operands)
            for type in others:
                ports = (type if x == types[0] else x for x in (form.result, *form.operands))
                yield _plain(".".join([*head, type]), *ports)


def test_the_emulator_calls_arithmetic_bad_only_if_the_assembler_refuses_it(refused):
    forms = list({form.opcode: form for form in near_misses()}.values())
    bad = {form.opcode for form in forms if refusal(form.opcode, 90) == "bad_ptx"}
    illegal = refused(forms, "sm_90", "8.7")
    assert bad <= illegal
    assert "add.sat.u32" in bad
    assert len(bad) > 0.9 * len(illegal)


def candidates():
    """Combinations of types and modifiers, whether or not they exist."""
    integers = [f"{kind}{bits}" for kind in "us" for bits in (8, 16, 32, 64)]
    numbers = [*integers, "f16", "bf16", "f32", "f64"]
    clamps = "", ".sat", ".satfinite", ".relu", ".satfinite.sat", ".relu.satfinite"
    for to, source, mode, ftz, clamp in product(
        numbers, numbers, ("", ".rn", ".rm", ".rzi"), ("", ".ftz"), clamps
    ):
        yield _plain(f"cvt{mode}{ftz}{clamp}.{to}.{source}", to, source)
    for mode, clamp in product(("rn", "rz", "rna"), clamps):
        yield _plain(f"cvt.{mode}{clamp}.tf32.f32", "tf32", "f32")
    compared = "b16", "u16", "s16", "u32", "s32", "f16", "bf16", "f32", "f64", "f16x2", "bf16x2"
    for to, source, ftz in product(compared, compared, ("", ".ftz")):
        yield _plain(f"set.eq{ftz}.{to}.{source}", to, source, source)
    for (shape, type), to, start in product(
        [("k8", "f16"), ("k16", "f16"), ("k16", "e4m3"), ("k32", "e5m2")], *[("f16", "f32")] * 2
    ):
        yield _product(f"mma.sync.aligned.m16n8{shape}.row.col.{to}.{type}.{type}.{start}")
    for words in "popc.xor", "xor.popc", "popc.and", "and.popc":
        yield _product(f"mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.{words}")


def test_the_emulator_runs_nothing_that_the_assembler_refuses_and_calls_nothing_else_bad(refused):
    forms = list(candidates())
    illegal = refused(forms, "sm_90", "8.7")
    kinds = {form.opcode: refusal(form.opcode, 90) for form in forms}
    assert {opcode for opcode, kind in kinds.items() if kind is None} & illegal == set()
    assert {opcode for opcode, kind in kinds.items() if kind == "bad_ptx"} - illegal == set()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("add.sat.u32 %r1, %r0, 1;", "add cannot have"),
        ("add.rz.f16 %h1, %h0, %h0;", "add.rz.f16"),
        ("add.rn.ftz.f64 %rd2, %rd1, %rd1;", "add.rn.ftz.f64"),
        ("cvt.sat.u32.u16 %r1, %h0;", "no .u16 is out of range"),
        ("cvt.sat.f32.bf16 %r1, %h0;", "a conversion of bf16"),
        ("cvt.rn.satfinite.sat.f16.f32 %h1, %r0;", "both .sat and .satfinite"),
        ("cvt.rn.satfinite.tf32.f32 %r1, %r0;", "needs .target sm_100"),
        ("set.eq.u16.u32 %h1, %r0, %r0;", "cannot give a .u16"),
        ("set.eq.ftz.bf16.f32 %h1, %r0, %r0;", ".ftz"),
        ("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f16;", "one type"),
        ("mma.sync.aligned.m8n8k4.row.col.f16.f16.f16.f32;", "one type"),
        ("mma.sync.aligned.m16n8k8.row.col.s32.f16.f16.f32;", "cannot give a .s32"),
        ("wmma.mma.sync.aligned.m16n16k16.row.row.s32.u8.s8.s32;", "both of its operands"),
        ("mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.popc.xor;", ".xor before .popc"),
    ],
)
def test_an_illegal_combination_is_bad_ptx_with_its_line_and_cause(code, words):
    error = fault(code)
    assert (error.kind, error.message[:7], words in error.message) == ("bad_ptx", "line 10", True)


def test_an_instruction_that_is_newer_than_the_modules_target_is_bad_ptx():
    with pytest.raises(accy.AccyError, match=r"add\.rn\.bf16 needs \.target sm_90") as caught:
        accy.device("emu").load(all_forms()["add.rn.bf16"].kernel(TARGETS["sm_80"]))
    assert caught.value.kind == "bad_ptx"
