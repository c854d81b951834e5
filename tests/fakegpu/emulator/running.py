"""Hand-written PTX around a few instructions."""

import numpy as np
import pytest

import accy

HEADER = ".version 8.7\n.target sm_90\n.address_size 64\n"


def module(body, declarations=""):
    """An entry `f(out, x)`. `%r0` is the thread's id; `%rd0` and `%rd1` point at its 8 bytes.

    With no declarations, the body starts on line 10.
    """
    return f"""{HEADER}{declarations}.visible .entry f(.param .u64 out, .param .u64 x) {{
    .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<8>; .reg .b64 %rd<8>;
    ld.param.u64 %rd6, [out]; ld.param.u64 %rd7, [x];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd0, %r0, 8, %rd6;
    mad.wide.u32 %rd1, %r0, 8, %rd7;
    {body}
    }}"""


def run(body, *, block=1, grid=1, declarations="", x=None, **options):
    """What the threads leave in `out`."""
    out = np.zeros(block, np.uint64)
    x = np.zeros(block, np.uint64) if x is None else x
    text = module(body, declarations)
    accy.device("emu").run(text, grid=grid, block=block, args=[out, x], **options)
    return out.tolist()


def fault(body, **options):
    with pytest.raises(accy.AccyError) as caught:
        run(body, **options)
    return caught.value
