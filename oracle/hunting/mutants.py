"""Mutants that nobody chose: every small change to an expression of the passes and schedules."""

from __future__ import annotations

import ast
import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from oracle.hunting import sources

_OPERATORS: Mapping[type[ast.AST], type[ast.AST]] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.Div: ast.Mult,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.And: ast.Or,
    ast.Or: ast.And,
}
_PAIRS = ("min", "max"), ("any", "all")
_FUNCTIONS = {name: other for pair in _PAIRS for name, other in (pair, pair[::-1])}
_PRINTING = "__str__", "__repr__"
_REACHED = "_reached_mutants"


@dataclass(frozen=True)
class Mutant:
    """`new` for the expression `old`, the node at `position` in a walk over the file's tree."""

    path: Path
    position: int
    line: int = field(compare=False)
    old: str = field(compare=False)
    new: str

    def __str__(self) -> str:
        return f"{self.path.relative_to(sources.ROOT)}:{self.line}: {self.old}  ->  {self.new}"

    def applied(self) -> sources.Replacement:
        new = ast.parse(f"({self.new})", mode="eval").body
        return _with_changes(self.path, {self.position: lambda old: new})


def sample(count: int, seed: int) -> list[Mutant]:
    """Each mutant is as likely as any other. A larger sample starts with the smaller one."""
    every = [mutant for path in sources.FILES for mutant in _mutants(path)]
    random.Random(seed).shuffle(every)
    return every[:count]


@contextmanager
def watching(mutants: Sequence[Mutant]) -> Iterator[set[tuple[Path, int]]]:
    """A set that gains the path and position of each mutant whose expression is evaluated."""
    reached: set[tuple[Path, int]] = set()

    def noted(position: int, old: ast.expr) -> ast.expr:
        note = ast.parse(f"{_REACHED}({position})", mode="eval").body
        return ast.BoolOp(ast.Or(), [note, old])

    with ExitStack() as stack:
        for path in {mutant.path for mutant in mutants}:
            scope = sources.namespace(path)
            scope[_REACHED] = lambda position, path=path: reached.add((path, position))
            stack.callback(scope.pop, _REACHED)
            positions = (mutant.position for mutant in mutants if mutant.path == path)
            changes = {at: functools.partial(noted, at) for at in positions}
            stack.enter_context(_with_changes(path, changes))
        yield reached


def _with_changes(
    path: Path, changes: Mapping[int, Callable[[ast.expr], ast.expr]]
) -> sources.Replacement:
    tree = sources.parse(path)
    chosen = {node: changes[at] for at, node in enumerate(ast.walk(tree)) if at in changes}

    class Changer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            return chosen[node](node) if isinstance(node, ast.expr) and node in chosen else node

    Changer().visit(tree)
    return sources.replaced(path, tree)


@functools.cache
def _mutants(path: Path) -> list[Mutant]:
    tree = sources.parse(path)
    positions = {node: at for at, node in enumerate(ast.walk(tree))}
    return [
        Mutant(path, positions[old], old.lineno, ast.unparse(old), ast.unparse(new))
        for node in _in_functions(tree, is_inside=False)
        for old, new in _changes(node)
    ]


def _in_functions(node: ast.AST, *, is_inside: bool) -> Iterator[ast.AST]:
    """The nodes that run when a function does, but for assertions, errors and printing."""
    children: Sequence[ast.AST] = list(ast.iter_child_nodes(node))
    match node:
        case ast.Assert() | ast.Raise() | ast.JoinedStr() | ast.pattern():
            return
        case ast.FunctionDef(name=name, body=body):
            children, is_inside = [] if name in _PRINTING else body, True
        case ast.AnnAssign(value=value):
            children = [value] if value else []
    if is_inside:
        yield node
    for child in children:
        yield from _in_functions(child, is_inside=is_inside)


def _changes(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each expression to replace, which is `node` or its child, with its replacement."""
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) if type(op) in _OPERATORS:
            yield node, _but(node, op=_OPERATORS[type(op)]())
        case ast.Compare(ops=ops):
            for at, each in enumerate(ops):
                yield node, _but(node, ops=[*ops[:at], _OPERATORS[type(each)](), *ops[at + 1 :]])
        case ast.UnaryOp(operand=operand):
            yield node, operand
        case ast.Constant(value=bool(flag)):
            yield node, ast.Constant(not flag)
        case ast.Constant(value=int(number)):
            yield node, ast.Constant(number + 1)
        case ast.Call(func=ast.Name(id="ceil_div"), args=[a, b]):
            yield node, ast.BinOp(a, ast.FloorDiv(), b)
        case ast.Call(func=ast.Name(id="round_up"), args=[a, _]):
            yield node, a
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
            yield node, _but(node, func=ast.Name(_FUNCTIONS[name]))
        case ast.Call(func=ast.Name(id="minimum" | "maximum"), args=[a, _]):
            yield node, a
        case ast.If(test=test) | ast.IfExp(test=test):
            yield from ((test, ast.Constant(flag)) for flag in (True, False))
        case ast.Expr(value=ast.Call() as call):
            yield call, ast.Constant(None)


def _but(node: ast.expr, **fields: object) -> ast.expr:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
