"""The loads and stores that the sanitizer treats specially, because of the code around them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fakegpu.emulator.linking.idioms import registers
from fakegpu.emulator.parsing.syntax import (
    Address,
    Instruction,
    Label,
    Literal,
    Name,
    Negated,
    Register,
    Variable,
)
from fakegpu.emulator.policy import Policy

_STORE = re.compile(r"st\.(?!param).*\b[bsuf](\d+)")
_PLAIN_LOAD = re.compile(r"ldu?\.(?!.*\b(param|const|local|volatile|relaxed|acquire|v\d)\b)")
_COPY = re.compile(r"mov\.|cvt\.[us]\d+\.[us]\d+$")
_STRONG_READ = re.compile(r"atom\.|mbarrier\.|ld\..*\b(volatile|relaxed|acquire)\b")
_SCALING = re.compile(r"(add|mul\.wide|mad\.wide|shl|mov|cvta|cvt\.[us]64\.[us]\d+)\b")
_SAME_IN_EACH_LANE = re.compile(
    r"(ld\.param|ld\.global(?!.*(volatile|relaxed|acquire))|mov|cvta?|add|sub|mul|mad|fma|div|rem"
    r"|neg|abs|min|max|and|or|xor|not|shl|shr|setp|selp)\b"
)
_WRITES_OR_JUMPS = re.compile(r"(st|stmatrix|atom|red|cp|wmma|bra|brx|call|ret|exit)\b")
_WHOLE_WARP = Literal(-1), Literal(2**32 - 1), Literal(2**64 - 1)
# How far back from a store its value and its address are followed.
_REACH = 64

# For each register, the places of the instructions that write it.
_Makers = Mapping[Register, list[int]]


class AccessIdioms(NamedTuple):
    """The collections hold the ids of instructions."""

    # Stores that may be of the padding in a struct.
    padding: Collection[int] = ()
    # Loads that give a compare-and-swap loop its first guess.
    guesses: Collection[int] = ()
    # Loads whose value a whole warp then waits for in a shuffle, before any of its lanes stores.
    shuffled: Collection[int] = ()
    # Stores whose value is a function of the loaded index that they store at.
    keyed: Collection[int] = ()
    # Volatile stores that finish a `+=` or its like.
    split_updates: Collection[int] = ()
    # Whether no thread branches on a volatile or atomic read, so that none waits for another.
    never_polls: bool = False


def find_idioms(code: Sequence[Instruction], policy: Policy) -> AccessIdioms:
    if not (policy.allows_benign_races or policy.allows_uninitialized_padding):
        return AccessIdioms()
    makers: dict[Register, list[int]] = defaultdict(list)
    for place, instruction in enumerate(code):
        for register in registers(instruction.operands[:1]):
            makers[register].append(place)
    idioms = AccessIdioms()
    if policy.allows_uninitialized_padding:
        idioms = idioms._replace(padding=_padding_stores(code) | _partial_vectors(code, makers))
    if policy.allows_benign_races:
        stores = [each for each in code if each.opcode.startswith("st.global")]
        keyed = {id(each) for each in stores if _is_keyed(each, code, makers)}
        idioms = idioms._replace(guesses=_first_guesses(code, makers), keyed=keyed)
    if policy.has_converged_shuffles:
        idioms = idioms._replace(shuffled=_shuffled_loads(code))
    if any(".volatile" in each.opcode for each in code) and not _polls(code, makers):
        updates = {id(each) for place, each in enumerate(code) if _is_split_update(code, place)}
        idioms = idioms._replace(split_updates=updates, never_polls=True)
    return idioms


def _inputs(instruction: Instruction) -> list[Register]:
    """The registers that an instruction's result depends on."""
    plain = (
        x.base if isinstance(x, Address) else x.predicate if isinstance(x, Negated) else x
        for x in (*instruction.operands[1:], instruction.guard)
    )
    return registers([x for x in plain if x is not None and not isinstance(x, Variable)])


