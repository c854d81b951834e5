"""Rewrite the integer instructions that ptxas 13.0 would miscompile.

A driver compiles PTX with its own ptxas, so the text must be right under old ones too. Each fault
is a wrong fold, which needs the optimiser to know something of a value. So the value is hidden by
combining it with a zero that is read from constant memory, where the host might have changed it.
No rewrite changes a result: an imprecise analysis costs an instruction at worst.

Numbers such as m003 name reproducers in https://github.com/SemiAnalysisAI/FuzzX. They are
described in docs/devices.md.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from accy.backends.ptx.symbols import identifier
from accy.backends.ptx.writer import Instruction, Writer
from accy.ir import reachable

_ZEROS = identifier("zeros", "opaque")
_DECLARATION = f".const .align 8 .b64 {_ZEROS}[2] = {{0, 0}};"
# The offsets of two zeros. With only one, hiding a value twice would cancel out.
_FOR_OPERANDS, _FOR_RESULTS = 0, 8
_REGISTER = re.compile(r"%(?:p|h|r|rd)\d+")
_NUMBER = re.compile(r"-?\d+|0x[0-9A-F]+")
_INTEGER_TYPES = frozenset(f"{kind}{bits}" for kind in "bsu" for bits in (32, 64))
_ORDERED_TESTS = ("setp.lt.", "setp.le.", "setp.gt.", "setp.ge.")
_MINUS_ONE, _LEAST, _GREATEST, _FLOAT_ONE = 0xFFFFFFFF, 0x80000000, 0x7FFFFFFF, 0x3F800000
# Instructions with results of which the optimiser knows nothing.
_READS = frozenset({"ld", "ldmatrix", "atom", "shfl", "vote", "mma"})
_COPY = frozenset({"mov", "cvt"})
# Instructions that give an operand back unchanged, if the other operands allow it.
_MAY_COPY = _COPY | {"selp", "add", "sub", "mul", "and", "or", "xor", "shl", "shr"}


class _Dataflow:
    """What the optimiser could learn about each register of one kernel."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.definitions: dict[str, list[Instruction]] = defaultdict(list)
        self._users: dict[str, list[Instruction]] = defaultdict(list)
        for each in instructions:
            for register in _results(each):
                self.definitions[register].append(each)
            for register in _REGISTER.findall(" ".join(each.operands[1:])):
                self._users[register].append(each)
        merged = {register for register, each in self.definitions.items() if len(each) > 1}
        self._inputs = self._defined_by(_is_input)
        counters = merged & self._defined_by(lambda each: each.name == "add")
        self._varying = self._reached(self._inputs | counters)
        self._unknown = self._varying | self._reached(merged)
        self._negations = self._reached(self._defined_by(self._negates), _MAY_COPY)
        selected = self._defined_by(lambda each: each.name == "selp")
        self._masks = self._reached(merged | selected, _MAY_COPY | {"neg", "not"})
        self._extremes = {
            kind: self._reached(self._defined_by(partial(self._is_extreme, kind)), _COPY)
            for kind in "su"
        }
        self._numbers = self._number_values()
        self._signed_pairs = {
            self._pair(*each.operands[1:])
            for each in instructions
            if each.name == "setp" and _ordering(each) == "s"
        }

    def literal(self, x: str) -> int | None:
        """The number that `x` is, or that is moved to it."""
        match self.definitions.get(x):
            case [Instruction(name="mov", operands=(_, source))]:
                x = source
        return int(x, 0) if _NUMBER.fullmatch(x) else None

    def may_be(self, x: str, *words: int) -> bool:
        """Whether `x` is a constant expression that may have one of `words` as either half."""
        number = self.literal(x)
        if number is None:
            return x not in self._unknown
        halves = (number, number >> 32) if x.startswith("%rd") else (number,)
        return any(half % 2**32 in words for half in halves)

    def may_become_constant(self, x: str) -> bool:
        """Whether `x` is computed from constants, perhaps through branches and loops."""
        return x not in self._varying and self.literal(x) is None

    def may_have_known_bits(self, x: str) -> bool:
        return x not in self._inputs

    def may_be_negation(self, x: str) -> bool:
        return x in self._negations

    def may_be_mask(self, x: str) -> bool:
        """Whether `x` may be all ones or zero, according to a predicate."""
        return x in self._masks

    def is_chained(self, each: Instruction) -> bool:
        """Whether a minimum takes or feeds another minimum, or a maximum another maximum."""
        result, *operands = each.operands
        users = (user for x in self._reached([result], _COPY) for user in self._users.get(x, ()))
        makers = (maker for x in operands for maker in self.definitions.get(x, ()))
        is_merged = any(len(self.definitions.get(x, ())) > 1 for x in operands)
        return is_merged or any(other.name == each.name for other in (*users, *makers))

    def selects(self, test: Instruction, x: str) -> bool:
        users = self._users.get(test.operands[0], ())
        return any(user.name == "selp" and x in user.operands for user in users)

    def is_mixed(self, x: str, user: Instruction) -> bool:
        """Whether `x` is a minimum or a maximum by the other order than that of `user`."""
        return x in self._extremes["u" if _ordering(user) == "s" else "s"]

    def are_compared_signed(self, a: str, b: str) -> bool:
        return self._pair(a, b) in self._signed_pairs

    def _pair(self, a: str, b: str) -> frozenset[str]:
        """All constants count as one, since `x < 5` is also `x <= 4`."""
        return frozenset(self._numbers.get(x, x) if x in self._unknown else "" for x in (a, b))

    def _number_values(self) -> dict[str, str]:
        """For each register, the first that is computed in the same way, whatever the types."""
        numbers: dict[str, str] = {}
        firsts: dict[tuple[str, ...], str] = {}
        for register, (each, *others) in self.definitions.items():
            if not others:
                key = each.name, *(numbers.get(x, x) for x in each.operands[1:])
                numbers[register] = firsts.setdefault(key, register)
        return numbers

    def _is_extreme(self, kind: str, each: Instruction) -> bool:
        """A selection by a comparison of what it selects is a minimum or a maximum too."""
        if each.name != "selp":
            return each.name != "setp" and _ordering(each) == kind
        *choices, predicate = each.operands[1:]
        return any(
            _ordering(test) == kind and not set(choices).isdisjoint(test.operands)
            for test in self.definitions.get(predicate, ())
        )

    def _negates(self, each: Instruction) -> bool:
        if each.type not in _INTEGER_TYPES:
            return False
        if each.name == "mul":
            return any(self.may_be(x, _MINUS_ONE) for x in each.operands[1:])
        if each.name != "sub":
            return False
        # A plain negation is hidden where it is made, but `(a - b) - a` is one too.
        first, second = map(self.literal, each.operands[1:])
        return first != 0 and second is None

    def _defined_by(self, test: Callable[[Instruction], bool]) -> set[str]:
        return {register for register, each in self.definitions.items() if any(map(test, each))}

    def _reached(self, starts: Iterable[str], through: frozenset[str] | None = None) -> set[str]:
        """`starts`, and the registers that are computed from them."""

        def computed_from(register: str) -> list[str]:
            users = (x for x in self._users.get(register, ()) if not through or x.name in through)
            return [result for user in users for result in _results(user)]

        return reachable(starts, computed_from)


