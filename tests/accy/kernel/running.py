"""Short ways to run a kernel's body, and to see it refused."""

from contextlib import contextmanager

import numpy as np
import pytest

import accy
from accy import kernel as k


def run(device, body, *args, grid=1, block=1, **options):
    """Run `body` on arrays, which become buffers, and NumPy scalars."""
    params = [(k.buffer if isinstance(x, np.ndarray) else k.scalar)(x.dtype) for x in args]
    device.run(k.define(*params)(body), grid=grid, block=block, args=args, **options)


def per_thread(device, body, *columns, block=None, **options):
    """What `body` returns in each thread of a block, given an element of each column."""
    count = block or len(columns[0])
    formats = []

    def values(buffers):
        return body(*(buffer[k.thread_id()] for buffer in buffers))

    @k.define(*(k.buffer(column.dtype) for column in columns))
    def dry_run(*buffers):
        formats.extend(value.format for value in values(buffers))

    def store(*buffers):
        for out, value in zip(buffers, values(buffers[len(formats) :]), strict=False):
            out[k.thread_id()] = value

    outputs = [np.zeros(count, format.dtype) for format in formats]
    run(device, store, *outputs, *columns, block=count, **options)
    return [output.tolist() for output in outputs]


@contextmanager
def refused(kind, match=None):
    with pytest.raises(accy.AccyError, match=match) as caught:
        yield caught
    assert caught.value.kind == kind
