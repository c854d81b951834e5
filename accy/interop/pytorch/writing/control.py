"""Branches and loops. Each region becomes a nested function."""

from collections.abc import Iterable, Sequence

from accy.interop.pytorch.writing.code import Code, Rule, listed
from accy.ir import Op, Region

# `torch.cond` and `torch.while_loop` need operands and results that alias nothing, with fixed
# strides.
_COPY = ".clone(memory_format=torch.contiguous_format)"


def _copies(code: Code, names: Iterable[str]) -> str:
    return listed(name + _COPY * code.style.traced for name in names)


def _define(code: Code, params: Iterable[str], body: Sequence[str]) -> str:
    name = code.fresh()
    code.add(f"def {name}({', '.join(params)}):", *body)
    return name


def _function(code: Code, region: Region, *, is_copied: bool = False) -> str:
    def returned(names: list[str]) -> list[str]:
        return [f"return {_copies(code, names) if is_copied else listed(names)}"]

    return _define(code, map(code.__getitem__, region.params), code.body(region, returned))


def _results(code: Code, op: Op) -> str:
    return listed(code[var] for var in op.results)


def _if(code: Code, op: Op, predicate: str, *operands: str) -> None:
    first, second = (_function(code, region, is_copied=True) for region in op.regions)
    call = f"({first} if {predicate} else {second})({', '.join(operands)})"
    if code.style.traced:
        call = f"torch.cond({predicate}, {first}, {second}, {_copies(code, operands)})"
    code.add(f"{_results(code, op)} = {call}")


def _loop(code: Code, test: str, step: str, carries: Sequence[str]) -> str:
    if code.style.traced:
        return code.let(f"torch.while_loop({test}, {step}, {_copies(code, carries)})")
    state = code.let(listed(carries))
    code.add(f"while {test}(*{state}):", f"    {state} = {step}(*{state})")
    return state


def _while(code: Code, op: Op, *carries: str) -> None:
    region, step = op.regions
    body = code.body(region, lambda names: [f"return {names[0]}{'.clone()' * code.style.traced}"])
    test = _define(code, map(code.__getitem__, region.params), body)
    state = _loop(code, test, _function(code, step, is_copied=True), carries)
    code.add(f"{_results(code, op)} = {state}")


def _scan(code: Code, op: Op, *operands: str) -> None:
    length, count, sliced = (op.attrs[key] for key in ("length", "carries", "sliced"))
    step, state = _function(code, op.regions[0]), code.let(listed(operands[:count]))
    stacks = [code[var] for var in op.results[count:]]
    code.add(*(f"{code[var]} = {code.full(var, 0)}" for var in op.results[count:]))
    rows = [f"{x}[i]" for x in operands[count : count + sliced]]
    arguments = ", ".join([f"*{state}[:{count}]", *rows, *operands[count + sliced :]])
    code.add(
        f"for i in range({length}){'[::-1]' * op.attrs['reverse']}:",
        f"    {state} = {step}({arguments})",
        *(f"    {stack}[i] = {state}[{count + at}]" for at, stack in enumerate(stacks)),
        *(f"{code[var]} = {state}[{at}]" for at, var in enumerate(op.results[:count])),
    )


def _iterate(code: Code, op: Op, *operands: str) -> None:
    """All elements step together, and each keeps its carries once it has stopped."""
    count, once = op.attrs["carries"], _function(code, op.regions[0])
    fixed = [code.let(x + _COPY * code.style.traced) for x in operands[count:]]
    state = trip, running, *carries = [code.fresh() for _ in range(2 + count)]
    test = _define(
        code, state, [f"    return ({trip} < {op.attrs['max_steps']}) & {running}.any()"]
    )
    kept = [f"torch.where({running}, new[{at}], {old})" for at, old in enumerate(carries)]
    body = [
        f"    new = {once}({', '.join([*carries, *fixed])})",
        f"    return {_copies(code, [f'({trip} + 1)', f'({running} & new[-1])', *kept])}",
    ]
    start = ["torch.tensor(0)", f"torch.ones_like({operands[0]}, dtype=torch.bool)"]
    end = _loop(code, test, _define(code, state, body), [*start, *operands[:count]])
    code.add(f"{_results(code, op)} = {end}[2:]")


RULES: dict[str, Rule] = {"if": _if, "iterate": _iterate, "scan": _scan, "while": _while}
