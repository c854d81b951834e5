"""accy as a back end of `torch.compile`, which finds `backend` through an entry point.

AOTAutograd gives a forward and a backward graph of ATen ops that write to none of their inputs.
It then copies into the inputs that the function changed, such as batch norm's statistics.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd

from accy.interop.pytorch.backend.graphs import Graph, Options
from accy.ir import AccyError, as_freedoms


def backend(
    module: Any,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    chosen = _options(options or {}, mode)
    compiled: Callable[..., Any] = aot_autograd(fw_compiler=lambda graph, _: Graph(graph, chosen))(
        module, examples
    )
    return compiled


def _options(given: Mapping[str, Any], mode: str | None) -> Options:
    if mode is not None:
        raise AccyError("bad_usage", f"accy has no mode {mode!r}. Leave it out, or pass options=.")
    if unknown := sorted(given.keys() - {"math", "fallback"}):
        raise AccyError("bad_usage", f"accy has no option {unknown[0]!r}. Use math or fallback.")
    if not isinstance(fallback := given.get("fallback", True), bool):
        raise AccyError("bad_usage", f"the option fallback is {fallback!r}, but must be a bool")
    return Options(as_freedoms(given.get("math", "strict")), fallback)
