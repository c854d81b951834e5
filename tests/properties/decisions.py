"""The gaps in the coverage of accy/passes and accy/schedules.

coverage.py finds the lines and the branches that did not run. It does not see decisions within a
line, so those get probes: conditional expressions, the filters of comprehensions, each `<`, `<=`,
`>` and `>=`, and each `min` or `max` of several arguments.
"""

import ast
import builtins
import json
import operator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import coverage

from oracle.hunting import sources

ORDERS = {"Lt": operator.lt, "LtE": operator.le, "Gt": operator.gt, "GtE": operator.ge}


class Gap(NamedTuple):
    function: str
    what: str
    line: int

    def __str__(self):
        return f"{self.function}, line {self.line}: {self.what}"


class Probes(ast.NodeTransformer):
    """`unseen` has, for each decision, a gap for each outcome that it has not had."""

    def __init__(self):
        self.unseen = []
        self.scope = []

    def instrumented(self, path):
        self.module = module_of(path)
        return self.visit(sources.parse(path))

    def truth(self, number, value):
        self.unseen[number].pop(bool(value), None)
        return value

    def order(self, number, orders, *operands):
        for link, (order, pair) in enumerate(zip(orders, pairwise(operands), strict=True)):
            result = ORDERS[order](*pair)
            if not isinstance(result, bool):  # it is the kernel that decides
                self.unseen[number + link].clear()
            elif not self.truth(number + link, result):
                break
        return result

    def extreme(self, number, choose, *operands):
        result = choose(*operands)
        if operands.count(result) == 1:
            self.unseen[number].pop(operands.index(result), None)
        return result

    def add(self, node, outcomes):
        function = f"{self.module}:{'.'.join(self.scope)}"
        self.unseen.append(
            {key: Gap(function, what, node.lineno) for key, what in outcomes.items()}
        )
        return len(self.unseen) - 1

    def add_test(self, node, text):
        return self.add(node, {side: f"`{text}` is never {side}" for side in (True, False)})

    def call(self, node, method, number, *args):
        function = ast.Attribute(ast.Name("_probes", ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Constant(number), *args], []), node)

    def probed(self, test):
        if is_order(test):
            return self.visit(test)
        return self.call(test, "truth", self.add_test(test, ast.unparse(test)), self.visit(test))

    def visit_FunctionDef(self, node):
        self.scope.append(node.name)
        self.generic_visit(node)
        self.scope.pop()
        return node

    def visit_ClassDef(self, node):
        return self.visit_FunctionDef(node)

    def visit_Assert(self, node):
        return node

    def visit_IfExp(self, node):
        node.test = self.probed(node.test)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        return node

    def visit_comprehension(self, node):
        node.iter, node.ifs = self.visit(node.iter), list(map(self.probed, node.ifs))
        return node

    def visit_Compare(self, node):
        if not is_order(node):
            return self.generic_visit(node)
        operands = [node.left, *node.comparators]
        links = zip(node.ops, pairwise(operands), strict=True)
        texts = [ast.unparse(ast.Compare(a, [op], [b])) for op, (a, b) in links]
        first, *_ = [self.add_test(node, text) for text in texts]
        orders = ast.Constant(tuple(type(op).__name__ for op in node.ops))
        return self.call(node, "order", first, orders, *map(self.visit, operands))

    def visit_Call(self, node):
        name = getattr(node.func, "id", "")
        is_plain = not node.keywords and not any(isinstance(x, ast.Starred) for x in node.args)
        if name not in ("min", "max") or len(node.args) < 2 or not is_plain:
            return self.generic_visit(node)
        outcomes = [f"`{ast.unparse(x)}` never decides its {name}" for x in node.args]
        number = self.add(node, dict(enumerate(outcomes)))
        return self.call(node, "extreme", number, node.func, *map(self.visit, node.args))


def is_order(node):
    return isinstance(node, ast.Compare) and all(type(op).__name__ in ORDERS for op in node.ops)


def module_of(path):
    return ".".join(path.relative_to(sources.ROOT).with_suffix("").parts)


@contextmanager
def measuring(folder):
    """Gives a list, which has the gaps once the block ends. A report is left in `folder`."""
    probes, gaps, report = Probes(), [], folder / "coverage.json"
    files = list(map(str, sources.FILES))
    meter = coverage.Coverage(data_file=None, branch=True, config_file=False, include=files)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(builtins, "_probes", probes, create=True))
        for path in sources.FILES:
            stack.enter_context(sources.replaced(path, probes.instrumented(path)))
        with meter.collect():
            yield gaps
    meter.json_report(files, outfile=str(report))
    measured = json.loads(report.read_text())["files"]
    for name, file in measured.items():
        gaps += branch_gaps(next(path for path in sources.FILES if path.match(name)), file)
    gaps += [gap for outcomes in probes.unseen for gap in outcomes.values()]


def branch_gaps(path, file):
    text = ["", *map(str.strip, path.read_text().splitlines())]
    for name, region in file["functions"].items():
        if not name:  # these lines ran as the module was imported
            continue
        function, missing = f"{module_of(path)}:{name}", region["missing_lines"]
        yield from (Gap(function, f"`{text[line]}` never runs", line) for line in missing)
        for start, end in region["missing_branches"]:
            if start not in missing and end not in missing:
                to = f"`{text[end]}`" if end > 0 else "the end"
                yield Gap(function, f"`{text[start]}` never leads to {to}", start)
