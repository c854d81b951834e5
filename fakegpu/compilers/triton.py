"""Triton kernels, compiled ahead of time. It needs the `triton` extra."""

from __future__ import annotations

import importlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from accy.backends.ptx.entries import read_entry
from accy.ir import FORMATS, WARP, AccyError, Target, require
from accy.ir.extras import require_extra
from accy.ir.foreign import PtxKernel, PtxParam
from fakegpu.compilers.targets import gpu

_FORMATS = {
    **{re.sub("^f", "fp", name): format for name, format in FORMATS.items()},
    "u1": FORMATS["i1"],
    "fp8e4nv": FORMATS["f8e4m3"],
    "fp8e5": FORMATS["f8e5m2"],
}
_TYPE = re.compile(r"(\*k?)?([iu]\d+|(fp|bf)\d\w*)")


def from_triton(
    function: Any,
    signature: Mapping[str, str] | Sequence[str] | str,
    constants: Mapping[str, Any] | None = None,
    *,
    target: Target | str = "sm_80",
    multiples_of_16: Sequence[str] = (),
    **options: Any,
) -> PtxKernel:
    """Compile a `triton.jit` function. `options` are Triton's, such as `num_warps`.

    `signature` has a type such as "*fp32" or "i32" for each parameter that is not among
    `constants`, by name or in order. As in a launch by Triton, every pointer is taken to be a
    multiple of 16; so are the integers that `multiples_of_16` names.
    """
    require_extra("triton", "from_triton")
    triton = importlib.import_module("triton")
    compiler = importlib.import_module("triton.backends.compiler")
    while isinstance(function, triton.runtime.Autotuner | triton.runtime.Heuristics):
        function = function.fn
    is_jitted = isinstance(function, triton.JITFunction)
    require(is_jitted, "no_kernel", f"a {type(function).__name__} is not a triton.jit function")
    defaults = {p.name: p.default for p in function.params if p.is_constexpr and p.has_default}
    constants = {**defaults, **(constants or {})}
    types = _types(function, signature, constants, multiples_of_16)
    hints = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, type) in enumerate(types.items())
        if type.startswith("*") or name in multiples_of_16
    }
    _check_options(options)
    machine = compiler.GPUTarget("cuda", gpu(target).sm, WARP)
    try:
        with triton.knobs.compilation.scope():
            # Triton's cache ignores the file's path, so its lines may name another copy of it.
            triton.knobs.compilation.always_compile = True
            compiled = triton.compile(
                triton.compiler.ASTSource(function, types, constants, hints),
                target=machine,
                options={"ptx_version": 80, **options},
            )
    except Exception as error:
        raise AccyError(
            "bad_source", f"Triton cannot compile {function.__name__}: {error}"
        ) from error
    kernel, metadata = read_entry(compiled.asm["ptx"]), compiled.metadata
    require(not metadata.global_scratch_size, "unsupported", "the kernel needs scratch memory")
    params = tuple(
        PtxParam(name, _FORMATS.get(type.lstrip("*k")), type.startswith("*"))
        for name, type in types.items()
        if type != "constexpr"
    )
    return replace(
        kernel,
        params=params,
        hidden=len(kernel.params) - len(params),
        block=(metadata.num_warps * WARP, 1, 1),
        shared_bytes=metadata.shared,
    )


def _check_options(options: Mapping[str, Any]) -> None:
    """Triton itself drops an option that it does not know."""
    known = fields(importlib.import_module("triton.backends.nvidia.compiler").CUDAOptions)
    if unknown := options.keys() - {each.name for each in known}:
        advice = "It has num_warps, num_stages and others; a constexpr goes in the constants."
        raise AccyError("bad_operand", f"Triton has no option {min(unknown)!r}. {advice}")


def _types(
    function: Any,
    signature: Mapping[str, str] | Sequence[str] | str,
    constants: Mapping[str, Any],
    others: Sequence[str],
) -> dict[str, str]:
    """A type for every parameter, in order."""
    names = function.arg_names
    if not isinstance(signature, Mapping):
        given = signature.split(",") if isinstance(signature, str) else signature
        listed = names if len(given) == len(names) else [x for x in names if x not in constants]
        complaint = f"the signature has {len(given)} types, for the parameters {', '.join(listed)}"
        require(len(given) == len(listed), "bad_arity", complaint)
        signature = {name: type.strip() for name, type in zip(listed, given, strict=True)}
    for name in (*signature, *constants, *others):
        require(name in names, "bad_arity", f"{function.__name__} has no parameter {name!r}")
    for name in names:
        is_given = name in constants or signature.get(name, "constexpr") != "constexpr"
        require(is_given, "bad_arity", f"{name!r} needs a type in the signature, or a constant")
    for name, type in signature.items():
        is_known = isinstance(type, str) and _TYPE.fullmatch(type)
        complaint = f"{name!r} has the type {type!r}; write one such as '*fp32', '*bf16' or 'i32'"
        require(is_known or name in constants, "bad_format", complaint)
    return {name: "constexpr" if name in constants else signature[name] for name in names}
