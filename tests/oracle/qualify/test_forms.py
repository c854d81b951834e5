"""The instruction forms, what counts as agreeing, and the saved answers of GPUs."""

import json
import lzma
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accy
from accy.backends.ptx import assemble
from accy.host.extras import EXTRAS
from fakegpu import EmulatedDevice
from oracle.executors.device import DeviceExecutor
from oracle.executors.registry import Panel
from oracle.qualify.answers import KEPT_LANES, Answers
from oracle.qualify.comparison import FormsUnit
from oracle.qualify.forms import all_forms, operands_for
from oracle.qualify.tolerance import differences

GPU_ANSWERS = sorted(Path(__file__).with_name("answers").glob("*.json.xz"))


def one_of_each_instruction():
    return {x.name: x for x in reversed(all_forms().values()) if not x.declarations}.values()


def table(*values):
    return np.array([[int.from_bytes(x.tobytes(), "little") for x in values]], np.uint64)


def test_forms_come_from_the_emulators_rows_with_every_modifier():
    assert {
        "add.s32",
        "add.rz.ftz.f32",
        "cvt.rzi.s64.f64",
        "cvt.rn.satfinite.e4m3x2.f32",
        "setp.gtu.ftz.f32",
        "atom.shared.cas.b64",
        "shfl.sync.bfly.b32",
        "vote.sync.ballot.b32",
    } < set(all_forms())
    assert not {"add.rz.s32", "fma.f32", "mul.wide.u64"} & set(all_forms())


@pytest.mark.parametrize(
    ("opcode", "operands", "results"),
    [
        ("sub.s16", np.int16([5, 7]), np.int16([-2])),
        ("cvt.rzi.s8.f32", np.float32([-2.5]), np.int8([-2])),
        ("setp.ltu.and.f64", [*np.float64([2, 1]), np.True_], [np.False_, np.True_]),
        ("atom.shared.cas.b32", np.uint32([4, 4, 9]), np.uint32([4, 9])),
        ("red.global.max.s32", np.int32([-4, 3]), np.int32([3])),
    ],
)
def test_a_form_runs_its_instruction_on_its_operands(opcode, operands, results):
    found = all_forms()[opcode].run(accy.device("emu"), table(*operands).repeat(32, axis=0))
    assert found[31].tolist() == table(*results)[0].tolist()


@pytest.mark.skipif(not EXTRAS["cuda"].installed(), reason="needs the extra cuda")
def test_a_form_of_each_instruction_assembles_and_runs():
    emulator = accy.device("emu")
    for form in one_of_each_instruction():
        assert assemble(form.kernel(emulator.target).text, emulator.target).cubin, form.opcode
        assert form.run(emulator, operands_for(form, 0)).any(), form.opcode


F = np.float32
OTHER_NAN = np.uint32(0x7FFF_FFFF).view(F)


@pytest.mark.parametrize(
    ("opcode", "operands", "emulated", "observed", "differs"),
    [
        ("add.rn.f32", F([1, 1]), F(2), F(2 + 2**-22), True),
        ("add.rn.f32", F([0, 0]), F(0), F(-0.0), True),
        ("add.rn.f32", F([np.nan, 1]), F(np.nan), OTHER_NAN, False),
        ("add.rn.f32", F([np.nan, 1]), F(np.nan), F(1), True),
        ("selp.f32", [F(np.nan), F(1), np.True_], F(np.nan), OTHER_NAN, True),
        ("ex2.approx.f32", F([1]), F(2), F(2 + 2**-21), False),
        ("ex2.approx.f32", F([1]), F(2), F(2 + 2**-19), True),
        ("ex2.approx.f32", F([-130]), F(2**-130), F(0), True),
        ("sin.approx.f32", F([1]), F(0.84), F(0.85), True),
        ("sin.approx.f32", F([1e9]), F(0.54), F(0), False),
        ("div.u32", np.uint32([1, 0]), np.uint32(1), np.uint32(2), False),
        ("div.s32", np.int32([-7, 2]), np.int32(-3), np.int32(-4), True),
        ("rem.s32", np.int32([-7, 2]), np.int32(-1), np.int32(1), False),
    ],
)
def test_answers_may_differ_only_where_the_isa_says(opcode, operands, emulated, observed, differs):
    form = all_forms()[opcode]
    assert differences(form, table(*operands), table(emulated), table(observed)).any() == differs


LEAST = 2.0**-126
# Two pairs of factors. The first product is an f32 but for its exponent, and the second is nearer
# to the least normal than to any such number.
JUST_UNDER, BARELY_UNDER = (LEAST, 1 - 2**-24), (LEAST * (1 + 2**-23), 1 - 2**-23)


