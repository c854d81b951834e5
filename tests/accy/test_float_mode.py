"""No result depends on the floating-point mode of the calling thread."""

import ctypes
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import accy
import oracle
from accy import kernel as k
from accy.host.float_mode import is_default_mode
from accy.ir import f32, f64

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it knows Linux's fenv_t")

# Which 32-bit word of fenv_t is the control register, and the bits that each mode sets in it.
if platform.machine() == "x86_64":
    WORD = 7
    MODES = {"ftz": 0x8000, "daz": 0x40, "down": 0x2000, "up": 0x4000, "toward_zero": 0x6000}
else:
    WORD = 0
    MODES = {"ftz": 1 << 24, "down": 2 << 22, "up": 1 << 22, "toward_zero": 3 << 22}

SPEC = accy.spec(f32, i=4)
X = np.array([1, 0x7FFFFF, 0x3F800001, 0x40490FDB], np.uint32).view(np.float32)
LEAST_F64 = np.array(1, np.uint64).view(np.float64).item()


def environment():
    words = (ctypes.c_uint32 * 16)()
    ctypes.CDLL(None).fegetenv(words)
    return words


@contextmanager
def mode(bits):
    saved, changed = environment(), environment()
    changed[WORD] |= bits
    ctypes.CDLL(None).fesetenv(changed)
    try:
        yield
        assert environment()[WORD] & bits == bits, "the caller's mode was not restored"
    finally:
        ctypes.CDLL(None).fesetenv(saved)


def mixed(x):
    folded = accy.full(f32, 2.0**-100, i=4) * 2.0**-40
    return x * 2, x / 3 + 1e-40, x + folded, x.astype(f64) + LEAST_F64, accy.exp(x - 100)


def results():
    """Bits and texts from each way into accy."""
    program = accy.trace(mixed, SPEC)

    @k.define(k.buffer(f32), k.scalar(f32), grid=1, block=4)
    def shift(x, by):
        x[k.thread_id("x")] += by + 1e-41

    found = [str(program), str(accy.parse(str(program))), str(shift), accy.to_stablehlo(program)]
    for name in ("cpu", "interp", "emu"):
        found += [y.tobytes() for y in accy.compile(program, name)(X)]
        accy.device(name).run(shift, args=[x := X.copy(), 1e-42])
        found.append(x.tobytes())
    tiny = accy.jit(lambda x, by: x * by, device="interp")(accy.tensor([1e-40, 0.1], "i"), 0.7)
    found += [tiny.numpy().tobytes(), repr(tiny)]
    builder = accy.Builder()
    found.append(str(builder.finish(builder.input(f32) + 1e-40)))
    found += [each.lo.tobytes() + each.hi.tobytes() for each in oracle.reference(program, X)]
    double = accy.trace(lambda x: x * 2, SPEC)
    assert oracle.check(double, on=["interp", "emu"], inputs=[X]).ok
    wrong = oracle.check(double, subject=lambda x: x, seed=3)
    return [*found, str(wrong.findings[0].mismatch), wrong.findings[0].inputs[0].tobytes()]


@pytest.fixture(scope="module")
def expected():
    return results()


@pytest.mark.parametrize("name", MODES)
def test_results_are_those_of_the_default_mode_in_any_thread(name, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCY_CACHE_DIR", str(tmp_path))

    def changed():
        with mode(MODES[name]):
            assert not is_default_mode()
            return results()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(changed).result() == expected


def test_a_subject_runs_in_its_users_mode():
    double = accy.trace(lambda x: x * 2, SPEC)
    assert oracle.check(double, subject=lambda x: x + x, inputs=[X]).ok
    with mode(MODES["ftz"]):
        (finding,) = oracle.check(double, subject=lambda x: x + x, inputs=[X]).findings
    assert "flush" in finding.cause


def test_the_mode_is_restored_after_an_error():
    with mode(MODES["up"]), pytest.raises(accy.AccyError):
        accy.parse("nonsense")


CONSTANTS = """
import ctypes, sys, types
import ml_dtypes, mpmath, numpy as np

words = (ctypes.c_uint32 * 16)()
ctypes.CDLL(None).fegetenv(words)
saved = bytes(words)
words[int(sys.argv[1])] |= int(sys.argv[2])
ctypes.CDLL(None).fesetenv(words)
import oracle.sweep, oracle.judge, oracle.cli.check, accy.runtime.host, accy.tile.assembler
import fakegpu, properties, reports
oracle.check
ctypes.CDLL(None).fesetenv(saved)

def floats(x, depth=0):
    if isinstance(x, float | np.ndarray | np.generic):
        yield hash(tuple(np.asarray(x).tobytes())) if np.asarray(x).dtype != object else 0
    elif depth < 5:
        if isinstance(x, types.FunctionType):
            x = x.__code__, x.__defaults__
        elif isinstance(x, types.CodeType):
            x = x.co_consts
        elif type(x).__module__.startswith(OURS):
            x = getattr(x, "__dict__", x)
        x = list(x.values()) if isinstance(x, dict) else x
        for each in x if isinstance(x, tuple | list) else ():
            yield from floats(each, depth + 1)

OURS = "accy", "fakegpu", "oracle", "properties", "reports"
for name in sorted(name for name in sys.modules if name.startswith(OURS)):
    for key, value in vars(sys.modules[name]).items():
        if not key.startswith("__") and (found := list(floats(value))):
            print(name, key, hash(tuple(found)))
"""


@pytest.mark.extras
def test_constants_do_not_depend_on_the_mode_at_import():
    def constants(bits):
        command = [sys.executable, "-c", CONSTANTS, str(WORD), str(bits)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split(
            "\n"
        )

    expected, flushing = constants(0), MODES["ftz"] | MODES.get("daz", 0)
    assert len(expected) > 100
    for rounding in ("down", "up"):
        assert set(constants(flushing | MODES[rounding])) - set(expected) == set()