def _sources(roots: Iterable[Register], code: Sequence[Instruction], makers: _Makers) -> set[int]:
    """The places of the instructions that `roots` depend on."""
    wanted, places = list(roots), set[int]()
    for register in wanted:
        for place in set(makers[register]) - places:
            places.add(place)
            wanted += _inputs(code[place])
    return places


def _polls(code: Sequence[Instruction], makers: _Makers) -> bool:
    written = (each.guard for each in code if each.guard)
    guards = (x.predicate if isinstance(x, Negated) else x for x in written)
    return any(_STRONG_READ.match(code[place].opcode) for place in _sources(guards, code, makers))


def _shuffled_loads(code: Sequence[Instruction]) -> set[int]:
    """The ids of the loads whose values reach a whole warp's shuffle before any store or jump.

    A shuffle orders no memory by itself. But no lane passes it until each has its operand, so such
    a load has ended before any later store of its warp begins. So has any load before a shuffle in
    a loop's last block, if that has no store: the assembler cannot move the load out of the loop.
    """
    targets = {x.place for each in code for x in each.operands if isinstance(x, Label)}
    found: set[int] = set()
    loads_in: dict[Register, set[int]] = {}
    issued: set[int] = set()
    before_shuffle: set[int] = set()
    for place, each in enumerate(code):
        loops = any(isinstance(x, Label) and x.place <= place for x in each.operands)
        if loops and place not in targets:
            found |= before_shuffle
        if place in targets or _WRITES_OR_JUMPS.match(each.opcode):
            loads_in, issued, before_shuffle = {}, set(), set()
        is_shuffle = each.opcode.startswith("shfl.sync") and each.guard is None
        if is_shuffle and each.operands[-1:] and each.operands[-1] in _WHOLE_WARP:
            found.update(*(loads_in.get(x, ()) for x in registers(each.operands[1:2])))
            before_shuffle |= issued
        loads = set[int]()
        if each.opcode.startswith("ld.global"):
            loads.add(id(each))
            issued.add(id(each))
        elif each.guard is None:
            loads.update(*(loads_in.get(x, ()) for x in _inputs(each)))
        loads_in.update(dict.fromkeys(registers(each.operands[:1]), loads))
    return found


def _is_split_update(code: Sequence[Instruction], place: int) -> bool:
    """Whether this is a volatile store of a value made from a volatile load of its address."""
    opcode, operands, *_ = code[place]
    if not opcode.startswith("st.volatile") or not operands:
        return False
    address, wanted = operands[0], set(registers(operands[1:]))
    for earlier in reversed(code[max(place - _REACH, 0) : place]):
        results = registers(earlier.operands[:1])
        if isinstance(address, Address) and address.base in results:
            return False
        if not wanted.isdisjoint(results):
            if earlier.opcode.startswith("ld.volatile") and earlier.operands[1:2] == (address,):
                return True
            wanted.update(_inputs(earlier))
    return False


def _is_keyed(store: Instruction, code: Sequence[Instruction], makers: _Makers) -> bool:
    """Whether a store is like `out[k] = table[k]`, where `k` was loaded.

    Threads that store to one place then have one `k`, wherever they loaded it from.
    """

    def maker(register: object) -> Instruction | None:
        places = makers[register] if isinstance(register, Register) else []
        return code[places[0]] if len(places) == 1 and code[places[0]].guard is None else None

    def is_function(roots: list[Register], of: Collection[Register]) -> bool:
        wanted = list(roots)
        for register in wanted:
            if register in of:
                continue
            made = maker(register)
            if not made or len(wanted) > _REACH or not _SAME_IN_EACH_LANE.match(made.opcode):
                return False
            if any(isinstance(x, Name) for x in made.operands):
                return False
            wanted += [x for x in _inputs(made) if x not in wanted]
        return True

    address = next(iter(store.operands), None)
    base = address.base if isinstance(address, Address) else None
    chain = [base] if isinstance(base, Register) else []
    while chain and len(chain) < _REACH and (made := maker(chain[-1])):
        if made.opcode.startswith("ld.") and not made.opcode.startswith("ld.param"):
            return is_function(registers(store.operands[1:]), chain)
        varying = [x for x in _inputs(made) if not is_function([x], ())]
        is_product = made.opcode.startswith(("mul", "mad", "shl"))
        if not _SCALING.match(made.opcode) or len(varying) != 1 or Literal(0) in made.operands:
            return False
        if is_product and made.operands[1] is not varying[0]:
            return False
        chain += varying
    return False


