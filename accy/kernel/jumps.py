"""Finding a Python `return`, `break` or `continue` that was meant for some threads only.

`with k.when(i >= n): return` would end the tracing for every thread, and so drop the rest of the
kernel in silence. A context manager cannot see how its block ended, so this reads the source.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re

from accy.ir import AccyError, Source

_OUR_BLOCK = re.compile(r"(\w+\.)*(when|loop)\(")


def refuse_jump(source: Source | None) -> None:
    """Refuse the `with` statement at `source` if its block ends in a jump."""
    jump = source and _jumps("".join(linecache.getlines(source.file))).get(source.line)
    if source and jump:
        raise AccyError(
            "traced_jump",
            f"Python's {type(jump).__name__.lower()} would leave for every thread, while "
            "the kernel is traced. Put what follows in k.when(~condition), or use k.while_loop.",
            Source(source.file, jump.lineno),
        )


@functools.lru_cache(maxsize=32)
def _jumps(text: str) -> dict[int, ast.stmt]:
    try:
        module = ast.parse(text)
    except SyntaxError:  # the code was compiled from a page, or the file has changed since
        return {}
    return {
        node.items[0].context_expr.lineno: node.body[-1]
        for node in ast.walk(module)
        if isinstance(node, ast.With)
        and _OUR_BLOCK.match(ast.unparse(node.items[0]))
        and isinstance(node.body[-1], ast.Return | ast.Break | ast.Continue)
    }
