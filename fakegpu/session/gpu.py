"""The fake GPU of this process, which Triton, PyTorch and the stand-in `libcuda` share."""

from __future__ import annotations

from fakegpu.driver import entries
from fakegpu.driver.state import Driver
from fakegpu.session.journal import current


def driver() -> Driver:
    if entries.driver is None:
        journal = current()
        assert journal, "this process is not under accy emulate"
        entries.driver = Driver(journal.settings.machine)
    return entries.driver
