"""A program from `from_torch` runs on `torch` and `inductor` as the user's own function."""

import copy
import pickle
from dataclasses import dataclass, replace

import pytest

import accy
import oracle
from oracle.cli.cases import lacks_reference, open_case
from oracle.discovery.sources import Source
from oracle.executors.pytorch import originals

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extras


@pytest.fixture
def quickly(monkeypatch):
    """Dynamo without the C++ compiler."""
    source = originals._COMPILED.replace("fullgraph", "backend='eager', fullgraph")
    monkeypatch.setattr(originals, "_COMPILED", source)


def wrong_when_compiled(x):
    return x * 3 + int(torch.compiler.is_compiling())


def skipped(report):
    assert not report.ok
    assert not report.findings
    ((_, reason),) = report.reasons
    return reason


def test_a_fault_that_only_the_original_has_is_found_and_its_case_says_so(quickly, tmp_path):
    x = torch.arange(5, dtype=torch.int32)
    program = accy.from_torch(wrong_when_compiled, x)
    report = oracle.check(program, on=["torch", "inductor"], inputs=[x], out=tmp_path)
    (finding,) = report.findings
    assert (finding.executor, finding.agreeing, finding.reproducer) == ("inductor", ("torch",), "")
    saved = open_case(tmp_path / "cases" / finding.signature)
    assert lacks_reference(saved)
    assert saved.program.torch_function is None
    assert "accy replay" not in str(report)


def test_a_fault_on_extreme_inputs_counts_if_eager_pytorch_is_right_there(quickly):
    def loses_nans(x):
        return x.nan_to_num(0, torch.inf, -torch.inf) if torch.compiler.is_compiling() else x * 1

    assert oracle.check(accy.from_torch(loses_nans, torch.ones(9)), on="inductor").findings


@pytest.mark.parametrize("on", ["torch", pytest.param("inductor", marks=pytest.mark.slow)])
def test_other_formulas_cause_no_false_alarm(on):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 24), torch.nn.GELU(), torch.nn.LayerNorm(24), torch.nn.Softmax(-1)
    assert oracle.check(accy.from_torch(torch.nn.Sequential(*layers), torch.ones(4, 8)), on=on).ok


def test_each_script_is_compiled_with_its_own_globals(quickly, tmp_path):
    for scale in 2, 3:
        (path := tmp_path / f"times_{scale}.py").write_text(
            f"import accy, torch\nSCALE = {scale}\n"
            "program = accy.from_torch(lambda x: x * SCALE, torch.ones(3))"
        )
        program = Source(path, "program").load()
        assert oracle.check(program, on="inductor", inputs=[torch.ones(3)]).ok


@dataclass
class Batch:
    x: torch.Tensor
    scale: int


def test_arguments_have_the_form_of_the_examples():
    seen = []

    def function(batch, rest):
        (y,) = rest["y"]
        seen.append((type(y), batch.x.stride(), y.requires_grad, torch.is_grad_enabled()))
        return {"z": batch.x.mul_(batch.scale) + y, "rows": len(y), "name": "z"}

    with torch.no_grad():
        y = torch.ones(3, 2, requires_grad=True)
        program = accy.from_torch(function, Batch(torch.ones(2, 3).T, 5), {"y": [y]})
    assert oracle.check(program, on="torch", standard="accuracy").ok
    assert seen[-1] == (torch.Tensor, (1, 3), True, False)


@pytest.mark.parametrize("on", ["torch", "inductor"])
def test_buffers_and_caches_are_as_they_were(on, quickly):
    norm, cache, x = torch.nn.BatchNorm1d(3), [], torch.randn(16, 3)

    def function(x):
        cache.append(norm(x))
        return sum(cache), norm.running_mean

    assert oracle.check(function, on=on, inputs=[x]).ok
    assert (cache, norm.running_mean.tolist(), norm.num_batches_tracked) == ([], [0] * 3, 0)


def test_a_training_step_is_undone_and_is_not_passed_off_as_compiled(quickly):
    layer, x = torch.nn.Linear(3, 2), torch.randn(16, 3)
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1, 0.9), layer.weight.tolist()

    def step(x):
        layer(x).square().sum().backward()
        optimizer.step()
        return layer.weight

    assert oracle.check(step, on="torch", inputs=[x]).ok
    assert "one graph" in skipped(oracle.check(step, on="inductor", inputs=[x]))
    assert (layer.weight.tolist(), layer.weight.grad, optimizer.state) == (before, None, {})


def test_a_captured_graph_is_not_freed():
    w = torch.ones(3, requires_grad=True)
    square = w * w
    report = oracle.check(
        lambda x: torch.autograd.grad((x * square).sum(), w), on="torch", inputs=[torch.ones(3)]
    )
    assert "free the graph" in skipped(report)
    square.sum().backward()


def test_changed_weights_are_neither_a_fault_nor_a_pass():
    layer, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    program = accy.from_torch(layer, x)
    layer.bias.data += 1
    assert "Import it again" in skipped(oracle.check(program, on="torch", inputs=[x]))


def test_inputs_that_eager_pytorch_refuses_are_skipped(quickly):
    x = torch.arange(4)
    assert "refuses" in skipped(oracle.check(lambda x: 7 // x, on="inductor", inputs=[x]))


def test_nothing_passes_while_the_compiler_is_turned_off():
    x = torch.ones(3)
    imported = accy.from_torch(wrong_when_compiled, x)
    with torch.compiler.set_stance("force_eager"):
        for program in imported, replace(imported):
            assert "turned off" in skipped(oracle.check(program, on="inductor", inputs=[x]))


def test_an_edit_or_a_file_drops_the_function():
    program = accy.from_torch(lambda x: x.sum(), torch.ones(3))
    assert program.with_math("fast").torch_function is copy.deepcopy(program).torch_function
    assert program.torch_function
    others = accy.parse(str(program)), replace(program), pickle.loads(pickle.dumps(program))
    assert [each.torch_function for each in others] == [None] * 3
