"""Tile IR as text, in the words and layout of NVIDIA's disassembler."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from string import Formatter
from typing import Any

from accy.tile.nvidia import literals
from accy.tile.nvidia.instructions import (
    FORMS,
    Instruction,
    InstructionBlock,
    Module,
    TileType,
    Value,
    ValueType,
)


def print_module(module: Module) -> str:
    printer, lines = _Printer(), []
    for name, contents, align in module.globals:
        type = _type(TileType.of(contents.type.format, contents.type.shape))
        declared = f"{literals.symbol(name)} alignment = {align} {literals.contents(contents)}"
        lines.append(f"global  {declared} : {type}")
    params = printer.params(module.body.params)
    lines.append(f"entry {literals.symbol(module.name)}{params} {printer.block(module.body)}")
    return "".join(f"{line}\n" for line in lines)


def _braced(lines: Iterable[str]) -> str:
    return "{\n" + textwrap.indent("".join(f"{line}\n" for line in lines), "  ") + "}"


def _type(type: ValueType) -> str:
    if type is None:
        return "token"
    element = literals.format_name(type.format)
    extents = "".join(f"{extent}x" for extent in type.shape)
    return f"tile<{extents}{f'ptr<{element}>' if type.is_pointer else element}>"


def _types(values: Iterable[Value]) -> str:
    return ", ".join(_type(value.type) for value in values)


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}
        self._numbers = itertools.count()

    def name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = f"%{next(self._numbers)}"
        return self._names[value]

    def _defined(self, instruction: Instruction) -> str:
        """The results of a branch or loop share one name."""
        results = instruction.results
        if not instruction.blocks or len(results) == 1:
            return self.names(results)
        group = self.name(results[0])
        self._names.update({value: f"{group}#{i}" for i, value in enumerate(results)})
        return f"{group}:{len(results)}"

    def names(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def params(self, values: Iterable[Value]) -> str:
        return f"({', '.join(f'{self.name(value)}: {_type(value.type)}' for value in values)})"

    def block(self, block: InstructionBlock) -> str:
        *body, last = block.instructions
        is_implied = last.name in ("yield", "continue") and not last.operands
        return _braced(map(self._instruction, body if is_implied else block.instructions))

    def _instruction(self, instruction: Instruction) -> str:
        results = f"{self._defined(instruction)} = " if instruction.results else ""
        pieces = Formatter().parse(FORMS[instruction.name].text)
        text = "".join(
            plain + (self._field(name, instruction) if name else "") for plain, name, *_ in pieces
        )
        return f"{results}{instruction.name} {text}".rstrip()

    def _field(self, name: str, instruction: Instruction) -> str:
        operands, results, blocks = instruction.operands, instruction.results, instruction.blocks
        value: Any = instruction.attrs.get(name)
        match name:
            case "operands" | "0" | "indices":
                return self.names({"0": operands[:1], "indices": operands[1:]}.get(name, operands))
            case "types" | "t0":
                return _types(operands[:1] if name == "t0" else operands)
            case "result" | "r0":
                return _types(results[:1] if name == "r0" else results)
            case "token":
                return f" token={self.name(instruction.token)}" if instruction.token else ""
            case "rounding":
                return f"rounding<{value}>" if value not in (None, "nearest_even") else ""
            case "propagate_nan":
                return " propagate_nan" if value else ""
            case "reverse":
                return str(value).lower()
            case "order":
                return str(list(value))
            case "contents":
                return literals.contents(value)
            case "identity":
                return literals.attribute(value)
            case "symbol":
                return literals.symbol(value)
            case "message":
                return literals.string(value)
            case "hints":
                hints = ", ".join(f"{gpu} = {{latency = {n}}}" for gpu, n in value.items())
                return f" optimization_hints = <{hints}>" if hints else ""
            case "printed":
                listed = "".join(f", {self.name(each)}" for each in operands)
                typed = f" : {_types(operands)}" if operands else ""
                return listed + self._field("token", instruction) + typed
            case "handed":
                return f"{self.names(operands)} : {_types(operands)}" if operands else ""
            case "gives":
                return f" -> ({_types(results)})" if results else ""
            case "range":
                counter, bounds = blocks[0].params[0], map(self.name, operands)
                span = "{} in ({} to {}, step {})".format(self.name(counter), *bounds)
                return f"{'unsigned ' * instruction.attrs['unsigned']}{span} : {_types([counter])}"
            case "carries":
                carried = self._carried(blocks[0].params[1:], operands[3:])
                return f" {carried}{self._field('gives', instruction)}" if results else ""
            case "state":
                carried = self._carried(blocks[0].params, operands)
                return f"{carried} : {_types(operands)} -> {_types(results)}" if results else ""
            case "block_params":
                return self.params(blocks[0].params)
            case "blocks":
                return " else ".join(map(self.block, blocks))
            case _:
                return str(value)

    def _carried(self, params: Sequence[Value], initial: Sequence[Value]) -> str:
        pairs = zip(map(self.name, params), map(self.name, initial), strict=True)
        return f"iter_values({', '.join(map(' = '.join, pairs))})"
