"""The last two stages, which every kernel goes through: expand, then emit."""

from __future__ import annotations

from accy.backends import Backend, Code
from accy.expand import expand
from accy.ir import Kernel, Target


def lower(kernel: Kernel, target: Target, backend: Backend) -> Code:
    expanded = expand(kernel, target, backend.is_native)
    text, (entry,) = backend.emit([expanded], target)
    return Code(expanded, target, backend.language, text, entry)
