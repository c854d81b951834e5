"""A GPU's context in NVIDIA's driver API. The bindings are imported when one is opened."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from accy.ir import AccyError

# What the GPUs of `accy emulate` are called.
STAND_IN = "accy's stand-in driver"

# The kind of each error after which, by the driver's reference, the process must be relaunched.
_POISONING = {
    "ASSERT": "assertion",
    "ILLEGAL_ADDRESS": "out_of_bounds",
    "INVALID_ADDRESS_SPACE": "out_of_bounds",
    "MISALIGNED_ADDRESS": "misaligned",
    "LAUNCH_TIMEOUT": "timeout",
    **dict.fromkeys(("LAUNCH_FAILED", "ILLEGAL_INSTRUCTION", "INVALID_PC"), "driver"),
    **dict.fromkeys(("HARDWARE_STACK_ERROR", "CONTAINED", "MPS_CLIENT_TERMINATED"), "driver"),
}
# An error that is not here has the kind "driver".
_KINDS = {
    **_POISONING,
    "LAUNCH_OUT_OF_RESOURCES": "bad_launch",
    "OUT_OF_MEMORY": "out_of_memory",
    "INVALID_PTX": "bad_ptx",
    "INVALID_IMAGE": "bad_ptx",
    **dict.fromkeys(("NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION"), "unsupported"),
    **dict.fromkeys(("JIT_COMPILER_NOT_FOUND", "NOT_SUPPORTED"), "unsupported"),
}
_NAME_BYTES = 256


@dataclass(frozen=True)
class Gpu:
    """`driver_version` is the latest CUDA that the driver supports, and `memory` is in bytes."""

    name: str
    sm: int
    driver_version: str
    memory: int

    @property
    def is_real(self) -> bool:
        return self.name != STAND_IN

    def __str__(self) -> str:
        return self.name if self.is_real else f"{self.name}: no real GPU was used"

    def facts(self) -> dict[str, str]:
        return {
            "name": str(self),
            "architecture": f"sm_{self.sm}",
            "driver": f"CUDA {self.driver_version}",
            "memory": f"{self.memory >> 20:,} MiB",
        }


class PrimaryContext:
    """A GPU's primary context, which PyTorch and others share. It outlives all that is in it."""

    def __init__(self, driver: Any, ordinal: int) -> None:
        self.driver = driver
        self.call("cuInit", 0)
        count = self.call("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise AccyError("no_device", f"there is no GPU {ordinal}; the driver sees {count}")
        self.gpu = self.call("cuDeviceGet", ordinal)
        self.handle = self.call("cuDevicePrimaryCtxRetain", self.gpu)
        weakref.finalize(self, driver.cuDevicePrimaryCtxRelease, self.gpu).atexit = False

    def call(self, function: str, *arguments: Any) -> Any:
        """What a driver function gives after its status: nothing, a value or a list of them."""
        status, *results = self._answer(function, *arguments)
        self._require_success(function, status)
        return results[0] if len(results) == 1 else results

    def ask(self, unless: str, function: str, *arguments: Any) -> list[Any] | None:
        """As `call`, but always a list; or None if the error is the one named `unless`."""
        status, *results = self._answer(function, *arguments)
        if status.name == f"CUDA_ERROR_{unless}":
            return None
        self._require_success(function, status)
        return list(results)

    def _answer(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self.driver, function)(*arguments)
        except RuntimeError:  # the bindings found no such function, or no driver at all
            is_missing = function == "cuInit"
            too_old = f"the NVIDIA driver is too old to have {function}"
            problem = "no NVIDIA driver is installed" if is_missing else too_old
            raise AccyError("unsupported", problem) from None

    def _require_success(self, function: str, status: Any) -> None:
        if status != self.driver.CUresult.CUDA_SUCCESS:
            error = status.name.removeprefix("CUDA_ERROR_")
            message = f"{function} failed with {status.name}"
            if error in _POISONING:
                message += "; the GPU cannot be used again in this process"
            raise AccyError(_KINDS.get(error, "driver"), message)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it current on the calling thread, and then put back whatever was."""
        self.call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def run(self, function: str, *arguments: Any) -> Any:
        with self.current():
            return self.call(function, *arguments)

    def attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.gpu))

    def describe(self) -> Gpu:
        name = self.call("cuDeviceGetName", _NAME_BYTES, self.gpu).partition(b"\0")[0]
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        version = self.call("cuDriverGetVersion")
        return Gpu(
            name.decode(errors="replace"),
            10 * major + minor,
            f"{version // 1000}.{version % 1000 // 10}",
            self.call("cuDeviceTotalMem", self.gpu),
        )

    def release(self, function: str, handle: Any) -> None:
        # Launches may still be using it. After a fault nothing can be released, and the fault
        # stays for the next call to report.
        with suppress(AccyError), self.current():
            self.call("cuCtxSynchronize")
            self.call(function, handle)


class Owned:
    """Memory, a module or an event, released at the latest when the last reference to it goes."""

    def __init__(self, context: PrimaryContext, releaser: str, handle: Any) -> None:
        self.handle = handle
        self.release = weakref.finalize(self, context.release, releaser, handle)
        self.release.atexit = False


def open_context(ordinal: int) -> PrimaryContext:
    try:
        return PrimaryContext(importlib.import_module("cuda.bindings.driver"), ordinal)
    except ImportError:
        reason = "cuda-bindings is not installed"
    except AccyError as error:
        reason = error.message
    raise AccyError("no_device", f"cuda is not available: {reason}. emu runs PTX with no GPU.")
