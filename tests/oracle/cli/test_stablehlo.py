"""`accy check` and `accy show` on StableHLO files."""

import os
from pathlib import Path

import pytest

from accy.interop.stablehlo.reading import for_checking
from oracle.discovery.sources import Source
from oracle.executors.registry import Panel
from oracle.executors.stablehlo import module
from oracle.judge import Trial, judge
from oracle.running.units import file_units

pytest.importorskip("jax")
pytestmark = pytest.mark.extras


def checked(op, inputs, expected, check="expect_close", type="tensor<2xf32>"):
    return f"""func.func @main() {{
      %x = stablehlo.constant dense<{inputs}> : {type}
      %y = {op} %x : {type}{f" -> {type}" * op.startswith("chlo")}
      %e = stablehlo.constant dense<{expected}> : {type}
      stablehlo.custom_call @check.{check}(%y, %e) : ({type}, {type}) -> ()
      return
    }}"""


def summed(expected, terms=(2.0**24, 1.0, 1.0, -(2.0**24)), format="f32"):
    """2^24 + 1 + 1 - 2^24 is anything from 0 to 2, as the order has it."""
    many, one = f"tensor<{len(terms)}x{format}>", f"tensor<{format}>"
    return f"""func.func @main() {{
      %x = stablehlo.constant dense<{list(terms)}> : {many}
      %z = stablehlo.constant dense<0.0> : {one}
      %y = stablehlo.reduce(%x init: %z) applies stablehlo.add across dimensions = [0]
        : ({many}, {one}) -> {one}
      %e = stablehlo.constant dense<{expected}> : {one}
      stablehlo.custom_call @check.expect_eq(%y, %e) : ({one}, {one}) -> ()
      return
    }}"""


ROOTS = checked("stablehlo.sqrt", "[4.0, 1.0]", "[2.0, 1.0]")
SPECIAL = checked("chlo.lgamma", "[4.0, 1.0]", "[1.8, 0.0]")


@pytest.mark.parametrize(
    ("check", "x", "recorded", "passes"),
    [
        ("expect_eq", "-0.0", "-0.0", True),
        ("expect_eq", "1.0", "0x3F800001", False),
        ("expect_eq", "0x7FC00000", "0xFFC00001", True),
        ("expect_eq", "0x7FC00000", "1.0", False),
        ("expect_close", "1.0", "0x3F800003", True),
        ("expect_close", "1.0", "0x3F800004", False),
        ("expect_close", "0x7F7FFFFF", "0x7F800000", False),
        ("expect_almost_eq", "1.0", "1.0009", True),
        ("expect_almost_eq", "1.0", "1.0011", False),
    ],
)
def test_each_check_has_its_tolerance(check, x, recorded, passes):
    text = checked("stablehlo.abs", f"[{x}, 2.0]", f"[{recorded}, 2.0]", check)
    assert bool(findings(text)) is not passes


@pytest.mark.parametrize(("recorded", "passes"), [("0.0", True), ("2.0", True), ("99.0", False)])
def test_a_recorded_value_may_lie_anywhere_in_the_enclosure(recorded, passes):
    assert bool(findings(summed(recorded))) is not passes


@pytest.mark.parametrize(("recorded", "passes"), [("256.0", True), ("276.0", True), ("9.0", False)])
def test_a_recorded_sum_may_have_rounded_at_every_step(recorded, passes):
    """In bf16, 256 + 1 is 256."""
    text = summed(recorded, [256.0] + [1.0] * 20, "bf16")
    assert bool(findings(text)) is not passes


def findings(text):
    imported = for_checking(text, "f.mlir")["main"]
    trial = Trial(imported.program, imported.recorded, "f", "f", checks=imported.checks)
    return judge(trial, Panel.of("interp")).findings


def test_a_failed_check_is_a_finding_that_replays(run):
    Path("f.mlir").write_text(ROOTS.replace("[2.0, 1.0]", "[2.5, 1.0]"))
    result = run("check", "f.mlir", "--on", "interp", "-j", 1)
    assert result.status == 1
    assert "check.expect_close at f.mlir:5" in " ".join(result.lines)
    (finding,) = result.report["findings"]
    assert run("replay", Path("accy-report", finding["case"])).status == 1


def test_a_refused_file_is_bad_input_alone_and_leaves_a_folder_incomplete(run):
    Path("files").mkdir()
    Path("files/roots.mlir").write_bytes(ROOTS.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("files/special.mlir").write_text(SPECIAL)
    alone = run("check", "files/special.mlir")
    assert alone.status == 2
    assert "special.mlir:3: chlo.lgamma" in alone.err
    together = run("check", "files", "--on", "interp", "-j", 1)
    assert together.status == 3
    assert together.report["executors"]["interp"]["passed"] == 1
    assert "1 of the 2 files" in together.out
    assert "special.mlir:3: chlo.lgamma" in together.out


def test_a_splat_too_large_to_judge_is_refused(run):
    Path("f.mlir").write_text(
        checked("stablehlo.abs", "1.0", "1.0", type="tensor<50000x50000xf32>")
    )
    result = run("check", "f.mlir")
    assert result.status == 2
    assert "limit" in result.err


def test_the_back_end_runs_and_not_the_constant_folder(run):
    Path("f.mlir").write_text(ROOTS)
    assert "sqrt.rn.f32" in run("show", "f.mlir", "--stage", "ptx").out


@pytest.mark.parametrize("stride", [16, pytest.param(1, marks=pytest.mark.slow)])
def test_the_public_corpus_passes_or_is_refused(run, stride):
    files = sorted(Path(os.environ.get("ACCY_CORPORA", "absent"), "stablehlo").glob("*.mlir"))
    if not files:
        pytest.skip("ACCY_CORPORA does not hold the StableHLO corpus")
    Path("sample").mkdir()
    for file in files[::stride]:
        Path("sample", file.name).write_bytes(file.read_bytes())
    result = run("check", "sample", "--on", "interp,cpu,emu", "-j", 1)
    refused = result.report["unjudged"]
    assert (result.status, result.report["findings"]) == (3 if refused else 0, []), result.out
    for tally in result.report["executors"].values():
        assert tally["passed"] >= 0.85 * len(files[::stride])


def test_a_function_without_arguments_also_reaches_xla_as_it_was_written(tmp_path):
    (path := tmp_path / "f.mlir").write_text(
        """func.func @main() -> tensor<1xi32> {
          %x = stablehlo.constant dense<[1, 2]> : tensor<2xi32>
          %z = stablehlo.constant dense<0> : tensor<i32>
          %y = stablehlo.pad %x, %z, low = [-1], high = [0], interior = [0]
            : (tensor<2xi32>, tensor<i32>) -> tensor<1xi32>
          return %y : tensor<1xi32>
        }"""
    )
    (unit,) = file_units([Source(path, "main")], seed=0, cases=None, math=None)
    lifted, unlifted = unit.trials()
    assert (len(lifted.inputs), len(unlifted.inputs)) == (1, 0)
    assert "low = [-1]" in module(unlifted.function)
    assert judge(unlifted, Panel.of("xla")).ok
