"""The engines agree on random kernels, and the native one finishes those that have no slip."""

import pytest

from tests.fakegpu.emulator.native.launches import agreed
from tests.fakegpu.emulator.native.random_kernels import case, warpgroup_case


@pytest.mark.parametrize(
    ("make", "seeds"),
    [
        (case, range(100)),
        (warpgroup_case, range(40)),
        pytest.param(case, range(100, 4000), marks=pytest.mark.slow),
        pytest.param(warpgroup_case, range(40, 1500), marks=pytest.mark.slow),
    ],
)
def test_the_engines_agree(make, seeds):
    faulty = 0
    for seed in seeds:
        print("seed", seed)
        text, args, options, slip = make(seed)
        findings, is_native = agreed(text, args, threads=(1, 3), **options)
        assert slip or (is_native and not findings)
        faulty += bool(findings)
    assert faulty > len(seeds) / 5
