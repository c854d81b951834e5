"""The instruction forms, what counts as agreeing, and the saved answers of GPUs."""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import accy
from accy.backends.ptx import assemble
from accy.ir.extras import EXTRAS
from oracle.qualify.answers import KEPT_LANES, Answers
from oracle.qualify.forms import all_forms, operands_for
from oracle.qualify.leeway import differences

GPU_ANSWERS = sorted(Path(__file__).with_name("answers").glob("*.json.xz"))


def one_of_each_instruction():
    """But the first of `set` and `mma`, which only the emulator accepts."""
    first = {form.name: form for form in reversed(all_forms().values())}
    others = "set.eq.u32.f32", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    return (first | {form.name: form for form in map(all_forms().get, others)}).values()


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


def emulated_answers(*opcodes):
    forms = {}
    for form in map(all_forms().get, opcodes):
        operands = operands_for(form, 0)[:KEPT_LANES]
        forms[form.opcode] = operands, form.run(accy.device("emu"), operands)
    return Answers({"name": "the emulator"}, False, "sm_90", forms)


def test_saved_answers_are_replayed_and_one_changed_bit_is_seen(tmp_path):
    answers = emulated_answers("xor.b32", "div.rn.f64", "vote.sync.any.pred")
    answers.forms["xor.b32"][1][50] ^= 4
    answers.forms["gone.b32"] = answers.forms["div.rn.f64"]
    answers.save(tmp_path / "a.json.xz")
    again = Answers.read(tmp_path / "a.json.xz")
    assert (again.is_real_gpu, again.disagreements()) == (False, ["gone.b32", "xor.b32"])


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
