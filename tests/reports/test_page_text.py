"""What the page says, read with no browser."""

import re
from collections import Counter

from reports.page import as_page
from tests.reports.samples import mixed_report, report


def part(report, pattern):
    return re.search(pattern, as_page(report).decode(), re.DOTALL)[1]


def words(html):
    return " ".join(re.sub(r"<[^>]*>", " ", html).split())


def rows(report, section):
    return words(part(report, f'<section id="{section}".*?<tbody>(.*?)</tbody>'))


def test_an_executor_is_listed_only_where_it_has_cases():
    assert rows(mixed_report(), "environment") == "interp 0 0 2 0 cpu 0 0 5 0 subject 0 0 1 0"
    assert rows(mixed_report(), "cases") == "f interp 0 0 2 0 cpu 0 0 5 0 g subject 0 0 1 0"


def test_an_executor_that_was_asked_for_and_never_ran_stays_in_view():
    assert "emu 0 0 0 0" in rows(mixed_report(named_executors=frozenset({"emu"})), "environment")
    assert "emu did not run" in rows(mixed_report(unavailable={"emu": "broken"}), "environment")
    assert rows(report(cases=Counter()), "environment") == "interp 0 0 0 0 cpu 0 0 0 0"


def test_inconclusive_reasons_are_folded_and_skips_are_not():
    coverage = part(mixed_report(), "<h2>Coverage</h2>(.*?)</section>")
    summary, folded, rest = map(words, re.split("</summary>|</details>", coverage))
    assert summary == "8 inconclusive in all: too wide (and 2 other reasons)"
    assert (folded.count("inconclusive: too"), rest) == (4, "3 on cpu skipped: it has no f64")
    one = report(reasons=Counter({("cpu", "inconclusive: too wide"): 2}))
    assert words(part(one, "<h2>Coverage</h2>(.*?)</section>")) == "2 on cpu inconclusive: too wide"
