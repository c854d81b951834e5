"""The last three stages, for a kernel that is not part of a plan."""

from __future__ import annotations

from accy.backends import Backend, Code
from accy.expand import expand
from accy.host.float_mode import in_default_mode
from accy.ir import Dim3, Kernel, Target
from accy.passes.freedoms import spend
from accy.tracing.lengths import pass_lengths


class _FixedBlockKernel(Kernel):
    @property
    def required_block(self) -> Dim3 | None:
        return self.block


@in_default_mode
def lower(kernel: Kernel, target: Target, backend: Backend) -> Code:
    expanded = expand(spend(kernel, target), target, backend.is_native)
    return emit(expanded, target, backend, kernel.required_block)


def emit(expanded: Kernel, target: Target, backend: Backend, block: Dim3 | None = None) -> Code:
    """With a `block`, the code may rely on being launched with that block and no other."""
    kernel = pass_lengths(expanded)
    if block:
        kernel = _FixedBlockKernel(
            kernel.name, kernel.body, kernel.math, kernel.param_names, kernel.grid, block
        )
    text, (entry,) = backend.emit([kernel], target)
    return Code(kernel, target, backend.language, text, entry, expanded.measured)
