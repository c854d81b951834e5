"""The symbols that the stand-in libraries export, and the entry point that each one means."""

from __future__ import annotations

import re
from collections.abc import Iterable

from fakegpu.driver.calls import ENTRIES, is_runtime

# A symbol keeps its signature for good, so these have one for each CUDA version that changed it.
_VERSIONS = {
    "cuCtxCreate_v3": 11_040,
    "cuCtxCreate_v4": 12_050,
    "cuCtxGetDevice_v2": 13_000,
    "cuCtxSynchronize_v2": 13_000,
    "cuStreamGetCtx_v2": 12_050,
}
_SYMBOL = re.compile(r"(?P<versioned>(?P<name>\w+?)(_v\d)?)(?P<per_thread>_ptds|_ptsz)?")
_USES_A_STREAM = re.compile(r"Memcpy|Memset|Async|Stream|Launch|EventRecord|EntryPoint")

# No CUDA function takes a float or more than fourteen words. So on x86-64 and AArch64, passing on
# that many words passes on the arguments of any of them.
_TRAMPOLINES = """
#define WORDS(w) w a, w b, w c, w d, w e, w f, w g, w h, w i, w j, w k, w l, w m, w n
void *accy_entry(void **slot, const char *symbol);
#define EXPORT(symbol) long symbol(WORDS(long)) { \\
    static void *slot; \\
    return ((long (*)(WORDS(long)))accy_entry(&slot, #symbol))(WORDS()); \\
}
"""


def meaning(symbol: str) -> tuple[str, int, bool]:
    """The entry point's name, its CUDA version, and whether stream 0 is the thread's own."""
    parts = _SYMBOL.fullmatch(symbol)
    assert parts
    return parts["name"], _VERSIONS.get(parts["versioned"], 0), bool(parts["per_thread"])


def driver_source() -> str:
    names = [name for name in ENTRIES if not is_runtime(name) and name != "cuGetProcAddress"]
    return _source([*_spellings([*names, *(f"{name}_v2" for name in names)]), *_VERSIONS])


def runtime_source() -> str:
    """It has every function of the runtime, so that one that it lacks fails only when called."""
    from cuda.bindings import runtime

    functions = (name for name, x in vars(runtime).items() if "function" in type(x).__name__)
    return _source(_spellings(filter(is_runtime, [*ENTRIES, *functions])))


def _spellings(names: Iterable[str]) -> list[str]:
    return [
        name + suffix
        for name in names
        for suffix in (("", "_ptds", "_ptsz") if _USES_A_STREAM.search(name) else ("",))
    ]


def _source(symbols: Iterable[str]) -> str:
    return _TRAMPOLINES + "".join(f"EXPORT({symbol})\n" for symbol in sorted(set(symbols)))
