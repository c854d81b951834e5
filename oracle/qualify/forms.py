"""Each instruction form as a kernel of its own, with operands to try it on."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from accy.backends.ptx.entries import read_entry
from accy.ir import WARP, Array, Format, Target, f8e4m3, f8e5m2, f32
from accy.ir.foreign import PtxKernel
from accy.runtime.device import Device
from fakegpu.emulator.decoder import FORMS, ROWS
from fakegpu.emulator.operands import format_of
from fakegpu.emulator.products import layout
from fakegpu.emulator.syntax import TYPE_BITS
from oracle.qualify import opcodes
from oracle.qualify.opcodes import types_in
from properties import values

_LANES = 2048
_ELEMENTS = {"tf32": f32, "e4m3x2": f8e4m3, "e5m2x2": f8e5m2}
_MOST_SHIFTED = 70
# An address has no value that two machines would share, and `set` combines as `setp` does.
_LEFT_OUT = re.compile(r"cvta|isspacep|set\..*\b(and|or|xor)\b")


@dataclass(frozen=True)
class Form:
    """`code` computes %d0, %d1... from %a0, %a1..., whose types are `results` and `operands`.

    `%own` is the address of eight bytes of the lane's own, and `slots` is shared memory.
    """

    opcode: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    code: str
    spans_warp: bool = False

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def kernel(self, target: Target) -> PtxKernel:
        """A block is a warp. A lane has a row of u64 in `out` and in `x`, one for each value."""
        lines = [
            ".reg .b32 %lane, %word; .reg .b64 %own, %row, %offset;",
            *(f".reg {_bank(type)} %d{i};" for i, type in enumerate(self.results)),
            *(f".reg {_bank(type)} %a{i};" for i, type in enumerate(self.operands)),
            "mov.u32 %lane, %tid.x; mov.u32 %word, %ctaid.x;",
            f"mad.lo.u32 %word, %word, {WARP}, %lane;",
            *_row("%own", "out", len(self.results)),
            *_row("%row", "x", len(self.operands)),
            *(_load(type, f"%a{i}", f"[%row+{8 * i}]") for i, type in enumerate(self.operands)),
            self.code,
            *(_store(type, f"%d{i}", f"[%own+{8 * i}]") for i, type in enumerate(self.results)),
        ]
        body = "".join(f"\t{line}\n" for line in lines)
        return read_entry(
            f".version 8.4\n.target {target.name}\n.address_size 64\n\n"
            f".shared .align 8 .b64 slots[{WARP}];\n\n"
            f".visible .entry form(.param .u64 out, .param .u64 x)\n{{\n{body}\tret;\n}}\n"
        )

    def run(self, device: Device, operands: Array) -> Array:
        """A row of results for each row of operands, all as their bits."""
        out = np.zeros((len(operands), len(self.results)), np.uint64)
        text = self.kernel(device.target).text
        device.run(text, grid=len(out) // WARP, block=WARP, args=[out, operands])
        return out


def _bank(type: str) -> str:
    return ".pred" if type == "pred" else f".b{max(TYPE_BITS[type], 16)}"


def _row(register: str, param: str, count: int) -> list[str]:
    return [
        f"ld.param.u64 {register}, [{param}]; mul.wide.u32 %offset, %word, {8 * count};",
        f"add.u64 {register}, {register}, %offset;",
    ]


def _load(type: str, register: str, address: str) -> str:
    if type == "pred":
        return f"ld.u32 %word, {address}; setp.ne.u32 {register}, %word, 0;"
    return f"ld.b{TYPE_BITS[type]} {register}, {address};"


def _store(type: str, register: str, address: str) -> str:
    if type == "pred":
        return f"selp.u32 %word, 1, 0, {register}; st.u32 {address}, %word;"
    return f"st.b{TYPE_BITS[type]} {address}, {register};"


def _registers(letter: str, start: int, count: int) -> str:
    return ", ".join(f"%{letter}{start + i}" for i in range(count))


def _plain(opcode: str, result: str, *operands: str) -> Form:
    return Form(opcode, (result,), operands, f"{opcode} %d0, {_registers('a', 0, len(operands))};")


def _comparison(opcode: str) -> Form:
    is_combined = bool({"and", "or", "xor"} & set(opcode.split(".")))
    (type,) = types_in(opcode)
    operands = type, type, *["pred"] * is_combined
    if type in ("f16", "bf16"):  # which have no second result
        return _plain(opcode, "pred", *operands)
    code = f"{opcode} %d0|%d1, {_registers('a', 0, len(operands))};"
    return Form(opcode, ("pred", "pred"), operands, code)


def _atomic(opcode: str) -> Form:
    """The last result is what memory holds afterwards, and the first operand what it held."""
    (type,), words = types_in(opcode), opcode.split(".")
    count, is_red, bits = 1 + ("cas" in words), words[0] == "red", TYPE_BITS[type]
    space, address, setup = "", "%own", ""
    if "shared" in words:
        space, address = ".shared", "%row"
        setup = "mov.u64 %row, slots; mad.wide.u32 %row, %lane, 8, %row; "
    elif "global" in words:
        space, address, setup = ".global", "%row", "cvta.to.global.u64 %row, %own; "
    code = (
        f"{setup}st{space}.b{bits} [{address}], %a0; "
        f"{opcode} {'' if is_red else '%d0, '}[{address}], {_registers('a', 1, count)}; "
        f"ld{space}.b{bits} %d{1 - is_red}, [{address}];"
    )
    return Form(opcode, (type,) * (2 - is_red), (type,) * (1 + count), code)


def _shuffle(opcode: str) -> Form | None:
    if ".sync" not in opcode:
        return None
    # The mask of segments, and the clamp, are the only fields of the last operand.
    code = f"and.b32 %a2, %a2, 0x1f1f; {opcode} %d0|%d1, %a0, %a1, %a2, -1;"
    return Form(opcode, ("b32", "pred"), ("b32",) * 3, code, spans_warp=True)


def _across_warp(opcode: str, result: str, operand: str) -> Form:
    return Form(opcode, (result,), (operand,), f"{opcode} %d0, %a0, -1;", spans_warp=True)


# These three rows take their types after their operands.
def _vote(opcode: str) -> Form | None:
    type = "b32" if "ballot" in opcode else "pred"
    return _across_warp(f"{opcode}.{type}", type, "pred") if ".sync" in opcode else None


def _match(opcode: str) -> Form:
    return _across_warp(f"{opcode}.b32", "b32", "b32")


def _reduction(opcode: str) -> Form:
    type = "s32" if opcode.endswith(("add", "min", "max")) else "b32"
    return _across_warp(f"{opcode}.{type}", type, type)


def _product(opcode: str) -> Form | None:
    to, a, b, c, *strays = types_in(opcode)
    shape = next(word for word in opcode.split(".") if word.startswith(("m8n", "m16n")))
    if strays or (shape, a) == ("m8n8k4", "f16"):  # Volta's, which later GPUs only imitate
        return None
    d, *sources = (
        _fragment(operand, type, shape) for operand, type in zip("cabc", (to, a, b, c), strict=True)
    )
    starts = itertools.accumulate(map(len, sources), initial=0)
    lists = [_registers("a", at, len(each)) for at, each in zip(starts, sources, strict=False)]
    vectors = ("{" + each + "}" for each in (_registers("d", 0, len(d)), *lists))
    code = f"{opcode} {', '.join(vectors)};"
    return Form(opcode, d, sum(sources, ()), code, spans_warp=True)


def _fragment(operand: str, type: str, shape: str) -> tuple[str, ...]:
    """The type of each register."""
    if type in ("f16", "bf16"):
        word = f"{type}x2"
    else:
        word = type if TYPE_BITS.get(type, 0) >= 32 else "b32"
    return (word,) * layout(operand, type, shape, is_wmma=False).registers


_TEMPLATES: dict[str, Callable[[str], Form | None]] = {
    "setp": _comparison,
    "atom": _atomic,
    "red": _atomic,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduction,
    "mma": _product,
}


@functools.cache
def all_forms() -> Mapping[str, Form]:
    forms = [
        _plain(opcode, meaning.result, *meaning.operands)
        for opcode, meaning in opcodes.lanewise().items()
        if not _LEFT_OUT.match(opcode)
    ]
    for name, template in _TEMPLATES.items():
        forms += filter(None, map(template, opcodes.others(name)))
    # A value must fit its u64.
    return {form.opcode: form for form in forms if "b128" not in form.opcode}


def left_to_suites() -> list[str]:
    """The emulator's instructions that move data or control, and have no form here."""
    return sorted({*ROWS, *FORMS} - {form.name for form in all_forms().values()})


