"""The last three stages, for a kernel that is not part of a plan."""

from __future__ import annotations

from accy.backends import Backend, Code
from accy.expand import expand
from accy.ir import Kernel, Target
from accy.passes.freedoms import spend
from accy.tracing.lengths import pass_lengths


def lower(kernel: Kernel, target: Target, backend: Backend) -> Code:
    return emit(expand(spend(kernel, target), target, backend.is_native), target, backend)


def emit(expanded: Kernel, target: Target, backend: Backend) -> Code:
    kernel = pass_lengths(expanded)
    text, (entry,) = backend.emit([kernel], target)
    return Code(kernel, target, backend.language, text, entry, expanded.measured)
