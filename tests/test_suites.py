"""The generated suites, a test for each batch that --accy-profile takes."""

import pytest


def test_a_batch_has_no_finding_and_no_empty_cell(accy_batch):
    report = accy_batch.check()
    tallies = [tally for row in report.coverage.values() for tally in row.values()]
    if accy_batch.unit.suite == "thresholds":  # its cases are each for only some devices
        tallies = list(filter(any, tallies))
        assert tallies
    if not report.ok or any(sum(tally) == tally.skipped for tally in tallies):
        pytest.fail(str(report), pytrace=False)
