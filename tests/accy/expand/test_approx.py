"""Under `approx`, every result is within its bound, even if a GPU errs as far as PTX allows."""

import math

import numpy as np
import pytest

import accy
from accy.ir import APPROX_BOUNDS, SCALAR_OPS, TARGETS, f32, f64, u32
from accy.kernel import Value
from accy.tracing import apply
from oracle.sweep import troublesome
from properties import values
from tests.accy.expand.running import assert_all, run, same

TRUTHS = {"div": np.divide, "rsqrt": lambda x: 1 / np.sqrt(x)}
RELATIVE_ERRORS = {"sqrt": 2**-23, "rsqrt": 2**-22.9, "log2": 2**-22, "tanh": 2**-11}


def worst_estimate(function, operands, direction):
    """The f32 furthest in one direction that the PTX ISA allows an estimate to give."""
    x = operands[0]
    truth = apply(function, *(each.astype(f64) for each in operands))
    nearest = truth.astype(f32)
    if function in ("div", "exp2"):
        steps = abs(nearest).bitcast(u32).astype(accy.i64) + 2 * direction
        size = accy.minimum(accy.maximum(steps, 0), f32.encode(math.inf)).astype(u32).bitcast(f32)
        worst = accy.copysign(size, nearest)
    else:
        error = abs(truth) * RELATIVE_ERRORS.get(function, 0)
        if function == "log2":
            error = accy.select((x > 0.5) & (x < 2), 2**-22, error)
        if function in ("sin", "cos"):
            error = accy.select(abs(x) <= math.tau, truth.full(2**-20.5), math.nan)
        worst = (truth + error * direction).astype(f32, rounding="down" if direction > 0 else "up")
    is_ordinary = abs(truth) <= 2.0**128  # further out there are no units to err by
    for each in operands:
        is_ordinary &= (each != 0) & (abs(each) < math.inf)
    return accy.select(is_ordinary, worst, nearest)


def erring(direction):
    def rule(trace, op):
        if op.name != "estimate":
            return None
        operands = [Value(trace, var) for var in op.operands]
        return [worst_estimate(op.attrs["function"], operands, direction).var]

    return rule


@pytest.mark.parametrize(("target", "direction"), [("avx2", 0), ("sm_75", -1), ("sm_75", 1)])
@pytest.mark.parametrize("name", APPROX_BOUNDS)
def test_an_approximation_keeps_to_its_bound(name, target, direction):
    drawn = troublesome(name, f32, np.random.default_rng(0), 100_000)
    edges = values.cross([values.edges(f32)] * SCALAR_OPS[name].arity)
    operands = [np.concatenate(column) for column in zip(edges, drawn, strict=True)]
    options = {"target": TARGETS[target], "rule": erring(direction)}
    observed = run(lambda *xs: apply(name, *xs, approx=True), f32, *operands, **options)

    bound = APPROX_BOUNDS[name]
    with np.errstate(all="ignore"):
        wide = [x.astype(float) for x in operands]
        truth, size = (TRUTHS.get(name) or getattr(np, name))(*wide), np.abs(wide[0])
        error = (bound.relative + bound.relative_growth * size) * np.abs(truth)
        error += bound.absolute + bound.absolute_growth * size
        # The last rounding may go either way, so an f32 beyond the bound may be the next one.
        reaches_down = np.nextafter(observed, np.float32(np.inf)) > truth - error
        reaches_up = np.nextafter(observed, np.float32(-np.inf)) < truth + error
        is_exact = same(observed, truth.astype(np.float32))
    is_ordinary = np.all([np.isfinite(x) & (x != 0) for x in wide], axis=0)
    is_right = is_exact | (is_ordinary & reaches_down & reaches_up)
    assert_all(is_right, observed, *operands)
