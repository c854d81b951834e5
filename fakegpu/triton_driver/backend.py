"""The driver that Triton asks about its GPU, and a compiler back end that stops at PTX."""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver

from accy.ir import WARP
from accy.ir.launches import MAX_THREADS
from fakegpu.driver.devices import attributes
from fakegpu.driver.functions import REGISTERS
from fakegpu.emulator.tensor_maps import TensorMap, driver_type
from fakegpu.session.gpu import driver
from fakegpu.triton_driver.launcher import Launcher, refusal

_PROPERTIES = {
    "max_shared_mem": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "max_num_regs": "MAX_REGISTERS_PER_BLOCK",
    "multiprocessor_count": "MULTIPROCESSOR_COUNT",
    "warpSize": "WARP_SIZE",
    "sm_clock_rate": "CLOCK_RATE",
    "mem_clock_rate": "MEMORY_CLOCK_RATE",
    "mem_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
}


class _Utils:
    def load_binary(self, name: str, ptx: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """The module, the function, its registers and spills, and its most threads."""
        return name, ptx, REGISTERS, 0, MAX_THREADS

    def unload_module(self, module: object) -> None:
        """A kernel's `Launcher` holds all that was loaded."""

    def set_printf_fifo_size(self, size: int) -> None:
        """The emulator's `printf` has no limit."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        known = attributes(driver().machine)
        return {name: known[attribute] for name, attribute in _PROPERTIES.items()}

    def fill_tma_descriptor(
        self,
        address: int,
        swizzle: int,
        itemsize: int,
        type: int,
        box: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int],
        padding: int = 0,
    ) -> bytes:
        """The bytes of a CUtensorMap, which `Launcher` passes as they are."""
        layout = shape[::-1], [itemsize * x for x in strides[-2::-1]], box[::-1], [1] * len(box)
        tensor = TensorMap(address, driver_type(type), *layout, swizzle=swizzle, fill=padding)
        if problem := tensor.problem():
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument: {problem}")
        return tensor.to_bytes()

    fill_tma_descriptor_tiled = fill_tma_descriptor

    def fill_tma_descriptor_im2col(self, *fields: Any) -> NoReturn:
        raise refusal("a tensor descriptor", "the emulator does not model im2col")


class _Driver(CudaDriver):  # type: ignore[misc]
    """All its GPUs are alike and share their memory, so Triton need know only of one."""

    def __init__(self) -> None:
        self.utils, self.launcher_cls = _Utils(), Launcher

    @staticmethod
    def is_active() -> bool:
        return True

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        pass

    def get_current_stream(self, device: int | None = None) -> int:
        torch = sys.modules.get("torch")
        return int(torch.cuda.current_stream().cuda_stream) if torch else 0

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return divmod(driver().machine.sm, 10)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", driver().machine.sm, WARP)


def install() -> None:
    triton.runtime.driver._default = active = _Driver()
    triton.runtime.driver.set_active(active)
    backend_hash, source_hash = CUDABackend.hash, triton.compiler.ASTSource.hash

    def hash_with_path(source: Any) -> str:
        """Triton's cache ignores the file's path, so a report might name another copy of it."""
        key = f"{source_hash(source)}{inspect.getfile(source.fn.fn)!a}"
        return hashlib.sha256(key.encode()).hexdigest()

    CUDABackend.make_cubin = lambda backend, ptx, *rest: ptx.encode()
    # So a run on a real GPU never finds PTX in Triton's cache where it expects a cubin.
    CUDABackend.hash = lambda backend: f"{backend_hash(backend)}-accy-emulate"
    triton.compiler.ASTSource.hash = hash_with_path
