"""Inputs on which a result says nothing, and references that leave a choice open."""

import numpy as np
import pytest

import accy
import oracle
from accy import f32
from oracle.accuracy import Model, slicing
from oracle.judge.inputs.generated import generate, input_kinds


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.mark.extras
@pytest.mark.parametrize(
    ("how", "index"),
    [("read", 7), ("read", -4), ("write", 3), ("embed", -1), ("select", 3), ("gather", -1)],
)
def test_index_out_of_range_is_an_error(torch, how, index):
    reference = {
        "read": lambda x, i: x[i],
        "write": lambda x, i: x.index_put((i,), x[:1] * 2),
        "embed": lambda x, i: torch.nn.functional.embedding(i, x),
        "select": lambda x, i: x.index_select(0, i),
        "gather": lambda x, i: x.gather(0, i[None]),
    }[how]
    x, last = torch.randn(3, 4), torch.tensor([2])
    clamped = reference(x, last)
    oracle.assert_accurate(clamped, reference, x, last)
    with pytest.raises(accy.AccyError, match=f"misuse.py.*index {index} is out of range"):
        oracle.assert_accurate(clamped, reference, x, torch.tensor([index]))


@pytest.mark.extras
def test_generated_indices_are_in_range(torch):
    def reference(x, i):
        return x[2 * i + 1] + x[i - 9]

    program = accy.from_torch(reference, torch.randn(9, 4), torch.zeros(50, dtype=torch.int64))
    for kind in input_kinds(program):
        x, i = generate(program, kind, 0)
        reference(x, i)
        assert i.any()


@pytest.mark.extras
@pytest.mark.parametrize("dim", [0, 1])
def test_ties_may_come_in_any_order_unless_the_sort_is_stable(torch, dim):
    x = torch.randn(24, 24).round()
    values, flipped = x.flip(dim).sort(dim=dim, descending=True, stable=True)
    order = 23 - flipped
    oracle.assert_accurate((values, order), lambda x: x.sort(dim, descending=True), x)
    with pytest.raises(AssertionError, match="Wrong"):
        oracle.assert_accurate(order, lambda x: x.argsort(dim=dim, descending=True, stable=True), x)

    def top(x):
        return x.topk(5, dim).indices

    best = order.narrow(dim, 0, 5)
    assert not oracle.assert_accurate(best, top, x).notes
    repeated = best.index_select(dim, torch.tensor([0, 1, 2, 3, 3]))
    for wrong in order.narrow(dim, 1, 5), best + 24, best - 24, repeated:
        with pytest.raises(AssertionError, match="Wrong"):
            oracle.assert_accurate(wrong, top, x)
    with pytest.raises(AssertionError, match="Wrong"):
        oracle.assert_accurate(best * 0, top, x * 0)
    with pytest.raises(AssertionError, match=r"inconclusive: .* sorts equal values"):
        oracle.assert_accurate(best * 2.0, lambda x: top(x) * 2.0, x)


@pytest.mark.extras
def test_result_that_overwrote_its_input_is_an_error(torch):
    x = torch.randn(4, 8)
    oracle.assert_accurate(x.T[1:], lambda x: x.T[1:], x)
    with pytest.raises(accy.AccyError, match="has been overwritten"):
        oracle.assert_accurate(x.clamp_(min=1), torch.relu, x)


@pytest.mark.extras
def test_close_choice_names_its_op(torch):
    def reference(x):
        return (x * 3 / 3 > x).long() + 1

    x = torch.randn(64)
    with pytest.raises(AssertionError, match=r"gt at \S*misuse.py:\d+ depends on a choice"):
        oracle.assert_accurate(reference(x), reference, x)


@pytest.mark.extras
def test_refusal_inside_a_module_names_the_callers_line(torch):
    x = torch.randn(8)
    with pytest.raises(accy.AccyError, match=r"misuse.py.*module.eval"):
        oracle.assert_accurate(x * 2, torch.nn.Dropout(), x)


@pytest.mark.extras
def test_keys_of_a_jax_result_must_match():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(8.0)
    with pytest.raises(AssertionError, match="a dict with the keys"):
        oracle.assert_accurate({"b": x * 2}, lambda x: {"a": x * 2}, x)


def test_only_nans_are_inconclusive():
    program, x = accy.trace(accy.log, accy.spec(f32, n=8)), np.full(8, -1, "f")
    with pytest.raises(AssertionError, match=r"inconclusive: log .*only NaNs"):
        oracle.assert_accurate(x * np.nan, program, x)


@pytest.mark.parametrize("how", ["sum", "mean"])
def test_default_standard_does_not_pass_a_sum_that_could_hide_a_term(how):
    program = accy.trace(lambda x: getattr(x, how)("n"), accy.spec(f32, n=2**20))
    x = np.random.default_rng(0).random(2**20, np.float32)
    lacking = getattr(np, how)(np.where(np.arange(x.size) == 777, 0, x))
    with pytest.raises(AssertionError, match=r"reduce .*could hide a missing one"):
        oracle.assert_conforms(lacking, program, x)
    centred = x - 0.5
    oracle.assert_conforms(getattr(np, how)(centred), program, centred)


def test_long_softmax_has_the_same_error_with_few_chunks_simulated(monkeypatch):
    def softmax(x):
        weights = accy.exp(x - x.max("n"))
        return weights / weights.sum("n")

    x = np.random.default_rng(0).standard_normal(2**21 + 5, np.float32)
    program, y = accy.trace(softmax, accy.spec(f32, n=x.size)), np.exp(x - x.max())
    y /= y.sum()
    (full,) = Model(program, [x]).judge([y]).outputs
    monkeypatch.setattr(slicing, "_SIMULATED_CHUNKS", 4)
    model = Model(program, [x])
    (few,) = model.judge([y]).outputs
    assert few.status == "passed"
    assert np.array_equal(few.expected, full.expected)
    assert 0.5 < np.median(few.sigma / full.sigma) < 2
    assert "one by one" in str(model.judge([y * np.float32(1.05)], explain=False))
