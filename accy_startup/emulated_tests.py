"""The pytest plugin of `accy emulate`, which fails a test whose kernel is faulty or cannot run."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator

import pytest

from fakegpu.session.journal import Ended, Raced, Refused, current

_READ = pytest.StashKey[int]()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if problems := "\n".join(dict(_problems(item)).values()):
        if report.failed:
            report.sections.append(("accy emulate", problems))
        else:
            report.outcome, report.longrepr = "failed", problems
            vars(report).pop("wasxfail", None)
    return report


def _problems(item: pytest.Item) -> Iterator[tuple[Hashable, str]]:
    """Those of this test's processes since the last call, each with what identifies it."""
    journal, stash, test = current(), item.config.stash, item.nodeid
    if journal is None:
        return
    start = stash.get(_READ, 0)
    for event, end in list(journal.events(start)):
        stash[_READ] = end
        if isinstance(event, Refused) and event.test == test:
            yield event.what, f"{event.what} could not run: {event.why}"
        elif isinstance(event, Ended | Raced) and event.test == test:
            for fault in event.faults:
                if known := journal.settings.known:
                    from oracle.emulation.findings import finding_of

                    if finding_of(journal, event, fault).signature in known:
                        continue
                key = fault.kind, fault.buffer, fault.places or fault.message
                yield key, f"{fault.kind}: {fault.message}"
