"""Finding a Python `return`, `break` or `continue` that was meant for some threads only.

`with k.when(i >= n): return` would end the tracing for every thread, and so drop the rest of the
kernel in silence. A context manager cannot see how its block ended, so this reads the source.
"""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator

from accy.ir import AccyError, Source

_OUR_BLOCK = re.compile(r"(\w+\.)*(when|loop)\(")


def refuse_jump(source: Source | None) -> None:
    """Refuse the `with` statement at `source` if a jump leaves its block."""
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
        item.context_expr.lineno: jump
        for node in ast.walk(module)
        if isinstance(node, ast.With)
        for item in node.items
        if _OUR_BLOCK.match(ast.unparse(item))
        for jump in _leaving(node, (ast.Return, ast.Break, ast.Continue))
    }


def _leaving(node: ast.AST, kinds: tuple[type[ast.stmt], ...]) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, kinds):
            yield child
        elif not isinstance(child, ast.FunctionDef):
            is_loop = isinstance(child, ast.For | ast.While)
            yield from _leaving(child, (ast.Return,) if is_loop else kinds)
