"""The names and types of a CUDA C kernel's parameters, which its PTX has lost.

Only the compiler can see through typedefs, macros and templates. So the source is compiled once
more with a *probe* after it: a global array with a code for the type of each parameter.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from string import Template

from accy.ir import FORMATS, AccyError
from accy.ptx_kernel import PtxKernel, PtxParam

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_RESULT = re.compile(r"accy_parameter_codes\[\d+\] = \{([\d, ]*)\}")

# For each type, its format and the macro that says whether its header was included. A pointer to
# any other type, such as `char`, `void`, `float4` or a struct, may be given any array.
_TYPES = {
    "bool": ("i1", ""),
    "short": ("i16", ""),
    "unsigned short": ("u16", ""),
    "int": ("i32", ""),
    "unsigned": ("u32", ""),
    "long": ("i64", ""),
    "unsigned long": ("u64", ""),
    "long long": ("i64", ""),
    "unsigned long long": ("u64", ""),
    "float": ("f32", ""),
    "double": ("f64", ""),
    "__half": ("f16", "__CUDA_FP16_TYPES_EXIST__"),
    "__nv_bfloat16": ("bf16", "__CUDA_BF16_TYPES_EXIST__"),
    "__nv_fp8_e4m3": ("f8e4m3", "__CUDA_FP8_TYPES_EXIST__"),
    "__nv_fp8_e5m2": ("f8e5m2", "__CUDA_FP8_TYPES_EXIST__"),
}
# No code is 0, since PTX leaves out an array's trailing zeros.
_FORMAT_OF_CODE = dict(enumerate((FORMATS[name] for name, _ in _TYPES.values()), 2))
_POINTER = 64
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__"}

_CODE = Template("""
#if $condition
template <> struct accy_element<$type> { enum { accy_code = $code }; };
#endif""")
_PROBE = Template("""

template <class accy_T> struct accy_element { enum { accy_code = 1 }; };
$codes
template <class accy_T> struct accy_plain : accy_element<accy_T> {};
template <class accy_T> struct accy_plain<const volatile accy_T> : accy_element<accy_T> {};
template <class accy_T, size_t accy_N>
struct accy_plain<const volatile accy_T[accy_N]> : accy_plain<const volatile accy_T> {};
template <class accy_T> struct accy_parameter : accy_element<accy_T> {};
template <class accy_T> struct accy_parameter<accy_T *> {
    enum { accy_code = $pointer + accy_plain<const volatile accy_T>::accy_code };
};
struct accy_list { unsigned char accy_codes[$count]; };
template <class... accy_T> __device__ constexpr accy_list accy_describe(void (*)(accy_T...)) {
    return {{accy_parameter<accy_T>::accy_code...}};
}
__device__ accy_list accy_parameter_codes = accy_describe(static_cast<$function>(nullptr));
""")


def describe(
    kernel: PtxKernel, source: str, expression: str | None, compile: Callable[[str], str]
) -> tuple[PtxParam, ...]:
    """`expression` is how C++ names the kernel, if that is known. `compile` gives a text's PTX."""
    if not kernel.params:
        return ()
    declared = read_params(kernel, source) or [
        PtxParam(f"arg{i}", None) for i in range(len(kernel.params))
    ]
    names, pointers = [x.name for x in declared], [x.is_pointer for x in declared]
    codes = _codes(kernel, source, expression, compile) or [_POINTER * x for x in pointers]
    params = []
    for param, name, code in zip(kernel.params, names, codes, strict=True):
        is_pointer, format = code >= _POINTER, _FORMAT_OF_CODE.get(code % _POINTER)
        # PTX has the format of a number, but shows a `__half` only as a struct's bytes.
        if not is_pointer and not (format and format.is_narrow):
            format = param.format
        params.append(PtxParam(name, format, is_pointer))
    return tuple(params)


def _codes(
    kernel: PtxKernel, source: str, expression: str | None, compile: Callable[[str], str]
) -> list[int] | None:
    """None if the probe cannot name the kernel's type, as for a struct in an unnamed namespace."""
    if expression is None and kernel.entry.startswith("_Z"):
        function = f"void (*){_parameter_list(_demangled(kernel.entry))}"
    else:
        function = f"decltype(&{(expression or kernel.entry).lstrip('& ')})"
    codes = "".join(
        _CODE.substitute(condition=f"defined({macro})" if macro else 1, type=type, code=code)
        for code, (type, (_, macro)) in enumerate(_TYPES.items(), 2)
    )
    count = len(kernel.params)
    probe = _PROBE.substitute(codes=codes, pointer=_POINTER, count=count, function=function)
    try:
        found = _RESULT.search(compile(source.rstrip("\0") + probe))
    except AccyError:
        return None
    return [int(code) for code in found[1].split(",")] if found else None


def _demangled(symbol: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(symbol.encode(), None, None, None)
    text = ctypes.string_at(address).decode(errors="replace") if address else ""
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return text


def _parameter_list(signature: str) -> str:
    """The last pair of parentheses, with what they hold."""
    depth = 0
    for start in reversed(range(len(signature))):
        depth += (signature[start] == ")") - (signature[start] == "(")
        if not depth:
            return signature[start:]
    return ""


def read_params(kernel: PtxKernel, source: str, line: int | None = None) -> tuple[PtxParam, ...]:
    """The parameters as the source writes them, or none unless the definition is plainly written.

    Of several definitions with the kernel's name, the one nearest to `line` is taken.
    """
    code = _NOT_CODE.sub(lambda text: " " + "\n" * text[0].count("\n"), source)
    head = rf"\b{re.escape(kernel.name)}\s*(?:<[^(){{}};]*>\s*)?\(([^(){{}};]*)\)\s*\{{"
    found = list(re.finditer(head, code))
    if line is not None:
        found = sorted(found, key=lambda x: abs(code.count("\n", 0, x.start()) + 1 - line))[:1]
    if len(found) != 1:
        return ()
    text = found[0][1]
    while (shorter := re.sub(r"<[^<>]*>", "", text)) != text:
        text = shorter
    params = tuple(map(_param, text.split(",")))
    names = {param.name for param in params} - {""}
    return params if len(names) == len(params) == len(kernel.params) else ()


def _param(declaration: str) -> PtxParam:
    found = re.fullmatch(r"(.*[\s*&])(\w+)\s*(\[[^=]*)?(=.*)?", declaration.strip(), re.S)
    if not found:
        return PtxParam("", None)
    depth = found[1].count("*") + bool(found[3])
    words = [x for x in re.findall(r"\w+", found[1]) if x not in _QUALIFIERS]
    name, _ = _TYPES.get(" ".join(words).replace("unsigned int", "unsigned"), ("", ""))
    return PtxParam(found[2], FORMATS.get(name) if depth < 2 else None, depth > 0)
