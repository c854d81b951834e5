"""Short ways to write a kernel for a sanitizing device, and to see what it reports."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import accy
from accy import i32
from accy import kernel as k


def run(device, body, *, grid=1, block=64, size=None, buffers=2, shared_bytes=0):
    """Run `body` on zeroed i32 buffers, and give their contents."""
    kernel = k.define(*[k.buffer(i32)] * buffers)(body)
    arrays = [np.zeros(size or grid * block, np.int32) for _ in range(buffers)]
    device.run(kernel, grid=grid, block=block, args=arrays, shared_bytes=shared_bytes)
    return arrays


def fault(device, body, **options):
    with pytest.raises(accy.AccyError) as caught:
        run(device, body, **options)
    return caught.value


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    number = next(number for number, line in enumerate(lines, first) if text in line)
    return f"{Path(inspect.getfile(function)).name}:{number}"


def tid():
    return k.thread_id().astype(i32)


def gid():
    return k.global_id().astype(i32)


def wait_for(flags, index, order="relaxed"):
    k.while_loop(lambda _: k.atomic_load(flags, index, order=order) == 0, lambda _: None)