@pytest.mark.parametrize(
    ("opcode", "operands", "emulated", "observed", "differs"),
    [
        ("mul.rn.ftz.f32", F(JUST_UNDER), F(0), F(LEAST), True),
        ("mul.rn.ftz.f32", F(BARELY_UNDER), F(LEAST), F(0), False),
        ("mul.rn.ftz.f32", F(BARELY_UNDER), F(LEAST), F(-0.0), True),
        ("mul.rn.ftz.f32", F(BARELY_UNDER), F(LEAST), F(LEAST / 2), True),
        ("mul.rn.ftz.f32", F([LEAST, 1]), F(LEAST), F(0), True),
        ("mul.rn.f32", F(BARELY_UNDER), F(LEAST), F(0), True),
        ("mul.rp.ftz.f32", F(JUST_UNDER), F(0), F(LEAST), False),
        ("mul.rz.ftz.f32", F(BARELY_UNDER), F(0), F(LEAST), True),
        ("fma.rn.ftz.f32", F([*JUST_UNDER, 0]), F(0), F(LEAST), False),
        ("fma.rn.ftz.f32", F([LEAST, LEAST, -LEAST]), F(-LEAST), F(-0.0), False),
        ("fma.rn.ftz.sat.f32", F([LEAST, LEAST, -LEAST]), F(0), F(-LEAST), True),
        ("div.rp.ftz.f32", F([LEAST, 1 + 2**-23]), F(0), F(LEAST), True),
        ("cvt.rn.ftz.f32.f64", np.float64([LEAST * (1 - 2**-26)]), F(LEAST), F(0), False),
        ("cvt.rn.ftz.f32.f64", np.float64([LEAST * (1 - 2**-24)]), F(0), F(LEAST), True),
        ("mul.ftz.f16", np.float16([2**-14, 1 - 2**-11]), np.float16(0), np.float16(2**-14), False),
    ],
)
def test_ftz_may_go_either_way_only_where_sources_disagree(
    opcode, operands, emulated, observed, differs
):
    form, operands = all_forms()[opcode], table(*operands)
    assert form.run(accy.device("emu"), operands.repeat(32, axis=0))[0] == table(emulated)
    assert differences(form, operands, table(emulated), table(observed)).any() == differs


def test_an_mma_that_underflows_from_below_may_give_either_zero():
    form = all_forms()["mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32"]
    emulated, observed = table(*F([-0.0, 0, -0.0, -1])), table(*F([0, -0.0, 2**-149, 0]))
    found = differences(form, operands_for(form, 0)[:1], emulated, observed)
    assert found.tolist() == [[False, True, True, True]]


@pytest.mark.parametrize("types", ["bf16.bf16", "tf32.tf32"])
def test_the_saved_lanes_of_an_mma_show_the_floor_of_its_alignment(types):
    form = all_forms()[f"mma.sync.aligned.m16n8k8.row.col.f32.{types}.f32"]
    operands, target = operands_for(form, 0)[:KEPT_LANES], accy.ir.TARGETS["sm_90"]
    no_floor = replace(target, tensor_core=replace(target.tensor_core, f32_floor=-300))
    answers = (form.run(EmulatedDevice(each), operands) for each in (target, no_floor))
    assert differences(form, operands, *answers).any()


class Refusing:
    """A GPU whose driver refuses all PTX."""

    def __init__(self, target):
        self.target = accy.ir.TARGETS[target]

    def run(self, *args, **options):
        raise accy.AccyError("bad_ptx", "the driver's own words")


def compared(opcode, device):
    gpu = DeviceExecutor("emu", name="cuda")
    gpu.device = device
    (probe,) = FormsUnit((opcode,), 0, None).trials()
    return probe(Panel((gpu,), {}), lambda executor, phase: nullcontext())


def test_a_form_that_the_driver_refuses_is_a_finding_unless_the_architecture_lacks_it():
    (finding,) = compared("add.rn.bf16", Refusing("sm_90")).findings
    assert (finding.what, "the driver's own words" in finding.detail) == ("add.rn.bf16", True)
    report = compared("add.rn.bf16", Refusing("sm_80"))
    assert (report.executors["cuda"].skipped, len(report.findings)) == (1, 0)


def emulated_answers(*opcodes):
    forms = {}
    for form in map(all_forms().get, opcodes):
        operands = operands_for(form, 0)[:KEPT_LANES]
        forms[form.opcode] = operands, form.run(accy.device("emu"), operands)
    return Answers({"name": "the emulator"}, False, "sm_90", forms)