def _results(each: Instruction) -> list[str]:
    is_assignment = len(each.operands) > 1 and not each.operands[0].startswith("[")
    return _REGISTER.findall(each.operands[0]) if is_assignment else []


def _is_input(each: Instruction) -> bool:
    """A move from anything but a register or a number takes an id or an address."""
    source = each.operands[-1]
    is_named = not (_REGISTER.search(source) or _NUMBER.fullmatch(source))
    return each.name in _READS or (each.name == "mov" and is_named)


def _ordering(each: Instruction) -> str | None:
    """Whether an integer comparison by order is signed, "s", or unsigned, "u"."""
    is_by_order = each.name in ("min", "max") or each.opcode.startswith(_ORDERED_TESTS)
    return each.type[0] if is_by_order and each.type in _INTEGER_TYPES else None


def _operands_to_hide(flow: _Dataflow, each: Instruction) -> list[str]:
    result, *operands = each.operands
    match each.name, *operands:
        case "min" | "max", *_:
            # A three-way minimum or maximum loses a negation (m003), and the bound that a signed
            # one gives is applied to an unsigned one, or the other way round (m020).
            negations = [x for x in operands if flow.may_be_negation(x) and flow.is_chained(each)]
            return negations + [x for x in operands if flow.is_mixed(x, each)]
        case "setp", a, b if _ordering(each):
            # Comparing a mask with zero is folded wrongly where the answer is certain (m032, m038,
            # m046, m047), and a signed comparison is taken to decide an unsigned one (m007).
            x, bound = (a, b) if each.opcode.startswith(("setp.lt", "setp.ge")) else (b, a)
            is_certain = flow.may_be(bound, 0) and not flow.literal(bound) and flow.may_be_mask(x)
            if each.type[0] == "u" and (is_certain or flow.are_compared_signed(a, b)):
                return [bound]
            return [x for x in operands if flow.is_mixed(x, each) and flow.selects(each, x)]
        case "shr", x, amount if each.type[0] == "s" and flow.may_have_known_bits(x):
            # A sign bit that is known to be set is not copied (m010).
            return [amount]
        case "mul", _, b if ".lo." in each.opcode:
            # The known low bits of a square wrap around (m025, m037, m041, m044).
            if all(flow.may_have_known_bits(x) and flow.literal(x) is None for x in operands):
                return [b]
        case "sub" | "neg" | "abs", *_, x if flow.may_become_constant(x):
            # A constant that is found late loses its negation if it has the bits of a NaN (m009,
            # m012, m015, m031, m036, m043, m048).
            return [x]
        case "xor", *_:
            # Where its operand is known to equal a constant, a complement is dropped (m006, m030,
            # m033, m035, m039).
            return [x for x in operands if flow.may_be(x, _MINUS_ONE)][:1]
        case "mov", x if len(flow.definitions[result]) > 1 and _REGISTER.fullmatch(x):
            # Where paths meet, 1.0f and -1 are taken for one value (m085). The greatest integer is
            # the constant that loses its negation.
            return [x] if flow.may_be(x, _FLOAT_ONE, _MINUS_ONE, _GREATEST) else []
    return []


