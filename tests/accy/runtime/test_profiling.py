import inspect
import itertools

import numpy as np
import pytest

import accy
from accy.runtime import profiling
from tests.accy.programs import floats


def layer(x, w):
    y = accy.tanh(x.contract(w, "k"))
    return y.cumsum("n")


def repeated(x):
    return accy.while_loop(lambda x: x.sum() < 100, lambda x: x * 2, x)


LAYER = accy.trace(layer, floats(m=8, k=16), floats(k=16, n=24))
ARGS = np.ones((8, 16), np.float32), np.ones((16, 24), np.float32)


@pytest.fixture
def ticks(monkeypatch):
    """Makes the steps take these seconds in turn."""

    def use(seconds):
        monkeypatch.setattr(profiling, "_wall_seconds", lambda work: work() or next(seconds))

    return use


def test_each_kernel_has_its_ops_lines_and_time(device):
    executable = accy.compile(LAYER, device)
    profile = executable.profile(*ARGS, repeats=2)
    assert [each.launch for each in profile.kernels] == executable.kernels
    first = inspect.getsourcelines(layer)[1]
    found = {op: each for each in profile.kernels for op in each.ops}
    assert found["dot"] is not found["cumsum"]
    assert (__file__, first + 1) in found["dot"].lines
    assert (__file__, first + 2) in found["cumsum"].lines
    assert (__file__, first + 2) not in found["dot"].lines
    assert all(each.calls == 1 and each.seconds > 0 for each in profile.kernels)
    assert sum(each.share for each in profile.kernels) == pytest.approx(1)


def test_a_time_is_the_median_after_the_first_call_and_the_slowest_is_listed_first(ticks):
    ticks(iter([90, 90, 1, 3, 1, 2, 7, 4]))
    profile = accy.compile(LAYER, "interp").profile(*ARGS, repeats=4)
    assert [(each.seconds, each.share) for each in profile.kernels] == [(1, 0.25), (3, 0.75)]
    title, _, slowest, rest = (line.split() for line in profile.table(top=1).splitlines())
    assert title == ["layer", "on", "interp:", "4000.000", "ms", "in", "2", "kernels"]
    assert slowest[:6] == ["75.0%", "3000.000", "1", "1", "scan", "8x24"]
    assert rest == ["25.0%", "1000.000", "1", "more"]
    assert "8x16 @ 16x24" in str(profile)


@pytest.mark.parametrize("name", ["cpu", "interp"])
def test_a_loop_counts_every_trip_and_its_copies(name, ticks):
    ticks(itertools.repeat(1))
    x = np.ones(4, np.float32)
    profile = accy.compile(accy.trace(repeated, floats(n=4)), name).profile(x, repeats=2)
    assert [(each.calls, each.seconds) for each in profile.kernels] == [(6, 6), (5, 5)]
    assert (profile.copy_seconds, profile.seconds) == (6, 17)
    assert list(x) == [1] * 4


def test_bad_arguments_are_refused():
    executable = accy.compile(LAYER, "interp")
    with pytest.raises(accy.AccyError, match="takes 2 arguments"):
        executable.profile(ARGS[0])
    with pytest.raises(accy.AccyError, match="repeats must be a positive int"):
        executable.profile(*ARGS, repeats=0)
    with pytest.raises(accy.AccyError, match="top must be a positive int"):
        executable.profile(*ARGS, repeats=1).table(-1)
