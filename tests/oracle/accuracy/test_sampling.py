"""A large program is judged on a sample, and the rest of its output is screened."""

import numpy as np
import pytest

import accy
from accy import f32
from oracle.accuracy import Model, sampling, slicing
from oracle.accuracy.evaluation import Evaluator
from oracle.accuracy.noise import Simulation
from oracle.accuracy.policy import Policy
from properties import programs


@pytest.fixture
def small_limits(monkeypatch):
    """So that programs of a few thousand elements count as large."""
    for module in (slicing, sampling):
        monkeypatch.setattr(module, "SMALL", 1 << 12)
    monkeypatch.setattr(slicing, "_CHUNK", 1 << 10)
    monkeypatch.setattr(sampling, "_SAMPLE", 1 << 10)
    monkeypatch.setattr(sampling, "_BLOCK", 1 << 11)


def true_values(body, inputs):
    return Evaluator(body, Simulation(Policy(), 0, runs=0)).evaluate(inputs)


@pytest.mark.parametrize("batch", range(4))
def test_sliced_program_gives_the_same_elements(batch, monkeypatch):
    monkeypatch.setattr(slicing, "SMALL", 8)
    monkeypatch.setattr(slicing, "_CHUNK", 64)
    monkeypatch.setattr(slicing, "_MOST_OPS", 1000)
    random = np.random.default_rng(batch)
    for program in programs.functions(0, batch):
        inputs = [random.integers(1, 4, x.shape).astype(x.format.dtype) for x in program.inputs]
        selections = [
            tuple(
                tuple(np.flatnonzero(random.random(n) < 0.5).tolist()) or range(n) for n in x.shape
            )
            for x in program.outputs
        ]
        parts = true_values(sampling.sliced(program.body, selections), inputs)
        wholes = true_values(program.body, inputs)
        for part, whole, selection in zip(parts, wholes, selections, strict=True):
            expected = whole.true[np.ix_(*(np.array(p, int) for p in selection))]
            np.testing.assert_allclose(part.true.astype(float), expected.astype(float), 1e-9, 1e-9)


@pytest.mark.usefixtures("small_limits")
def test_errors_outside_the_sample_are_found():
    random = np.random.default_rng(0)
    a, b = random.standard_normal((200, 32), "f"), random.standard_normal((32, 150), "f")
    specs = accy.spec(f32, m=200, k=32), accy.spec(f32, k=32, n=150)
    model = Model(accy.trace(lambda a, b: a.contract(b, "k"), *specs), [a, b])
    verdict = model.judge([a @ b])
    assert verdict.status == "passed"
    assert "of its 200 × 150 elements was judged, and the rest were screened" in str(verdict)
    row, column = (min(set(range(9, 99)) - set(each)) for each in verdict.outputs[0].sample)
    for value in (np.nan, 0, (a @ b)[row, column] * 1.01):
        result = a @ b
        result[row, column] = value
        assert model.judge([result]).outputs[0].failure.index == (row, column)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("rows", [1, 256])
def test_long_reductions_are_done_in_chunks(rows):
    def softmax(x):
        weights = accy.exp(x - x.max("n"))
        return weights / weights.sum("n")

    x = np.random.default_rng(0).standard_normal((rows, 2**16 // rows), "f") / 1000
    model = Model(accy.trace(softmax, accy.spec(f32, m=rows, n=x.shape[1])), [x])
    weights = np.exp(x - x.max(1, keepdims=True))
    right = weights / weights.sum(1, keepdims=True)
    assert model.judge([right]).status == "passed"
    # The drift of a sequential sum over several chunks is as large as a bug's error.
    sequential = model.judge([weights / np.cumsum(weights, 1)[:, -1:]])
    assert sequential.status == ("inconclusive" if rows == 1 else "passed")
    assert model.judge([right * np.float32(1.1)]).status == "failed"
