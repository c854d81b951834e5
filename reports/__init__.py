"""A run's result as data, and its terminal, HTML, JUnit and JSON forms."""

from reports.files import write
from reports.findings import Finding
from reports.known import read_known
from reports.merging import merge
from reports.model import Report
from reports.stored import read
from reports.terminal import render

__all__ = [
    "Finding",
    "Report",
    "merge",
    "read",
    "read_known",
    "render",
    "write",
]
