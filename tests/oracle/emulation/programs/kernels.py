"""A cuda-python program that launches each kernel in its arguments, and ignores every error."""

import ctypes
import os
import subprocess
import sys

from cuda.bindings import driver

PTX = """.version 8.0
.target sm_80
.address_size 64
.visible .entry {name}(.param .u64 out) {{
    .reg .b32 t, x;
    .reg .b64 p, q;
    ld.param.u64 p, [out];
    mov.u32 t, %tid.x;
    mad.wide.u32 q, t, 4, p;
    {body}
    ret;
}}\0"""
BODIES = {
    "right": "st.global.u32 [q], t;",
    "racy": "st.global.u32 [p], t;",
    "unwritten": "ld.global.u32 x, [q];\n st.global.u32 [q], x;",
    "overrun": "st.global.u32 [q + 4], t;",
}


def launch(name):
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    module = driver.cuModuleLoadData(PTX.format(name=name, body=BODIES[name]).encode())[1]
    function = driver.cuModuleGetFunction(module, name.encode())[1]
    out = ctypes.c_uint64(int(driver.cuMemAlloc(128)[1]))
    pointers = ctypes.c_void_p(ctypes.addressof(out))
    driver.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, 0, ctypes.addressof(pointers), 0)
    print(name, driver.cuCtxSynchronize()[0].name, flush=True)


def in_child(name):
    subprocess.run([sys.executable, __file__, name], check=True)


def kill(signal):
    os.kill(os.getpid(), int(signal))


def test_right():
    launch("right")


def test_racy():
    launch("racy")


def test_racy_again():
    launch("racy")


def test_in_a_child():
    in_child("unwritten")


if __name__ == "__main__":
    for word in sys.argv[1:]:
        action, _, value = word.rpartition(":")
        {"": launch, "child": in_child, "kill": kill}[action](value)
