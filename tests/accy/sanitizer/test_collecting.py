"""Inside `collecting`, a launch runs past its races and uninitialised values, and lists them."""

import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import accy
from accy import kernel as k

WORDS = k.buffer(accy.i32, 64)


@pytest.fixture(params=["interp", "emu"])
def device(request):
    return accy.device(request.param)


def faults(found):
    """Each fault's kind and buffer, and the comments that end its lines."""
    lines = inspect.getsource(inspect.getmodule(faults)).splitlines()
    return sorted(
        (error.kind, error.buffer, *sorted(lines[x.line - 1].split("# ")[1] for x in error.places))
        for error in found.errors
    )


@k.define(WORDS, grid=1, block=64)
def two_writers_two_readers(out):
    i = k.thread_id()
    s = k.shared(accy.i32, 64, name="s")
    s[i] = 1  # a
    s[i] = 2  # b
    first = s[63 - i]  # c
    second = s[63 - i]  # d
    out[i] = out[i] + first + second
    with k.when(i == 0):
        k.print("done")


def test_every_pair_of_lines_is_found_and_the_launch_has_its_effects_once(device, capsys):
    out = np.ones(64, np.int32)
    with device.collecting() as found:
        device.run(two_writers_two_readers, args=[out])
        device.run(two_writers_two_readers, args=[out])
    assert faults(found) == [("race", "s", *pair) for pair in ("ac", "ad", "bc", "bd")]
    assert_array_equal(out, 9)
    assert capsys.readouterr().out == "done\n" * 2
    assert not found.benign
    assert pickle.loads(pickle.dumps(found.errors[0])).key == found.errors[0].key
    with pytest.raises(accy.AccyError, match="in a race"):
        device.run(two_writers_two_readers, args=[out])


def test_one_store_is_in_several_races(device):
    @k.define(WORDS, WORDS, grid=1, block=64)
    def f(out, x):
        i = k.thread_id()
        out[i] = x[0]  # a
        with k.when(i == 7):
            out[i] = x[0]  # b
        with k.when(i == 9):
            out[i] = x[5]  # c
        x[i // 2] = 1  # d

    with device.collecting() as found:
        device.run(f, args=[*np.zeros((2, 64), np.int32)])
    assert faults(found) == [("race", "x", *pair) for pair in ("ad", "bd", "cd", "dd")]


def test_one_uninitialised_value_hides_no_other_and_causes_no_more(device):
    @k.define(WORDS, grid=1, block=64)
    def f(out):
        i = k.thread_id()
        first = k.shared(accy.i32, 64, name="s")[i]  # a
        second = k.shared(accy.i32, 64, name="t")[i]  # b
        out[i] = first + second  # c
        out[i] = out[i] * 0 + 3

    out = np.zeros(64, np.int32)
    with device.collecting() as found:
        device.run(f, args=[out])
    assert faults(found) == [("uninitialized", "s", *"ac"), ("uninitialized", "t", *"bc")]
    assert_array_equal(out, 3)


def test_a_fault_that_cannot_be_passed_is_raised_and_earlier_ones_stay(device):
    @k.define(WORDS, grid=1, block=64)
    def f(out):
        out[0] = 1  # a
        out[k.thread_id() + 1] = 2

    with (
        device.collecting() as outer,
        pytest.raises(accy.AccyError, match="out of bounds"),
        device.collecting() as found,
    ):
        device.run(f, args=[np.zeros(64, np.int32)])
    assert faults(found) == faults(outer) == [("race", "out", *"aa")]
