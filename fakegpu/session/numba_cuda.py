"""numba-cuda under `accy emulate`: it hands the driver PTX, with the lines and names of Python."""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from accy.ir import FORMATS
from accy.ptx_kernel import PtxParam
from fakegpu.driver.names import KNOWN
from fakegpu.session.journal import note

_FORMATS = {format.dtype.name: format for format in FORMATS.values()}
# An array is passed as these, and then its shape and its strides.
_ARRAY_FIELDS = ".meminfo", ".parent", ".size", ".itemsize", ""


def install() -> None:
    codegen, dispatcher = (
        importlib.import_module(f"numba.cuda.{name}") for name in ("codegen", "dispatcher")
    )
    if "numba_cuda" not in str(codegen.__file__):
        note(
            "Numba's built-in CUDA target cannot be emulated: `pip install numba-cuda` replaces it"
        )
        return
    codegen.CUDACodeLibrary.get_cubin = _ptx_for_cubin
    # The cache on disk would keep this code, and give it to a later run on a GPU.
    dispatcher.CUDADispatcher.enable_caching = lambda self: None
    create, compile = dispatcher.CUDADispatcher.__init__, dispatcher._Kernel.__init__

    @functools.wraps(create)
    def create_with_lines(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        self.targetoptions["lineinfo"] = not self.targetoptions.get("debug")

    @functools.wraps(compile)
    def compile_and_name(self: Any, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Could not find source")  # for lines that we ask for
            compile(self, *args, **kwargs)
        KNOWN[self.entry_name] = tuple(_params(self))

    dispatcher.CUDADispatcher.__init__ = create_with_lines
    dispatcher._Kernel.__init__ = compile_and_name


def _ptx_for_cubin(library: Any, cc: Any = None) -> Any:
    """Only link-time optimisation can link several files to PTX."""
    driver = importlib.import_module("numba.cuda.cudadrv.driver")
    cc = library._ensure_cc(cc)
    texts = library.get_asm_strs(cc=cc)
    if len(texts) == 1 and not library._linking_files:
        ptx = texts[0].encode()
    else:
        # The linker refuses modules that ask it to treat a clash of this flag in different ways.
        flag = ', !"Debug Info Version"'
        library._llvm_strs = [x.replace(f"i32 2{flag}", f"i32 1{flag}") for x in library.llvm_strs]
        linker = driver._Linker(cc=cc, lto=True, lineinfo=True)
        library._link_all(linker, cc, ignore_nonlto=True)
        ptx = linker.get_linked_ptx()
    return driver.ObjectCode.from_ptx(ptx)


def _params(kernel: Any) -> Iterator[PtxParam]:
    names = inspect.signature(kernel.py_func).parameters
    for name, type in zip(names, kernel.argument_types, strict=False):
        yield from _flattened(name, type, kernel.target_context)


def _flattened(name: str, type: Any, context: Any) -> Iterator[PtxParam]:
    count = len(context.get_arg_packer([type]).argument_types)
    if hasattr(type, "layout") and count == len(_ARRAY_FIELDS) + 2 * type.ndim:
        for field in _ARRAY_FIELDS:
            format = FORMATS["i64"] if field else _FORMATS.get(str(type.dtype))
            yield PtxParam(name + field, format, is_pointer=not field)
        for field in "shape", "strides":
            yield from (PtxParam(f"{name}.{field}[{i}]", FORMATS["i64"]) for i in range(type.ndim))
    elif hasattr(type, "types"):
        for at, each in enumerate(type.types):
            yield from _flattened(f"{name}[{at}]", each, context)
    elif count == 1:
        yield PtxParam(name, _FORMATS.get(str(type)))
    else:
        yield from (PtxParam(f"{name}.{at}", None) for at in range(count))
