"""A module's `main` as a graph of its own ops, so that a part can be run as it was written."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from accy.host.extras import require_extra
from accy.interop.stablehlo.reading import from_stablehlo
from accy.interop.stablehlo.writing.text import types_of
from accy.ir import AccyError, Array, Op, Program, Region, Var
from accy.ir.nodes import Attrs

# A string, which is matched only to be passed over, or the name of a value.
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|%[\w$.-]+(?:#\d+)?')


@dataclass(frozen=True)
class Outline:
    """Each op of `graph` has its StableHLO name, but for a `constant`, and holds its own text.

    An op's operands include the values that its regions capture. `rest` is the rest of the module.
    """

    graph: Program
    rest: str

    @staticmethod
    def of(program: Program) -> Outline | None:
        """That of the program's `original`, if it has one without tuples, and JAX is installed."""
        if not program.original:
            return None
        try:
            body, rest = _read(program.original)
        except AccyError:
            return None
        return Outline(Program.of(program.name, body, program.math), rest)

    def program(self, part: Program) -> Program:
        """Import `part`, a graph of this one's ops. The result has its own `original`."""
        text = f"{self.rest}{_main(part.body)}"
        imported = from_stablehlo(text, math=self.graph.math)
        return replace(imported, name=self.graph.name).with_original(imported.original)

    def values(
        self,
        inputs: Sequence[Array],
        evaluate: Callable[[Program, Sequence[Array]], Mapping[Var, Array]],
    ) -> dict[Var, Array]:
        """All values of `graph`. `evaluate` gives all those of an ordinary program."""
        body = self.graph.body
        every = (*body.params, *(var for op in body.ops for var in op.results))
        program = self.program(Program.of("values", replace(body, yields=every)))
        found = evaluate(program, inputs)
        return {own: found[var] for own, var in zip(every, program.body.yields, strict=True)}


def _read(text: str) -> tuple[Region, str]:
    require_extra("jax", "reading StableHLO")
    from jaxlib.mlir import ir

    from accy.interop.stablehlo.reading.mlir import parse, tensor_type

    module = parse(text, "<original>")
    main = ir.SymbolTable(module.operation)["main"].operation
    block, state = main.regions[0].blocks[0], ir.AsmState(main)
    values: dict[str, Var] = {}

    def define(defined: Sequence[ir.Value]) -> dict[str, Var]:
        new = {x.get_name(state): Var(tensor_type(x.type)) for x in defined}
        values.update(new)
        return new

    def read(op: ir.Operation) -> Op:
        op.print(state, file := io.StringIO())
        own = file.getvalue()
        used = {token: values[token] for token in _TOKEN.findall(own) if token in values}
        made = define(op.results)
        name = "constant" if op.name == "stablehlo.constant" else op.name
        attrs = Attrs(text=own, operands=tuple(used), results=tuple(made))
        return Op(name, tuple(used.values()), tuple(made.values()), attrs)

    params = tuple(define(block.arguments).values())
    *ops, last = (each.operation for each in block)
    body = tuple(map(read, ops))
    yields = tuple(values[x.get_name(state)] for x in last.operands)
    rest = "".join(f"{op}\n" for op in module.body if op.operation != main)
    return Region(params, body, yields), rest


def _main(body: Region) -> str:
    names = {var: f"%arg{at}" for at, var in enumerate(body.params)}
    params = ", ".join(f"{name}: {types_of([var])}" for var, name in names.items())
    lines = []
    for at, op in enumerate(body.ops):
        operands = dict(zip(op.attrs["operands"], map(names.__getitem__, op.operands), strict=True))
        lines.append(_renamed(op.attrs["text"], operands, f"%v{at}_"))
        results = (f"%v{at}_{name[1:]}" for name in op.attrs["results"])
        names.update(zip(op.results, results, strict=True))
    returned, types = ", ".join(map(names.__getitem__, body.yields)), types_of(body.yields)
    head = f"func.func @main({params}) -> ({types}) {{"
    return "\n".join([head, *lines, f"return {returned} : {types}", "}\n"])


def _renamed(text: str, operands: dict[str, str], prefix: str) -> str:
    """The names that the op defines get `prefix`, so that they meet no other op's."""

    def rename(match: re.Match[str]) -> str:
        token = match[0]
        return token if token.startswith('"') else operands.get(token, prefix + token[1:])

    return _TOKEN.sub(rename, text)
