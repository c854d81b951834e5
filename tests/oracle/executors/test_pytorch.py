"""The executors `torch` and `inductor`. No test needs a fault of PyTorch's to stay unfixed."""

import json
import runpy

import numpy as np
import pytest

import accy
import oracle
from oracle.executors import pytorch
from oracle.executors.interface import Due
from oracle.executors.pytorch import Inductor, Torch, calls, deviations
from oracle.executors.registry import Panel
from oracle.truth import Enclosure
from properties import values


@pytest.fixture
def reproduce(tmp_path):
    pytest.importorskip("torch")

    def run(text):
        assert "accy" not in text
        assert "ml_dtypes" not in text
        (tmp_path / "reproduce.py").write_text(text, encoding="utf-8")
        try:
            runpy.run_path(str(tmp_path / "reproduce.py"))
        except SystemExit as end:
            return end.code
        return 0

    return run


@pytest.mark.parametrize("name", ["torch", "inductor"])
def test_without_pytorch_it_is_unavailable_and_says_what_to_install(name, monkeypatch):
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: None)
    assert "pip install '.[torch]'" in Panel.of(name).unavailable[name]


@pytest.mark.extras
def test_without_a_cpp_compiler_inductor_is_unavailable(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in Panel.of("inductor").unavailable["inductor"]


@pytest.mark.parametrize(
    ("function", "a", "b", "signs"),
    [
        (accy.maximum, -0.0, 0.0, (True, False)),
        (accy.maximum, -0.0, -1.0, (True, True)),
        (accy.fmin, 0.0, 1.0, (False, False)),
        (lambda a, b: a.sum(), -0.0, 0.0, (True, False)),
        (lambda a, b: a * b, -1.0, 0.0, (True, True)),
    ],
)
def test_a_zero_may_have_either_sign_only_in_a_tie_or_a_total(function, a, b, signs):
    program = accy.trace(function, *[accy.spec("f32", n=1)] * 2)
    inputs = [np.array([x], np.float32) for x in (a, b)]
    (result,) = oracle.truth.evaluate(program, inputs, open_cases=deviations.OPEN_CASES)
    assert result.lo == result.hi == 0
    assert (np.signbit(result.lo), np.signbit(result.hi)) == signs


@pytest.mark.extras
@pytest.mark.parametrize("format", accy.ir.FORMATS.values(), ids=str)
def test_a_reproducer_tells_the_right_element_from_a_wrong_one(format, reproduce):
    x = values.mixed(np.random.default_rng(0), format, 200)
    x[3] = 1
    program = accy.trace(lambda x: x, accy.spec(format, n=200))
    for at, expected, status in (3, x[3], 0), (3, np.zeros_like(x[3]), 1), (7, x[7], 0):
        due = Due(0, (at,), Enclosure.of(np.asarray(expected)))
        assert reproduce(Torch().reproducer(program, [x], due)) == status


@pytest.mark.extras
def test_a_planted_fault_is_saved_with_a_script_that_shows_it(reproduce, monkeypatch, tmp_path):
    source = Torch.source
    monkeypatch.setattr(Torch, "source", lambda *args: source(*args).replace("&", "|"))
    program = accy.trace(lambda a, b: (a & b) + 1, *[accy.spec("i16", n=9)] * 2)
    inputs = [np.ones(9, np.int16), np.zeros(9, np.int16)]
    oracle.check(program, on="torch", inputs=inputs, out=tmp_path / "out")
    (finding,) = json.loads((tmp_path / "out/report.json").read_text())["findings"]
    assert finding["signature"].startswith("torch-and-")
    text = (tmp_path / "out" / finding["case"] / "reproduce.py").read_text()
    assert reproduce(text) == 1
    assert reproduce(text.replace("|", "&")) == 0


@pytest.mark.extras
def test_a_result_of_the_wrong_type_fails_its_script(reproduce):
    program = accy.trace(lambda x: x.sum(), accy.spec("i32", n=9))
    text = Torch().reproducer(program, [np.ones(9, np.int32)], None)
    assert reproduce(text) == 0
    assert reproduce(text.replace("sum(dtype=torch.int32)", "sum()")) == 1


@pytest.mark.extras
def test_programs_are_written_in_every_style():
    pytest.importorskip("torch")
    programs = (accy.trace(lambda x: x * 3, accy.spec("i32", n=n)) for n in range(2, 50))
    styles = {
        (".mul_(" in text, "dynamic=True" in text) for text in map(Inductor().source, programs)
    }
    assert len(styles) == 4


@pytest.mark.extras
def test_one_compile_serves_several_sizes_and_all_inputs(reproduce, monkeypatch):
    from torch._dynamo.utils import counters

    def function(x):
        padded = x.pad(0, row=(1, 2))
        return (padded * 3 - padded.sum("col")).max("row")

    monkeypatch.setattr(pytorch, "_choice", lambda program: 0)
    program = accy.trace(function, accy.spec("i32", row=5, col=11))
    calls.require_compiling()  # whose own graph is not to be counted
    source, before = Inductor().source(program), counters["stats"]["unique_graphs"]
    assert "f(torch.zeros([5, 30], dtype=torch.int32))" in source
    assert ".copy_(" in source
    assert oracle.check(program, on="inductor").ok
    assert counters["stats"]["unique_graphs"] == before + 1

    due = Due(0, (10,), Enclosure.of(np.array(0, np.int32)))
    assert reproduce(Inductor().reproducer(program, [np.ones((5, 11), np.int32)], due)) == 0


@pytest.mark.extras
def test_branches_and_loops_compile_as_one_graph():
    pytest.importorskip("torch")

    def function(x):
        halved = accy.iterate(lambda n: (n >> 1, n > 2), x, max_steps=3)
        return accy.cond(x.max() > 0, lambda: x, lambda: halved)

    program = accy.trace(function, accy.spec("i32", n=4))
    assert oracle.check(program, on="inductor").ok
