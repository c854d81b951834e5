"""Programs from StableHLO text and from JAX functions. JAX is imported on first use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from accy import limits
from accy.host.extras import require_extra
from accy.host.float_mode import in_default_mode
from accy.interop.stablehlo.checks import TOLERANCES, Check
from accy.interop.stablehlo.reading.translation import CHECKS, KNOWN, Translation
from accy.interop.stablehlo.syntax import Statement
from accy.ir import (
    AccyError,
    Array,
    Constant,
    Math,
    Port,
    Program,
    Region,
    Tree,
    Var,
    as_freedoms,
    flatten,
    require,
    verify,
)
from accy.tensor.positional import Node, vars_of
from accy.tensor.programs import input_names, output_names, program_name
from accy.tensor.regions import yielding
from accy.tracing import Trace, step

if TYPE_CHECKING:
    from accy.interop.stablehlo.reading.mlir import Reader


@dataclass(frozen=True, eq=False)
class Imported:
    """A function of a file, ready to be judged.

    The values that its `checks` compare are among the outputs. If it took no arguments, its
    constants have become the program's inputs, and their values are `recorded`. It is then also
    judged `unlifted`, if it has an original: only in that form can XLA run the file's own text.
    """

    program: Program
    recorded: tuple[Array, ...] | None
    checks: tuple[Check, ...]
    unlifted: Program | None = None


@in_default_mode
def from_stablehlo(
    text: str, *, entry: str | None = None, math: Math = "strict", file: str = "<text>"
) -> Program:
    """The program that a module's `main`, its only public function, or `entry` computes.

    It has that function's arguments and results. Errors name `file` and the line.
    """
    with _reading(text, file) as reader:
        if entry is None:
            entry, *others = _entries(reader)
            require(not others, "no_function", f"it has no @main. Choose one: entry={entry!r}.")
        translation, params, results = _translate(reader, entry)
        program = _program(entry, _finish(translation, results), params, _bare(results), math)
        return program.with_original(_original(reader, entry, translation, params, results))


@in_default_mode
def for_checking(text: str, file: str) -> dict[str, Imported]:
    """A module's `main`, or else each of its public functions."""
    with _reading(text, file) as reader:
        # Recorded results may have rounded each partial sum, and used CHLO's formula for erf. A
        # more accurate program would have an enclosure that leaves them out.
        if has_checks := reader.has_any(CHECKS):
            reader.known = KNOWN - {"chlo.erf"}
        found = {}
        for entry in _entries(reader):
            translated = _translate(reader, entry, widens=not has_checks)
            found[entry] = _with_checks(entry, *translated, _original(reader, entry, *translated))
        return found


@in_default_mode
def unwidened(original: str) -> Region:
    """The body of a program's `original`, with each sum in the format that the text gives it."""
    with _reading(original, "<original>") as reader:
        translation, _, results = _translate(reader, "main", widens=False)
        return _finish(translation, results)


@step
@in_default_mode
def from_jax(fn: Callable[..., Any], /, *examples: Any, math: Math = "strict") -> Program:
    """The program that JAX makes of `fn`, for arguments with the types and nesting of `examples`.

    If one has a 64-bit format, `fn` is traced with JAX's 64-bit formats enabled.
    """
    require_extra("jax", "accy.from_jax")
    import jax

    from accy.interop.stablehlo.reading.mlir import Reader

    arguments = _tree_of(jax.tree.structure(examples))
    names = input_names(fn, arguments)
    formats = [getattr(x, "dtype", None) for x in jax.tree.leaves(examples)]
    is_wide = any(str(format) in ("float64", "int64", "uint64") for format in formats)
    try:
        with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
            traced = jax.jit(fn, keep_unused=True).trace(*examples)
            lowered = traced.lower(lowering_platforms=("cpu",))
    except Exception as error:
        raise AccyError("bad_function", f"JAX cannot trace the function: {error}") from error
    reader = Reader(lowered.compiler_ir("stablehlo"), "<jax>", KNOWN)
    translation, params, results = _translate(reader, "main")
    require(len(params) == len(names), "unsupported", "JAX gave the function further arguments")
    returned = _tree_of(lowered.out_tree).build(results)
    body = _finish(translation, results)
    program = _program(program_name(fn), body, arguments.build(params), returned, math, names)
    return program.with_original(reader.as_main("main"))


def _tree_of(structure: Any) -> Tree:
    """A pytree's form. A node that is no dict, list or None counts as a tuple of its children."""
    node, children = structure.node_data(), tuple(map(_tree_of, structure.children()))
    if node is None or node[0] is type(None):
        return Tree("none" if node else "leaf")
    if issubclass(node[0], dict):
        keys = dict.fromkeys(structure.unflatten([0] * structure.num_leaves))
        return replace(Tree.of(keys), children=children)
    return Tree("list" if node[0] is list else "tuple", tuple(range(len(children))), children)


