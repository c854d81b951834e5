"""All the instruction forms, with operands to try each on."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping

import numpy as np

from accy.ir import TARGETS, WARP, Array, Format, f8e4m3, f8e5m2, f32
from fakegpu.emulator.instructions.mma import layout
from fakegpu.emulator.instructions.operands import format_of
from fakegpu.emulator.linking.architectures import first_sm
from fakegpu.emulator.linking.decoder import FORMS, ROWS
from fakegpu.emulator.parsing.syntax import TYPE_BITS
from oracle.qualify import opcodes
from oracle.qualify.asynchronous import asynchronous_forms
from oracle.qualify.form import Form, registers
from oracle.qualify.opcodes import types_in
from properties import values

_LANES = 2048
_ELEMENTS = {"tf32": f32, "e4m3x2": f8e4m3, "e5m2x2": f8e5m2}
_MOST_SHIFTED = 70
# One warp of an `mma` adds products of 2^-140, and far smaller ones, to a zero. The truncated sum
# shows which of those were lost, and so how low the tensor core aligns its terms.
_TINY_FACTORS = 2.0 ** np.array([-70, -70, -86, -87, -88, -89, -90])
_TINY_TERMS = {"bf16x2": _TINY_FACTORS, "tf32": _TINY_FACTORS, "f32": np.zeros(1)}
# An address has no value that two machines would share, and `set` combines as `setp` does.
_LEFT_OUT = re.compile(r"cvta|isspacep|set\..*\b(and|or|xor)\b")


def _plain(opcode: str, result: str, *operands: str) -> Form:
    return Form(opcode, (result,), operands, f"{opcode} %d0, {registers('a', 0, len(operands))};")


def _comparison(opcode: str) -> Form:
    is_combined = bool({"and", "or", "xor"} & set(opcode.split(".")))
    (type,) = types_in(opcode)
    operands = type, type, *["pred"] * is_combined
    if type in ("f16", "bf16"):  # which have no second result
        return _plain(opcode, "pred", *operands)
    code = f"{opcode} %d0|%d1, {registers('a', 0, len(operands))};"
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
        f"{opcode} {'' if is_red else '%d0, '}[{address}], {registers('a', 1, count)}; "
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
    to, a, b, c = types_in(opcode)
    shape = next(word for word in opcode.split(".") if word.startswith(("m8n", "m16n")))
    if (shape, a) == ("m8n8k4", "f16"):  # Volta's, which later GPUs only imitate
        return None
    d, *sources = (
        _fragment(operand, type, shape) for operand, type in zip("cabc", (to, a, b, c), strict=True)
    )
    starts = itertools.accumulate(map(len, sources), initial=0)
    lists = [registers("a", at, len(each)) for at, each in zip(starts, sources, strict=False)]
    vectors = ("{" + each + "}" for each in (registers("d", 0, len(d)), *lists))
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
    forms += asynchronous_forms()
    # A value must fit its u64, and some target must have the form.
    return {
        form.opcode: form
        for form in forms
        if "b128" not in form.opcode and any(map(form.exists_on, TARGETS.values()))
    }


def left_to_suites() -> list[str]:
    """The emulator's instructions that move data or control, and have no form here."""
    compared = {form.name for form in all_forms().values() if not form.declarations}
    # Beside its own instruction, an asynchronous form runs the fences and waits that it needs.
    code = " ".join(form.code for form in all_forms().values() if form.declarations)
    compared.update(name for name in ROWS if name in code and ("." in name or first_sm(name)))
    return sorted({*ROWS, *FORMS} - compared)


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
    return _operands(form.operands, form.name in ("mma", "wgmma"), seed)


@functools.lru_cache(maxsize=64)
def _operands(types: tuple[str, ...], is_summed: bool, seed: int) -> Array:
    rng = np.random.default_rng(seed)
    table = np.zeros((_LANES, len(types)), np.uint64)
    for position, type in enumerate(types):
        column = np.zeros(_LANES, np.uint64)
        for numbers in elements(type, column).T:
            numbers[:] = (_terms if is_summed else _numbers)(rng, element_format(type))
            if is_summed and type in _TINY_TERMS:
                signs = rng.choice([1, -1], WARP)
                numbers[2 * WARP : 3 * WARP] = signs * rng.choice(_TINY_TERMS[type], WARP)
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
