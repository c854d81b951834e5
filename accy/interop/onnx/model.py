"""Building the protobuf of a program whose ops are ONNX's already."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from accy import limits
from accy.interop.onnx.native import LATER_OPS, OPSET, element_type
from accy.ir import Constant, Op, Program, Region, Var

_PROTOBUF_BYTES = 2**31 - 1
_SUBGRAPHS = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}


def model(program: Program) -> Any:
    from onnx import helper, numpy_helper

    ops = list(program.body.walk())
    size = sum(
        len(each.data) for each in {op.attrs["value"] for op in ops if op.name == "constant"}
    )
    limits.check("bytes of constants in an ONNX model", size, _PROTOBUF_BYTES)
    builder = _Builder()
    inputs = [builder.claim(port.name) for port in program.inputs]
    outputs = [builder.claim(port.name) for port in program.outputs]
    graph = builder.graph(_text(program.name) or "program", program.body, inputs, outputs)
    graph.initializer.extend(
        numpy_helper.from_array(np.array(value.array), name)
        for value, name in builder.initializers.items()
    )
    opset = max((LATER_OPS.get(op.name, OPSET) for op in ops), default=OPSET)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="accy")


class _Builder:
    """Names are unique across all subgraphs, and every constant is the main graph's."""

    def __init__(self) -> None:
        self.initializers: dict[Constant, str] = {}
        self._names: dict[Var, str] = {}
        self._taken = {""}  # which stands for an absent operand
        self._count = itertools.count()

    def claim(self, wanted: str) -> str:
        name = _text(wanted)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def graph(
        self, name: str, region: Region, inputs: Sequence[str], outputs: Sequence[str]
    ) -> Any:
        from onnx import helper

        self._names.update(zip(region.params, inputs, strict=True))
        # An output must come from a node of this graph, and one value may be several outputs.
        made = {var for op in region.ops if op.name != "constant" for var in op.results}
        pairs = list(zip(region.yields, outputs, strict=True))
        self._names.update((var, output) for var, output in pairs if var in made)
        nodes = [node for op in region.ops for node in self._nodes(op)]
        nodes += [
            helper.make_node("Identity", [self._names[var]], [output])
            for var, output in pairs
            if self._names[var] != output
        ]
        ports = _infos(inputs, region.params), _infos(outputs, region.yields)
        return helper.make_graph(nodes, name, *ports)

    def _fresh(self, vars: Iterable[Var]) -> list[str]:
        return [self.claim(f"v{next(self._count)}") for _ in vars]

    def _initializer(self, value: Constant) -> str:
        if value not in self.initializers:
            self.initializers[value] = self.claim(f"c{len(self.initializers)}")
        return self.initializers[value]

    def _nodes(self, op: Op) -> Iterator[Any]:
        from onnx import helper

        if op.name == "constant":
            self._names[op.result] = self._initializer(op.attrs["value"])
            return
        unnamed = [var for var in op.results if var not in self._names]
        self._names.update(zip(unnamed, self._fresh(unnamed), strict=True))
        bodies = {
            key: self.graph(key, body, self._fresh(body.params), self._fresh(body.yields))
            for key, body in zip(_SUBGRAPHS.get(op.name, ()), op.regions, strict=True)
        }
        operands, results = ([self._names[x] for x in xs] for xs in (op.operands, op.results))
        yield helper.make_node(op.name, operands, results, **op.attrs, **bodies)


def _infos(names: Sequence[str], vars: Sequence[Var]) -> list[Any]:
    from onnx.helper import make_tensor_value_info

    pairs = zip(names, vars, strict=True)
    return [make_tensor_value_info(name, element_type(x.format), x.shape) for name, x in pairs]


def _text(name: str) -> str:
    """Protobuf takes only valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()