@contextlib.contextmanager
def _reading(text: str, file: str) -> Iterator[Reader]:
    """A reader of `text`. An error that has no line at least names the file."""
    if not isinstance(text, str):
        raise AccyError(
            "bad_operand",
            f"a {type(text).__name__} is not StableHLO text. "
            "Give path.read_text(), or jax.jit(f).lower(x).as_text().",
        )
    require_extra("jax", "reading StableHLO")
    from accy.interop.stablehlo.reading.mlir import Reader, parse

    try:
        yield Reader(parse(text.removeprefix("\N{BYTE ORDER MARK}"), file), file, KNOWN)
    except AccyError as error:
        if error.source:
            raise
        raise AccyError(error.kind, f"{file}: {error.message}") from None


def _entries(reader: Reader) -> list[str]:
    entries = reader.entries()
    require(entries, "no_function", "it has no public function, such as func.func @main")
    return entries


def _translate(
    reader: Reader, entry: str, *, widens: bool = True
) -> tuple[Translation, tuple[Any, ...], list[Any]]:
    """The function's ops in a trace that is still open, its parameters, and what it returns."""
    reader.require_known(entry)
    types, tree = flatten(tuple(reader.function(entry).params.values()))
    with Trace("graph") as trace:
        params = tree.build([Node(trace, trace.parameter(type)) for type in types])
        translation = Translation(trace, reader.function, widens)
        return translation, params, translation.enter(entry, params)


def _original(
    reader: Reader,
    entry: str,
    translation: Translation,
    params: Sequence[Any],
    results: Sequence[Any],
) -> str:
    """The text for XLA to run; empty if the function has checks, or tuples in its signature."""
    is_flat = all(isinstance(x, Node) for x in (*params, *results))
    return reader.as_main(entry) if is_flat and not translation.checks else ""


def _bare(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _finish(translation: Translation, results: Sequence[Any]) -> Region:
    yields = vars_of(flatten(results)[0])
    return yielding(translation.trace.finish(yields), yields)


def _program(
    name: str,
    body: Region,
    arguments: Any,
    results: Any,
    math: Math = "strict",
    names: Sequence[str] | None = None,
) -> Program:
    """`arguments` and `results` say how the parameters and the yields nest."""
    require(body.yields, "no_result", f"{name} returns nothing")
    names = names or [f"arg{at}" for at in range(len(body.params))]
    inputs = tuple(map(Port.of, names, body.params))
    outputs = tuple(map(Port.of, output_names(Tree.of(results)), body.yields))
    trees = Tree.of(arguments), Tree.of(results)
    program = Program(name[: limits.NAME_LENGTH], body, as_freedoms(math), inputs, outputs, *trees)
    verify(program)
    return program


def _with_checks(
    entry: str, translation: Translation, params: tuple[Any, ...], results: list[Any], original: str
) -> Imported:
    outputs: list[Node] = flatten(results)[0]
    constants: dict[Var, Constant] = {
        var: translation.trace.producers[var].attrs["value"] for var in translation.literals
    }

    def position(x: Node) -> int:
        if x.var not in vars_of(outputs):
            outputs.append(x)
        return vars_of(outputs).index(x.var)

    def check(call: Statement, actual: Node, expected: Node) -> Check:
        if actual.var in constants and expected.var not in constants:
            actual, expected = expected, actual
        name = CHECKS[call.name]
        key, default = TOLERANCES[name]
        tolerance = call.attrs.get(key, default)
        if not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise AccyError("bad_attribute", f"{name}: {key} must be 0 or more", call.source)
        output, recorded = position(actual), constants.get(expected.var)
        return Check(name, str(call.source), tolerance, output, recorded or position(expected))

    checks = tuple(check(call, *operands) for call, operands in translation.checks)
    body = _finish(translation, outputs)
    whole = _program(entry, body, params, _bare(outputs)).with_original(original)
    if params:
        return Imported(whole, None, checks)
    if not (lifted := _constant_inputs(body, constants, translation.inputs)):
        return Imported(whole, (), checks)
    kept = tuple(op for op in body.ops if lifted.keys().isdisjoint(op.results))
    body = Region(tuple(lifted), kept, body.yields)
    recorded = tuple(value.array for value in lifted.values())
    program = _program(entry, body, body.params, _bare(outputs))
    return Imported(program, recorded, checks, whole if original else None)


def _constant_inputs(
    body: Region, constants: dict[Var, Constant], inputs: set[Var]
) -> dict[Var, Constant]:
    """The constants that are data, and not part of a formula. No output is left without one."""
    chosen: set[Var] = set()
    for output in body.yields:
        cone = [op.results[0] for op in yielding(body, [output]).ops if op.results[0] in constants]
        chosen.update(
            [var for var in cone if var in inputs or not constants[var].is_uniform] or cone
        )
    return {op.result: constants[op.result] for op in body.ops if op.results[0] in chosen}
