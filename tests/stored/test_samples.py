"""Files that released versions wrote load whole, and their cases replay.

Never rewrite a sample to make a test pass: users have such files. A new version of a format adds
a folder of samples, and a migration that keeps these tests passing.
"""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import accy
import reports
from oracle.qualify.answers import Answers
from reports.arrays import read_npz
from reports.model import Cell, Tally

V1 = Path(__file__).parent / "v1"
CASES = V1 / "report" / "cases"
PROGRAM = "expand-subnormal-flushed-to-zero-b1e6bc41"
TRANSFORM = "jvp-wrong-derivative-3403a0e2"
SUBJECT = "subject-f32-mul-9119a21e"
CHECK = "the-file-s-own-check-check-expect-close-at-roots-4fec4ed3"
PTX = "the-kernel-itself-access-out-of-bounds-in-kernel-204a255a"
LAUNCH = "the-kernel-itself-wrong-value-in-kernel-reverse-61024483"
XLA = "xla-subnormal-flushed-to-zero-28aead5a"
KNOWN = {
    PTX: "the store is one element too far; a fix is under way",
    "fuse-wrong-value-00000000": "größe: only on\nthe old driver",
}


def f32(values):
    return np.array(values, np.float32)


@pytest.fixture(scope="module")
def report():
    return reports.read(V1 / "report")


@pytest.fixture(scope="module")
def findings(report):
    return {entry.finding.signature: entry.finding for entry in report.entries}


@pytest.mark.parametrize("name", ["graph.accy", "kernel.accy", "tile.accy"])
def test_nothing_of_a_programs_text_is_lost(name):
    assert str(accy.load(V1 / name)) == (V1 / name).read_text(encoding="utf-8")


def test_the_graph_computes_what_it_did():
    program = accy.load(V1 / "graph.accy")
    assert (program.name, program.math) == ("everything", {"contract"})
    assert program.inputs[2].axes == {"time": 3, "列": 2}
    weights, xs = {"scale": f32(2), "bias": [f32([1, 0])]}, f32([[1, 2], [3, -1], [-(2**-30), 200]])
    result = accy.compile(program, "interp")(weights, xs, np.uint8(9))
    peaks, square, _, (odd,) = result["rest"]
    assert result["total"].tolist() == [0.5, 402, 9 - 2**-20]  # the last sum is rounded down
    assert (peaks.dtype, peaks.tolist(), square) == (accy.f8e4m3.dtype, [1, 4, 9], 81)
    assert odd.view(np.uint32).tolist() == [0x7FC00001, 0x80000000, 0xFF800000, 1]


def test_the_kernel_computes_what_it_did(capsys):
    out, count = np.zeros(32, np.int32), np.array([10], np.int32)
    args = [out, f32(range(30)), count, 30]
    accy.device("interp").run(accy.load(V1 / "kernel.accy"), args=args)
    assert (out[:4].tolist(), out[30], count[0]) == ([100, -1, 143, -1], 103, 15)
    assert capsys.readouterr().out == "n = 30\n"


def test_the_tile_kernel_computes_what_it_did():
    out, x = f32([0, 0]), f32([[1, 2, 3], [4, 5, 6]])
    accy.device("interp").run(accy.load(V1 / "tile.accy"), grid=1, args=[x, out, 2])
    assert out.tolist() == [12.5, 29.5]


def test_the_known_file_has_its_reasons():
    assert reports.read_known(V1 / "known.toml") == KNOWN


def test_the_emulated_answers_are_right_and_do_not_pass_for_a_gpus():
    answers = Answers.read(V1 / "emulated-answers.json.xz")
    assert (answers.is_real_gpu, answers.origin) == (False, {"name": "accy's emulator, not a GPU"})
    assert (answers.target, list(answers.forms)) == ("sm_90", ["add.rn.f32", "and.b32", "xor.b32"])
    operands, results = answers.forms["xor.b32"]
    assert (operands.shape, results.any()) == ((96, 2), True)
    assert results[:, 0].tolist() == [a ^ b for a, b in operands.tolist()]
    assert answers.disagreements() == []