def _hides_result(flow: _Dataflow, each: Instruction) -> bool:
    match each.name, *each.operands[1:]:
        case "abs", x:
            # It is assumed not to be negative, which is false for the least value (m026).
            return flow.literal(x) is None or flow.may_be(x, _LEAST)
        case "mul", *_ if ".hi." in each.opcode:
            # Sums of equal high products are taken to be equal (m004).
            return True
        case "sub", a, b:
            return flow.literal(a) == 0 and flow.literal(b) is None
    # A negation is moved to after a right shift (m040, m049).
    return each.name == "neg" and flow.literal(each.operands[1]) is None


def avoid_miscompiles(out: Writer) -> None:
    """Rewrite the finished body of a kernel in place."""
    lines, out.lines = out.lines, []
    flow = _Dataflow([each for each in lines if isinstance(each, Instruction)])
    zeros: dict[tuple[int, int], str] = {}

    def zero(bits: int, offset: int) -> str:
        if (bits, offset) not in zeros:
            zeros[bits, offset] = out.new(f"b{bits}")
        return zeros[bits, offset]

    for each in lines:
        if not (isinstance(each, Instruction) and each.type in _INTEGER_TYPES):
            out.lines.append(each)
            continue
        bits = int(each.type[1:])
        if each.name == "not":
            each = Instruction(f"xor.b{bits}", (*each.operands, "-1"))
        result, *operands = each.operands
        for x in dict.fromkeys(_operands_to_hide(flow, each)):
            # Only the last place changes, since a square has the same register in two.
            place = len(operands) - 1 - operands[::-1].index(x)
            size = 32 if each.name == "shr" else bits
            operands[place] = out.compute(f"b{size}", f"xor.b{size}", zero(size, _FOR_OPERANDS), x)
        if _hides_result(flow, each):
            # An addition merges with a negation into one machine instruction.
            opcode = f"add.u{bits}" if each.name in ("neg", "sub") else f"xor.b{bits}"
            plain = out.compute(f"b{bits}", each.opcode, *operands)
            out.emit(opcode, result, zero(bits, _FOR_RESULTS), plain)
        else:
            out.emit(each.opcode, result, *operands, guard=each.guard)

    out.lines[:0] = [
        Instruction(f"ld.const.b{bits}", (register, f"[{_ZEROS}+{offset}]"))
        for (bits, offset), register in zeros.items()
    ]
    if zeros and _DECLARATION not in out.module.declarations:
        out.module.declarations.append(_DECLARATION)
