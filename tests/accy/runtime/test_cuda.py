"""The cuda device with no driver. tests/fakegpu/driver has it under the stand-in."""

import ctypes.util

import pytest

import accy


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_with_no_driver_it_says_so_in_one_line():
    with pytest.raises(accy.AccyError, match=r"\A.*(no NVIDIA driver|not installed).*\Z") as caught:
        accy.device("cuda")
    assert caught.value.kind == "no_device"