def _partial_vectors(code: Sequence[Instruction], makers: _Makers) -> set[int]:
    """The ids of the vector stores to shared memory of which some member is never set."""
    return {
        id(each)
        for each in code
        if re.match(r"st\.shared.*\.v\d", each.opcode)
        and len({bool(makers[x]) for x in registers(each.operands[1:])}) == 2
    }


def _padding_stores(instructions: Sequence[Instruction]) -> set[int]:
    """The ids of the stores of bytes that one line makes beside wider ones, through one pointer.

    That is how NVRTC assigns a struct: its fields at their own widths, and its padding as bytes.
    """
    of_bytes, wider = [], set()
    for each in instructions:
        store, address = _STORE.fullmatch(each.opcode), next(iter(each.operands), None)
        if store and isinstance(address, Address):
            if store[1] == "8":
                of_bytes.append((id(each), (address.base, each.places)))
            else:
                wider.add((address.base, each.places))
    return {store for store, place in of_bytes if place in wider}


def _first_guesses(instructions: Sequence[Instruction], makers: _Makers) -> set[int]:
    """The ids of the plain loads that only give a compare-and-swap loop its first guess.

    NVIDIA's own headers start such loops that way, and a stale guess only costs another trip.
    """
    swaps = [i for i, x in enumerate(instructions) if ".cas" in x.opcode and len(x.operands) == 4]
    loads = set()
    for swap in swaps:
        guesses, places = registers(instructions[swap].operands[2:3]), set[int]()
        for guess in guesses:
            for place in set(makers[guess]) - places:
                places.add(place)
                if _COPY.match(instructions[place].opcode):
                    guesses += registers(instructions[place].operands[1:])
        retried = [place for place in places if ".cas" in instructions[place].opcode]
        for place in places if retried else ():
            is_load = _PLAIN_LOAD.match(instructions[place].opcode)
            if is_load and not _escapes(instructions, place, swap, makers):
                loads.add(id(instructions[place]))
    return loads


def _escapes(code: Sequence[Instruction], load: int, swap: int, makers: _Makers) -> bool:
    """Whether what `load` reads is also stored, or used as an address, though it may be stale.

    A register that the loop writes is not stale after it, since the last swap has confirmed it.
    """
    loops = [
        range(target.place, i + 1)
        for i, each in enumerate(code[swap:], swap)
        for target in each.operands
        if isinstance(target, Label) and load < target.place <= swap
    ]
    loop = min(loops, key=len, default=range(swap, swap + 1))
    stale = set(registers(code[load].operands[:1]))
    for place in range(load + 1, len(code)):
        opcode, operands, *_ = code[place]
        if place == loop.stop:
            stale = {x for x in stale if not any(maker in loop for maker in makers[x])}
        if not stale:
            return False
        if any(isinstance(x, Address) and x.base in stale for x in operands):
            return True
        is_stale = not stale.isdisjoint(registers(operands[1:]))
        if is_stale and ".cas" not in opcode and any(isinstance(x, Address) for x in operands):
            return True
        results = registers(operands[:1])
        if is_stale and ".cas" not in opcode:
            stale.update(results)
        elif code[place].guard is None:
            stale.difference_update(results)
    return False