def element_format(type: str) -> Format:
    """Of the one or two numbers in a value of a PTX type."""
    return _ELEMENTS.get(type) or format_of(type.removesuffix("x2"))


def elements(type: str, bits: Array) -> Array:
    """A row of the numbers in each value."""
    format = element_format(type)
    count = max(TYPE_BITS[type] // (8 * format.nbytes), 1)
    return np.ascontiguousarray(bits).view(format.dtype).reshape(len(bits), -1)[:, :count]


def operands_for(form: Form, seed: int) -> Array:
    """The same for all forms with the same types. Any first few warps are a fair sample."""
    return _operands(form.operands, form.name == "mma", seed)


@functools.lru_cache(maxsize=64)
def _operands(types: tuple[str, ...], is_summed: bool, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    table = np.zeros((_LANES, len(types)), np.uint64)
    for position, type in enumerate(types):
        column = np.zeros(_LANES, np.uint64)
        for numbers in elements(type, column).T:
            numbers[:] = (_terms if is_summed else _numbers)(rng, element_format(type))
        table[:, position] = column
    return table


def _numbers(rng: np.random.Generator, format: Format) -> Array:
    specials = values.specials(format)
    numbers = values.mixed(rng, format, _LANES)
    if format.bits == 1:  # so that votes meet warps that agree
        numbers[WARP : 2 * WARP], numbers[2 * WARP : 3 * WARP] = False, True
        return numbers
    if not format.is_float:
        is_small = rng.random(_LANES) < 1 / 3
        numbers[is_small] = rng.integers(_MOST_SHIFTED, size=is_small.sum())
    numbers[:WARP] = rng.permutation(np.resize(specials, WARP))
    numbers[_LANES // 2 :] = rng.choice(specials, _LANES // 2)
    return numbers


def _terms(rng: np.random.Generator, format: Format) -> Array:
    """One NaN would spoil a whole sum, so only the last warps have any."""
    recipes = values.ordinary, values.full_precision, values.tiny, values.mixed
    return np.concatenate([recipe(rng, format, _LANES // len(recipes)) for recipe in recipes])
