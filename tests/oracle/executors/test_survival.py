"""Machine code that writes astray, crashes or hangs is a finding, and the caller goes on."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from accy.passes.pipeline import DEFAULT
from accy.passes.plan import Launch
from oracle import DeviceExecutor
from tests.oracle.damaged import with_code_changed
from tests.oracle.judge.test_blame import LAUNCH, PROGRAM, findings, in_kernels, in_steps

UNGUARDED = """
import numpy, oracle.library
from tests.oracle.executors.test_survival import PROGRAM, displaced
print("started")
oracle.library.QUICK_BUDGET = oracle.reducer.Budget(attempts=0)
X = [numpy.ones(40, "f")] * 2
print(*(each.kind for each in oracle.check(PROGRAM, on=[displaced(2**50)], inputs=X).findings))
"""


def displaced(by):
    """`cpu` behind a back end that stores so many elements away from where it should."""

    def rule(trace, op):
        if op.name != "store":
            return None
        buffer, index, *rest = op.operands
        moved = k.Value(trace, index).astype(accy.i64) + by
        return trace.emit("store", buffer, moved.var, *rest, **op.attrs)

    def emit(plan, context):
        return DEFAULT["emit"](in_kernels("expanded", rule)(plan), context)

    return DeviceExecutor("cpu", pipeline=DEFAULT.replace("emit", emit))


@pytest.mark.parametrize("function", [PROGRAM, LAUNCH])
@pytest.mark.parametrize(("by", "words"), [(1, "past the end"), (-1, "before the start")])
def test_a_write_beyond_either_end_lands_in_a_guard_zone(function, by, words):
    (finding,) = findings(function, displaced(by))
    assert (finding.kind, finding.stage) == ("out_of_bounds", "cpu back end")
    assert f"4 bytes {words}" in finding.detail


def test_the_library_survives_a_crash_and_saves_its_case(tmp_path, monkeypatch):
    monkeypatch.setattr("oracle.library.QUICK_BUDGET", oracle.reducer.Budget(attempts=0))
    x = np.ones(40, np.float32)
    report = oracle.check(PROGRAM, on=[displaced(2**50), "interp"], inputs=(x, x), out=tmp_path)
    (finding,) = report.findings
    assert (finding.kind, finding.stage, finding.agreeing) == ("crash", "cpu back end", ("interp",))
    assert accy.load(tmp_path / "cases" / finding.signature / "program.accy") == PROGRAM
    assert oracle.check(PROGRAM, on="cpu", inputs=(x, x)).ok


def test_the_library_survives_a_hang():
    @k.define(k.buffer(accy.f32), k.buffer(accy.f32), name="shift")
    def endless(out, x):
        out[0] = k.while_loop(lambda y: y == y, lambda y: y + 1, x[0])

    def emit(plan, context):
        swap = in_steps(Launch, lambda step: replace(step, expanded=endless))
        return DEFAULT["emit"](swap(plan), context)

    executor = DeviceExecutor("cpu", pipeline=DEFAULT.replace("emit", emit))
    (finding,) = oracle.check(LAUNCH, on=[executor], timeout=0.3).findings
    assert (finding.kind, finding.stage) == ("hang", "cpu back end")


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"import sys; sys.path.append({str(Path(__file__).parents[3])!r}){UNGUARDED}")
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert ended.stdout.split() == ["started", "crash"]


@pytest.mark.parametrize("function", [PROGRAM, LAUNCH])
def test_an_element_that_is_never_stored_is_unwritten(function):
    stores = r"(?m)call void @llvm\.masked\.store.*|^ *store (<\d+ x )?float.*"
    executor = with_code_changed("cpu", stores, "")
    (finding,) = findings(function, executor)
    assert (finding.stage, finding.cause) == ("cpu back end", "unwritten output")
