"""The generated suites, a test for each batch that --accy-profile takes."""

import pytest


def test_a_batch_has_no_finding_and_no_empty_cell(accy_batch):
    report = accy_batch.check()
    if not report.ok or report.empty_cells:
        pytest.fail(str(report), pytrace=False)
