from xml.etree.ElementTree import fromstring

from reports.junit import as_junit
from tests.reports.samples import flushed, full_report, hostile_report, report


def totals(root):
    return [int(root.get(key)) for key in ("tests", "failures", "errors", "skipped")]


def test_only_a_new_finding_is_a_failure():
    root = fromstring(as_junit(full_report()))
    assert totals(root) == totals(root.find("testsuite")) == [6, 1, 1, 1]
    assert root.find(".//error").text == "y of f was never conclusive on cpu"
    failure = root.find(f".//testcase[@name='{flushed().signature}']/failure")
    assert f"accy replay cases/{flushed().signature}" in failure.text
    assert root.find(".//skipped").get("message") == "known: the vendor knows"


def test_an_incomplete_run_is_not_green():
    assert totals(fromstring(as_junit(report()))) == [3, 0, 0, 0]
    root = fromstring(as_junit(report(unavailable={"cuda": "no driver"})))
    assert root.find(".//error").get("message") == "cuda did not run"


def test_users_text_stays_text():
    root = fromstring(as_junit(hostile_report()))
    assert root.find(".//img") is None
    failure = root.find(".//failure")
    for text in (failure.text, failure.get("message")):
        assert "<img src=x onerror=alert(1)>\"' ]]> &amp; {{ 7*7 }} \\x00\\x1b[2J" in text
