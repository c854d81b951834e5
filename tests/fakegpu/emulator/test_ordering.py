"""Races between launches. tests/fakegpu/driver has those of streams, copies and the host."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import accy
from accy.sanitizer import Ranges
from fakegpu import EmulatedDevice

TRIGGER, WAIT = "griddepcontrol.launch_dependents;", "griddepcontrol.wait;"
LOAD, STORE = "ld.global.u32 r, [at];", "st.global.u32 [at], 1;"
RUNS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 6)), min_size=1, max_size=6)


@given(RUNS, RUNS)
def test_ranges_have_the_same_first_common_byte_as_sets(first, second):
    def ranges(runs):
        starts, lengths = np.array(runs).T
        return Ranges.covering(starts, starts + lengths)

    a, b = ({at + i for at, length in runs for i in range(length)} for runs in (first, second))
    assert ranges(first).first_common(ranges(second)) == min(a & b, default=None)


@pytest.mark.parametrize(
    ("kernels", "is_race"),
    [
        ([TRIGGER + STORE, LOAD + WAIT], True),
        ([STORE + TRIGGER, LOAD + WAIT], True),
        ([TRIGGER + STORE, WAIT + LOAD], False),
        ([TRIGGER + STORE, LOAD], False),
        ([TRIGGER + LOAD, LOAD + WAIT], False),
        ([TRIGGER + LOAD, STORE + WAIT], True),
        ([LOAD + TRIGGER, STORE + WAIT], False),
        ([TRIGGER + STORE, TRIGGER + WAIT + "ld.global.u32 r, [at+4];", LOAD + WAIT], True),
        ([TRIGGER + STORE, WAIT + TRIGGER + "ld.global.u32 r, [at+4];", LOAD + WAIT], False),
    ],
)
def test_a_dependent_launch_races_with_those_that_it_may_overlap(kernels, is_race):
    emu = EmulatedDevice()
    x = emu.alloc(accy.u32, 2)
    emu.clear(x)
    with emu.collecting() as found:
        for body in kernels:
            ptx = f""".version 8.0\n.target sm_90\n.address_size 64\n.entry k(.param .u64 x) {{
                .reg .b64 at; .reg .b32 r; ld.param.u64 at, [x]; {body} }}"""
            emu.run(ptx, grid=1, block=1, args=[x])
    assert ["griddepcontrol.wait" in str(error) for error in found.errors] == [True] * is_race
