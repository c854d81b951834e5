import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from oracle.executors.registry import Panel
from oracle.judge import Trial, judge
from oracle.reducer import count_ops
from reports import files
from tests.oracle import damaged

SPEC = accy.spec(accy.f32, n=40)
CASE = Path("a case")


@k.define(k.buffer(accy.f32), k.buffer(accy.f32), k.scalar(accy.u32))
def shift(out, x, by):
    i = k.thread_id("x")
    out[i + by] = x[i] * x[i]


def save(function, executor, inputs):
    (finding,) = judge(Trial(function, inputs, "test", "test"), Panel.of(executor)).findings
    files.write_case(finding, CASE)
    return finding


@pytest.fixture
def wrong_sum(run, tmp_path, monkeypatch):
    damaged.install(tmp_path, monkeypatch)
    program = accy.trace(lambda a, b: abs(a * b + a) * 3, SPEC, SPEC)
    return save(program, "subtracting", 2 * (np.arange(40, dtype=np.float32),))


@pytest.fixture
def overrun(run):
    launch = oracle.Launch(shift, grid=1, block=40, args=[SPEC, SPEC, 1])
    return save(launch, "interp", 2 * (np.ones(40, np.float32),))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_kernel_fails_again_as_it_did(run, overrun):
    result = run("replay", CASE / "case.json", inline=True)
    assert result.status == 1
    assert "access out of bounds" in result.out
    assert "another signature" not in result.out


def test_a_case_from_another_kind_of_processor_runs_on_this_one(run, overrun):
    other = "avx2" if accy.device("cpu").target.name == "neon" else "neon"
    program, inputs = accy.trace(lambda x: x + x, SPEC), overrun.inputs[:1]
    saved = replace(overrun, program=program, inputs=inputs, executor="cpu")
    files.write_case(replace(saved, settings={"target": other}), CASE)
    result = run("replay", CASE, inline=True)
    assert (result.status, f"saved for {other}" in result.out) == (0, True)


def test_a_case_that_passes_has_nothing_to_reduce(run, wrong_sum):
    result = run("reduce", CASE, "--on", "interp", inline=True)
    assert (result.status, result.lines[-1]) == (0, "There is no finding to reduce.")
    assert not list(Path().glob("*reduced*"))


def test_a_reduced_case_goes_beside_the_first_and_replaces_nothing(run, wrong_sum):
    before = contents(CASE)
    Path("a case-reduced").write_text("mine")
    result = run("reduce", CASE)
    assert result.status == 1
    assert result.lines[-1].endswith("accy replay 'a case-reduced-2'")
    assert contents(CASE) == before
    assert Path("a case-reduced").read_text() == "mine"
    reduced = Path("a case-reduced-2")
    assert count_ops(accy.load(reduced / "program.accy")) == 1
    assert json.loads((reduced / "case.json").read_text())["signature"] == wrong_sum.signature


def test_a_case_holds_the_reference_that_shows_its_fault(run):
    twice = accy.trace(lambda x: x + x, SPEC)
    launch = oracle.Launch(
        shift, grid=1, block=40, args=[SPEC, SPEC, 0], outputs=[0], reference=twice
    )
    save(launch, "interp", 2 * (np.ones(40, np.float32),))
    assert accy.load(CASE / "reference.accy") == twice
    assert run("replay", CASE, inline=True).status == 1


def test_a_case_that_lacks_its_reference_is_not_called_passed(run, overrun):
    settings = {**overrun.settings, "has_outside_reference": True}
    files.write_case(replace(overrun, settings=settings), CASE)
    result = run("replay", CASE)
    assert (result.status, "--inputs 'a case/inputs.npz'" in result.out) == (3, True)


def test_an_existing_folder_is_not_written_to(run, overrun):
    result = run("reduce", CASE, "--out", CASE)
    assert (result.status, "a case exists" in result.err) == (2, True)


@pytest.mark.parametrize("name", ["case.json", "program.accy", "inputs.npz"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "a link"])
def test_a_damaged_file_is_named(run, overrun, name, damage):
    whole = (CASE / name).rename(name)
    if damage == "cut short":
        (CASE / name).write_bytes(whole.read_bytes()[:-20])
    elif damage == "a link":
        (CASE / name).symlink_to(whole.absolute())
    result = run("replay", CASE)
    assert (result.status, name in result.err) == (2, True)


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"executor": "os:system"},
        {"stage": None},
        {"target": "sm_1"},
        {"grid": [0]},
        {"block": "40"},
        {"outputs": [2]},
        {"shared_bytes": -1},
        {"allow": ["anything"]},
        {"checks": [{}]},
        {"ulps": {"tanh": "five"}},
        {"transform": {"name": "eval", "fixed": [], "size": 1}},
    ],
    ids=str,
)
def test_a_bad_field_is_refused(run, overrun, change):
    record = json.loads((CASE / "case.json").read_text())
    (record if change.keys() <= record.keys() else record["settings"]).update(change)
    (CASE / "case.json").write_text(json.dumps(record))
    result = run("replay", CASE)
    assert (result.status, "case.json" in result.err) == (2, True)


CHECK = {"name": "check.expect_eq", "place": "", "tolerance": 0, "output": 0, "expected": 0}


@pytest.mark.parametrize(
    "settings",
    [
        {"transform": {"name": "eval", "fixed": [], "size": 1}},
        {"transform": {"name": "vmap", "fixed": [], "size": 10**9}},
        {"checks": [CHECK | {"output": 1}]},
        {"checks": [CHECK | {"expected": ["f32", [3], "00000000"]}]},
        {"checks": [CHECK | {"expected": ["f32", [40], "0000"]}]},
        {"ulps": {"tanhh": 5}},
    ],
    ids=lambda settings: str(settings)[-30:],
)
def test_settings_that_do_not_fit_the_program_are_refused(run, overrun, settings):
    program, inputs = accy.trace(lambda x: x + x, SPEC), overrun.inputs[:1]
    files.write_case(replace(overrun, program=program, inputs=inputs, settings=settings), CASE)
    result = run("replay", CASE, inline=True)
    assert (result.status, result.err.startswith("accy: a case")) == (2, True)


def test_a_reference_that_does_not_fit_is_bad_input_and_no_internal_error(run, overrun):
    settings = {**overrun.settings, "outputs": [0]}
    reference = accy.trace(lambda x: x.sum(), SPEC)
    inputs = *overrun.inputs[:2], np.array(0, np.uint32)
    files.write_case(replace(overrun, inputs=inputs, reference=reference, settings=settings), CASE)
    result = run("replay", CASE, inline=True)
    assert (result.status, "a case: the reference of shift" in result.err) == (2, True)


@pytest.mark.parametrize(
    "change",
    [{"x": np.ones(40)}, {"x": np.array([print], object)}, {"by": np.ones(2, "u4")}, {"y": 1}],
    ids=["f64", "pickled", "no scalar", "extra"],
)
def test_inputs_that_do_not_fit_are_refused(run, overrun, change):
    np.savez(CASE / "inputs.npz", **overrun.named_inputs | change)
    result = run("replay", CASE)
    assert (result.status, "inputs.npz" in result.err) == (2, True)
