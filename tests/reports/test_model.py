from collections import Counter

import numpy as np
import pytest

import accy
from reports.findings import Element
from reports.model import Cell, Tally, Verdict
from tests.reports.samples import CELL, flushed, report


@pytest.mark.parametrize(
    ("format", "bits", "value", "spelled"),
    [
        (accy.f32, 0x00080000, "0x1p-130", "0x00080000"),
        (accy.f32, 0x80000000, "-0x0p+0", "0x80000000"),
        (accy.f32, 0x7F800001, "nan", "0x7f800001"),
        (accy.f16, 0x3C01, "0x1.004p+0", "0x3c01"),
        (accy.f8e4m3, 0x7E, "0x1.cp+8", "0x7e"),
        (accy.i8, 0x90, "-112", "0x90"),
        (accy.i1, 1, "1", "0x01"),
    ],
)
def test_a_value_is_spelled_exactly_with_its_bits(format, bits, value, spelled):
    assert (Element(format, bits).value, Element(format, bits).hex) == (value, spelled)


def test_a_signature_depends_on_the_fault_and_not_on_the_case():
    other_case = flushed(inputs=(np.zeros(4096, np.float32),), origin="elsewhere", mismatch=None)
    assert flushed().signature == other_case.signature
    for field in ("stage", "site"):
        assert flushed(**{field: "other"}).signature != flushed().signature


def test_a_signature_is_a_plain_folder_name_whatever_a_kernel_is_called():
    signature = flushed(site="../<é>" + "x" * 300).signature
    assert set(signature) <= set("abcdefghijklmnopqrstuvwxyz0123456789-")
    assert len(signature) < 64


def test_parts_add_up_in_any_order_and_keep_the_smallest_case():
    small = flushed(inputs=(np.zeros(1, np.float32),))
    for first, second in ((small, flushed()), (flushed(), small)):
        whole = report(first)
        whole.add(report(second))
        (finding,) = whole.findings
        assert (finding.inputs[0].size, finding.occurrences) == (1, 2)
        assert whole.executors == {"interp": Tally(passed=6), "cpu": Tally(passed=4)}


def test_ok_needs_no_finding_and_something_conclusive_for_every_output():
    assert report()
    assert not report(flushed())
    assert not report(cases=Counter({("ops", "cpu", Verdict.INCONCLUSIVE): 1}))
    assert not report(unavailable={"cuda": "no driver"})
    undecided = report(decided=Counter({("y", "cpu"): 0}))
    assert not undecided
    undecided.add(report(decided=Counter({("y", "cpu"): 1})))
    assert undecided


def test_a_required_cell_that_nothing_ran_in_is_empty():
    missed = Cell("add", "f16", "down")
    cells = Counter({(CELL, "interp", Verdict.PASSED): 1, (CELL, "cpu", Verdict.SKIPPED): 1})
    empty = report(cells=cells, required=frozenset({CELL, missed})).empty_cells
    assert empty == [(missed, "interp"), (missed, "cpu"), (CELL, "cpu")]