def test_saved_answers_are_replayed_and_one_changed_bit_is_seen(tmp_path):
    answers = emulated_answers("xor.b32", "div.rn.f64", "vote.sync.any.pred", "rsqrt.approx.f64")
    answers.forms["xor.b32"][1][50] ^= 4
    answers.forms["gone.b32"] = answers.forms["div.rn.f64"]
    answers.save(tmp_path / "a.json.xz")
    again = Answers.read(tmp_path / "a.json.xz")
    assert (again.is_real_gpu, again.disagreements()) == (False, ["gone.b32", "xor.b32"])


def test_answers_that_name_respelled_or_refused_forms_are_replayed(tmp_path):
    old = "mma.sync.aligned.m8n8k128.row.col.popc.{}.s32.b1.b1.s32"
    new = [old.replace("popc.{}", f"{name}.popc") for name in ("xor", "and")]
    right, wrong, other = emulated_answers(*new, "cvt.u32.u16").forms.values()
    wrong[1][5] ^= 1
    refused = [
        "cvt.rn.satfinite.tf32.f32",
        "cvt.sat.u32.u16",
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f16",
        "set.eq.u16.u16",
    ]
    forms = {old.format("xor"): right, old.format("and"): wrong, **dict.fromkeys(refused, other)}
    Answers({}, False, "sm_90", forms).save(tmp_path / "a.json.xz")
    again = Answers.read(tmp_path / "a.json.xz")
    assert (set(again.forms), again.disagreements()) == (set(forms), [old.format("and")])
    # What a real GPU has run, the emulator is wrong to refuse.
    assert set(replace(again, is_real_gpu=True).disagreements()) == {old.format("and"), *refused}


@pytest.mark.parametrize(
    "contents",
    [b"", b"text", lzma.compress(b"[]"), lzma.compress(json.dumps({"format": 2}).encode())],
    ids=["empty", "text", "list", "later format"],
)
def test_a_file_of_anything_else_is_refused_by_name(tmp_path, contents):
    (path := tmp_path / "a.json.xz").write_bytes(contents)
    with pytest.raises(accy.AccyError, match=r"a\.json\.xz") as caught:
        Answers.read(path)
    assert caught.value.kind == "bad_file"


@pytest.mark.parametrize(
    "damage",
    [
        {"forms": {}},
        {"forms": {"xor.b32": [7, "00" * 768]}},
        {"forms": {"xor.b32": [0, "00" * 767]}},
        {"operands": ["not hexadecimal"]},
        {"target": "avx2"},
        {"target": ["sm_90"]},
        {"origin": None},
    ],
    ids=lambda damage: str(damage)[:40],
)
def test_a_damaged_file_is_refused_when_it_is_read(tmp_path, damage):
    emulated_answers("xor.b32").save(path := tmp_path / "a.json.xz")
    saved = json.loads(lzma.decompress(path.read_bytes()))
    path.write_bytes(lzma.compress(json.dumps(saved | damage).encode(), preset=0))
    with pytest.raises(accy.AccyError, match=r"a\.json\.xz"):
        Answers.read(path)


def test_a_file_that_is_cut_short_or_has_a_changed_byte_is_refused(tmp_path):
    emulated_answers("xor.b32").save(path := tmp_path / "a.json.xz")
    whole = path.read_bytes()
    for at in range(0, len(whole), 97):
        for contents in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(contents)
            with pytest.raises(accy.AccyError, match=r"a\.json\.xz"):
                Answers.read(path)


def test_a_failed_save_leaves_the_earlier_answers(tmp_path, monkeypatch):
    def fill_the_disk(file, contents):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    emulated_answers("xor.b32").save(path := tmp_path / "a.json.xz")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(accy.AccyError, match="No space left"):
        emulated_answers("or.b32").save(path)
    assert (list(tmp_path.iterdir()), list(Answers.read(path).forms)) == ([path], ["xor.b32"])


@pytest.mark.skipif(not GPU_ANSWERS, reason="no GPU's answers have been saved yet")
def test_the_emulator_agrees_with_every_gpu_that_has_been_run():
    for path in GPU_ANSWERS:
        answers = Answers.read(path)
        assert answers.is_real_gpu, f"{path.name} came from the stand-in driver"
        assert answers.disagreements() == [], path.name


def asynchronous_forms():
    return [form for form in all_forms().values() if form.declarations]


def test_every_asynchronous_form_runs_with_no_fault():
    for form in asynchronous_forms():
        assert form.run(accy.device("emu"), operands_for(form, 0)[32:64]).any(), form.opcode


@pytest.mark.skipif(not EXTRAS["cuda"].installed(), reason="needs the extra cuda")
def test_every_asynchronous_form_assembles():
    for sm in (80, 90):
        for form in asynchronous_forms():
            if form.exists_on(target := accy.ir.TARGETS[f"sm_{sm}"]):
                text = form.kernel(target).text
                name = "sm_90a" if ".target sm_90a" in text else target.name
                assert assemble(text, name).cubin, form.opcode
