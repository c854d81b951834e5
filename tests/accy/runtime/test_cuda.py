"""The cuda device with no driver. tests/fakegpu/driver has it under the stand-in."""

import ctypes.util
import inspect
import re
from pathlib import Path

import pytest

import accy
from accy.runtime import cuda, devices, driver


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_with_no_driver_it_says_so_in_one_line():
    with pytest.raises(accy.AccyError, match=r"\A.*(no NVIDIA driver|not installed).*\Z") as caught:
        accy.device("cuda")
    assert caught.value.kind == "no_device"


def test_the_docs_account_for_every_driver_call_that_accy_makes():
    def calls(text):
        return set(re.findall(r"\bcu[A-Z]\w+", text))

    page = Path(__file__).parents[3] / "docs" / "qualification.md"
    table = page.read_text(encoding="utf-8").partition("## What accy asks of the driver")[2]
    assert calls(inspect.getsource(cuda) + inspect.getsource(driver)) == calls(table)


def test_a_checkout_that_is_not_installed_still_finds_the_emulator(monkeypatch):
    monkeypatch.setattr(devices, "entry_points", lambda group: [])
    monkeypatch.setattr(devices, "_classes", devices._classes.__wrapped__)
    assert accy.device("emu").name == "emu"
