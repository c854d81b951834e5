"""A run's result as data, and its terminal and JSON forms."""

from reports.files import write
from reports.findings import Finding
from reports.model import Report
from reports.terminal import render

__all__ = ["Finding", "Report", "render", "write"]
