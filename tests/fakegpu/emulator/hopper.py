"""PTX for Hopper whose lines have names, so that a test can break one and find it in a report."""

import re

import numpy as np
import pytest

import accy

HEAD = """.version 8.6
.target sm_90a
.address_size 64
.shared .align 1024 .b8 tile[4096];
.shared .align 8 .b64 bars[4];
.visible .entry f(.param .u64 out, .param .u64 x) {attributes} {{
.reg .pred %p<8>, %first; .reg .b16 %h<4>; .reg .b32 %r<16>, %t, %own; .reg .b64 %rd<8>;
.reg .b64 %out, %x, %my_out, %my_x;
ld.param.u64 %out, [out]; ld.param.u64 %x, [x];
mov.u32 %t, %tid.x; setp.eq.u32 %first, %t, 0;
mov.u32 %own, tile; mad.lo.u32 %own, %t, 4, %own;
mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mad.lo.u32 %r0, %r0, %r1, %t;
mad.wide.u32 %my_out, %r0, 4, %out; mad.wide.u32 %my_x, %r0, 4, %x;
"""
X = np.arange(1024, dtype=np.uint32) + 1000
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.global.shared::cta.bulk_group"


def wait(barrier="bars", parity=0):
    test = f"mbarrier.try_wait.parity.shared.b64 p, [{barrier}], {parity};"
    return f"{{ .reg .pred p; again: {test} @!p bra again; }}"


class Kernel:
    """A line of `body` that ends in `// NAME` can be replaced, and found.

    `%t` is the thread's rank and `%first` whether that is 0. `%own` points at its word of `tile`,
    and `%my_out` and `%my_x` at its words in the whole grid.
    """

    def __init__(self, body, block=32, grid=1, cluster=None):
        attributes = f".reqnctapercluster {cluster}" if cluster else ""
        self.lines = (HEAD.format(attributes=attributes) + body + "\nret; // exit\n}").split("\n")
        self.shape = {"block": block, "grid": grid}

    def line(self, name):
        (number,) = [i for i, each in enumerate(self.lines, 1) if each.endswith(f"// {name}")]
        return number

    def text(self, **changes):
        lines = list(self.lines)
        for name, code in changes.items():
            lines[self.line(name) - 1] = code
        return "\n".join(lines)

    def run(self, x=X, count=None, device=None, **changes):
        threads = np.prod(self.shape["block"]) * np.prod(self.shape["grid"])
        out = np.zeros(count or threads, np.uint32)
        (device or accy.device("emu")).run(self.text(**changes), args=[out, x.copy()], **self.shape)
        return out

    def fails(self, kind, places, words, *, x=X, count=None, **changes):
        """With `changes`, the fault names the lines `places`, and its message has `words`."""
        with pytest.raises(accy.AccyError) as caught:
            self.run(x, count, **changes)
        message = caught.value.message
        assert caught.value.kind == kind, message
        named = set(map(int, re.findall(r"<ptx>:(\d+)", message)))
        assert named >= {self.line(each) for each in places.split()}, message
        assert re.search(words, message), message