def test_the_report_has_its_counts_and_statuses(report):
    assert (report.seed, report.exit_status, report.known) == (7, 1, KNOWN)
    assert report.environment["versions"]["accy"] == "0.1.0"
    assert report.executors["interp"] == Tally(passed=1, failed=1)
    assert report.groups["model.py::foreign"]["emu"] == Tally(failed=1)
    assert report.coverage[Cell("mul", "f32")]["xla"] == Tally(failed=1)
    assert (report.transform_tally, report.baseline) == (Tally(failed=1), {PROGRAM})
    statuses = {entry.finding.signature: entry.status for entry in report.entries}
    new = dict.fromkeys([TRANSFORM, SUBJECT, CHECK, LAUNCH, XLA], "new")
    assert statuses == {**new, PTX: "known", PROGRAM: "fixed"}


def test_a_finding_has_its_evidence_and_its_case(findings):
    launch = findings[LAUNCH]
    assert (launch.kind, launch.stage) == ("wrong_value", "the kernel itself")
    assert (launch.executors, launch.settings["block"]) == (("interp", "emu"), [4, 1, 1])
    wrong = launch.mismatch
    assert (wrong.expected[0].bits, wrong.observed.bits, wrong.ulps) == (0x4080, 0x3F80, 256)
    assert (wrong.spread.map, wrong.operands[0].name) == (("9999",), "x")
    x = launch.named_inputs["x"]
    assert (x.dtype, x.tolist(), launch.named_inputs["n"]) == (accy.bf16.dtype, [1, 2, 3, 4], 4)
    assert accy.compile(launch.reference, "interp")(x, np.uint32(4))[0].tolist() == [4, 3, 2, 1]
    assert (findings[PTX].program.entry, findings[PTX].inputs[0].tolist()) == ("overrun", [7, 8])
    assert findings[TRANSFORM].settings["transform"] == {"name": "jvp", "fixed": ["y"], "size": 1}
    assert findings[XLA].allowed_by == ("flush",)
    assert "stablehlo.multiply" in findings[XLA].reproducer


def leaves(value, place=()):
    if not (isinstance(value, dict | list) and value):
        yield place, repr(value)
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*place, key))


def contents(file):
    """What a file holds, as a set to which later versions may add."""
    if file.suffix == ".json":
        return set(leaves(json.loads(file.read_bytes()) | {"summary": "its words may change"}))
    if file.suffix == ".npz":
        return {(name, x.shape, x.tobytes()) for name, x in read_npz(file).items()}
    return {file.read_bytes()}


def test_all_that_the_report_holds_is_written_again(report, tmp_path):
    reports.write(report, tmp_path)
    stored = [V1 / "report" / "report.json", *CASES.glob("*/*.*")]
    data = [file for file in stored if not file.name.startswith("test_")]
    assert len(data) == 24
    for file in data:
        assert contents(file) <= contents(tmp_path / file.relative_to(V1 / "report")), file


@pytest.mark.parametrize("case", [PROGRAM, TRANSFORM])
def test_a_case_of_a_planted_fault_passes_without_it(run, case):
    result = run("replay", CASES / case, inline=True)
    assert (result.status, result.lines[-1]) == (0, "PASS no findings (seed 0)")


@pytest.mark.parametrize("case", [LAUNCH, PTX, CHECK, pytest.param(XLA, marks=pytest.mark.extras)])
def test_a_case_whose_fault_is_its_own_fails_with_the_same_signature(run, case):
    if case == XLA:
        pytest.importorskip("jax")
    result = run("replay", CASES / case, inline=True)
    assert (result.status, "another signature" in result.out) == (1, False)


def test_a_subjects_own_test_still_runs():
    (file,) = (CASES / SUBJECT).glob("test_*.py")
    test = runpy.run_path(str(file))["test_the_fault_is_fixed"]
    test(lambda x, y: x * y)
    with pytest.raises(AssertionError, match="wrong value"):
        test(lambda x, y: x + y)
