"""What a failure of one of IREE's tools means: something that IREE lacks, or a fault."""

from __future__ import annotations

import re

from accy.ir import AccyError
from oracle.child_process import ending
from oracle.executors.interface import SkipError

_MOST_SHOWN = 300
_MOST_WORDS = 8


def run_failure(status: int, output: str) -> AccyError:
    if code := re.search(r"\b([A-Z_]{5,}); (.*)", output):
        return AccyError(code[1], code[2][:_MOST_SHOWN])
    return AccyError("crash", f"{ending(status)} {output[:_MOST_SHOWN]}".strip())


def compile_failure(output: str) -> Exception:
    """The error's kind is the start of the first diagnostic, so unlike faults get unlike sites."""
    if missing := re.search(r"error: undefined symbol: (\w+)", output):
        return SkipError(f"IREE's embedded C library has no {missing[1]}")
    first = re.search(r"(?:error|ERROR): (.*)", output)
    if first is None:
        status = re.search(r"Error code: (\S+)", output)
        return AccyError("compiler_crash", f"iree-compile ended with {status and status[1]}")
    diagnostic = first[1]
    illegal = re.match(r"failed to legalize operation '((?:arith|chlo|math)\.\w+)'", diagnostic)
    if illegal and (narrow := re.search(r"f8E\w+", diagnostic)):
        return SkipError(f"IREE cannot lower {illegal[1]} for {narrow[0]}")
    words = re.findall(r"\b[A-Za-z_.]+\b", re.split(r": | loc\(|<|\(", diagnostic)[0])
    return AccyError(" ".join(words[:_MOST_WORDS]), diagnostic[:_MOST_SHOWN])
