from collections import Counter

import numpy as np
import pytest

import accy
from reports.evidence import Element, Listing, Spread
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
    coverage = report(cells=cells, required=frozenset({CELL, missed})).coverage
    assert coverage == {
        missed: {"interp": Tally(), "cpu": Tally()},
        CELL: {"interp": Tally(passed=1), "cpu": Tally(skipped=1)},
    }


@pytest.mark.parametrize(
    ("format", "bits", "fields"),
    [
        (accy.f16, 0xBC01, ("1", "01111", "0000000001")),
        (accy.f8e4m3, 0x03, ("0", "0000", "011")),
        (accy.i16, 0x0180, ("00000001", "10000000")),
    ],
)
def test_bits_are_split_into_the_formats_fields(format, bits, fields):
    assert Element(format, bits).fields == fields


def test_a_lone_error_shows_on_the_map_and_sizes_fall_in_powers_of_two():
    distance = np.zeros((2, 500, 130))
    distance[0, 0, 0] = np.inf
    distance[1, -8:, -1] = [1, 2, 3, 4, 7, 8, 8, 2**40]
    spread = Spread.of(distance > 0, distance)
    assert (spread.patch, len(spread.map), spread.count) == ((32, 3), 32, 9)
    assert (spread.map[0], spread.map[-1]) == ("1" + "." * 43, "." * 43 + "9")
    assert set("".join(spread.map[1:-1])) == {"."}
    assert (spread.histogram, spread.unordered) == ((1, 2, 2, 2, *[0] * 36, 1), 1)
    assert Spread.of(np.array(True), np.array(1.0)).map == ("9",)


def test_only_a_new_finding_fails_a_run_and_it_outranks_an_incomplete_one():
    known, missing = {flushed().signature: "accepted"}, {"cuda": "no driver"}
    only_failures = Counter({("racy", "cpu", Verdict.FAILED): 1})
    assert report(flushed(), known=known, cases=only_failures).exit_status == 0
    assert report(flushed(), baseline=frozenset(known)).exit_status == 0
    assert report(flushed(), known=known, unavailable=missing).exit_status == 3
    assert report(flushed(), unavailable=missing).exit_status == 1
    assert report(flushed(), errors=["oops"]).exit_status == 4


def test_a_listing_keeps_no_folder_of_its_authors():
    listing = Listing.of("PTX", '.target sm_90\n.file 1 "/home/me/model.py"\n// a/b\n')
    assert listing.text == '.target sm_90\n.file 1 "model.py"\n// a/b\n'
