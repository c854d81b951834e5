import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import accy
from tests.fuzz.ptx import SAMPLES, read
from tests.fuzz.support import damaged, quick


@functools.cache
def samples():
    program = accy.trace(lambda x: x.sum("col"), accy.spec(accy.f32, row=4, col=40))
    return [*SAMPLES, accy.compile(program, target="sm_90").kernels[0].code.encode()]


def test_the_samples_load():
    assert [bool(read(sample)) for sample in samples()] == [True] * 7


@quick(400)
@given(st.deferred(lambda: damaged(samples())))
def test_damaged_text_loads_or_is_refused_with_a_line(data):
    read(data)


@pytest.mark.parametrize("name", [b"f.", b"f.g", b"f::g"])
def test_an_entry_whose_name_is_no_identifier_is_refused_with_a_line(name):
    text = b".version 7.8\n.target sm_90\n.address_size 64\n.entry %s() { ret; }"
    assert read(text % b"f")
    assert read(text % name) is None


@pytest.mark.parametrize("sample", SAMPLES, ids=range(len(SAMPLES)))
def test_text_that_ends_inside_its_kernel_is_refused(sample):
    ends = range(sample.rindex(b".entry"), sample.rindex(b"\n}"), 11)
    assert not any(read(sample[:end]) for end in ends)
