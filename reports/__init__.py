"""A run's result as data, and its terminal, HTML, JUnit and JSON forms."""

from accy.host import float_mode as _float_mode

# Modules compute constants as they are imported.
with _float_mode.default_mode():
    from reports.files import write
    from reports.findings import Finding
    from reports.known import read_known
    from reports.merging import merge
    from reports.report import Report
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
