"""Other compilers' kernels, as PTX that the emulator and a GPU can run. None needs a GPU."""

from fakegpu.compilers.nvrtc import from_cuda
from fakegpu.compilers.ptx import from_ptx
from fakegpu.compilers.triton import from_triton

__all__ = ["from_cuda", "from_ptx", "from_triton"]
