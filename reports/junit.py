"""junit.xml. A finding that is not accepted is a failure, and an incomplete run is an error."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from reports import wording
from reports.model import FindingStatus, Results
from reports.terminal import describe
from reports.wording import printable

_PROLOGUE = '<?xml version="1.0" encoding="utf-8"?>\n<!-- written by accy -->\n'
_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def as_junit(report: Results) -> bytes:
    root = Element("testsuites", name="accy")
    suite = SubElement(root, "testsuite", name="accy")
    properties = SubElement(suite, "properties")
    _add(properties, "property", name="run", value=wording.scope(report))
    _findings(suite, report)
    _groups(suite, report)
    _completeness(suite, report)
    for element in (root, suite):
        for attribute, tag in _TOTALS.items():
            element.set(attribute, str(len(suite.findall(f".//{tag}"))))
    indent(root)
    return f"{_PROLOGUE}{tostring(root, encoding='unicode')}\n".encode()


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    """XML cannot hold most control characters, even as references, so they are spelled out."""
    child = SubElement(parent, tag, {key: printable(value) for key, value in attributes.items()})
    child.text = "\n".join(map(printable, text.split("\n")))
    return child


def _findings(suite: Element, report: Results) -> None:
    for finding, status, reason in report.entries:
        test = _add(suite, "testcase", classname="accy.findings", name=finding.signature)
        title = wording.title(finding)
        if status.fails:
            lines = (line.plain for line in describe(finding, report.case_folder(finding)))
            _add(test, "failure", "\n".join(lines), message=title, type=finding.kind)
        elif status is not FindingStatus.FIXED:
            _add(test, "skipped", title, message=f"{status}: {reason}")


def _groups(suite: Element, report: Results) -> None:
    """A test for each program or suite on each executor, unless a finding reports it."""
    for group, row in report.groups.items():
        for executor, tally in row.items():
            if not tally.failed:
                test = _add(suite, "testcase", classname=f"accy.{executor}", name=group)
                if not tally.passed:
                    why = report.unavailable.get(executor, wording.counts(tally))
                    _add(test, "skipped", message=why)
                _add(test, "system-out", wording.counts(tally))


def _completeness(suite: Element, report: Results) -> None:
    test = _add(suite, "testcase", classname="accy.run", name="is complete")
    if gaps := report.gaps:
        text = "\n".join([*gaps, *report.errors])
        _add(test, "error", text, message=report.shortfall, type="incomplete")
    _add(test, "system-out", "\n".join([*wording.reasons(report), *wording.notes(report)]))
