"""Write a case as a script that needs no accy, and exits with 1 until the fault is fixed."""

from __future__ import annotations

import base64
import textwrap
import zlib
from collections.abc import Iterator, Sequence

import jinja2
import numpy as np

from accy.ir import Array, Program, as_format
from oracle.executors.interface import Due
from oracle.truth.enclosure import bits_of, is_nan

_MOST_SPELLED = 64
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("oracle.executors", "."),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_OBSERVE = """
element = np.asarray(element)[INDEX]
observed, bits = element.item(), int.from_bytes(element.tobytes(), "little")
"""


def script(
    program: Program,
    inputs: Sequence[Array],
    due: Due | None,
    *,
    compiler: str,
    seen_with: str,
    version: str,
    header: str,
    run: str,
    dtypes: str | None = "ml_dtypes",
    observe: str = _OBSERVE,
) -> str:
    """`compiler` and `seen_with` go in the docstring. `version` is an expression that is printed.

    `header` has the imports, with NumPy as `np`, and the program. `run` is code that makes a list
    `results` from the list `inputs` of arrays. `dtypes` is the module that has the dtypes which
    NumPy lacks; with None, such inputs are given as their bits. `observe` is code that gets the
    Python number `observed` and its `bits` from the `INDEX` of the result `element`. With nothing
    `due`, the script checks the results' types.
    """
    arrays = [np.asarray(x) for x in inputs]
    arrays = [x if dtypes or _is_numpys(x) else bits_of(x) for x in arrays]
    lines = [line for at, x in enumerate(arrays) for line in _assignment(f"arg{at}", x, dtypes)]
    modules = [name for name in ("base64", "zlib", "ml_dtypes") if f"{name}." in "".join(lines)]
    return _TEMPLATES.get_template("reproduce.jinja").render(
        compiler=compiler,
        seen_with=seen_with,
        version=version,
        modules=modules,
        header=header,
        assignments=lines,
        arguments=", ".join(f"arg{at}" for at in range(len(inputs))),
        run=run,
        observe=observe,
        types=[(port.format.dtype.name, port.shape) for port in program.outputs],
        due=due,
        expectation=due and _expectation(due),
    )


def _expectation(due: Due) -> dict[str, str]:
    """What was expected, in words and as a test of `observed`."""
    allowed = due.allowed
    lo, hi = (_number(np.asarray(end)) for end in (allowed.lo, allowed.hi))
    if allowed.exact_nan:
        bits = hex(bits_of(np.asarray(allowed.lo)).item())
        return {"words": f"the NaN {bits}, unchanged", "test": f"bits == {bits}"}
    if allowed.is_nan:
        return {"words": "nan", "test": "np.isnan(observed)"}
    words = lo if lo == hi else f"from {lo} to {hi}"
    test = f"observed == {lo}" if lo == hi else f"{lo} <= observed <= {hi}"
    if lo == "0.0" or hi == "-0.0":
        test += f" and {'not ' * (lo == '0.0')}np.signbit(observed)"
    if allowed.may_be_nan:
        words, test = f"{words}, or nan", f"np.isnan(observed) or ({test})"
    return {"words": words.replace("np.", ""), "test": test}


def _assignment(name: str, x: Array, dtypes: str | None) -> Iterator[str]:
    """Code that rebuilds an array bit for bit: a fill with exceptions, a list, or base64."""
    dtype = f"np.{x.dtype.type.__name__}" if _is_numpys(x) else f"{dtypes}.{x.dtype}"
    flat = bits_of(x.ravel())
    values, counts = np.unique(flat, return_counts=True)
    odd = np.flatnonzero(flat != values[counts.argmax()]) if flat.size else flat
    if _has_unusual_nan(x) and flat.size <= _MOST_SPELLED:
        listed = _wrapped(", ".join(map(hex, flat)))
        yield f"{name} = np.array([{listed}], np.{flat.dtype}).view({dtype}).reshape({x.shape})"
    elif flat.size <= _MOST_SPELLED and 4 * odd.size >= flat.size - 2:
        listed = _wrapped(", ".join(map(_number, x.ravel())))
        yield f"{name} = np.array([{listed}], {dtype})" + f".reshape({x.shape})" * (x.ndim != 1)
    elif odd.size <= _MOST_SPELLED and not _has_unusual_nan(x):
        fill = values.view(x.dtype)[counts.argmax()]
        yield f"{name} = np.full({x.shape}, {_number(fill)}, {dtype})"
        for at in odd:
            index = ", ".join(map(str, np.unravel_index(at, x.shape)))
            yield f"{name}[{index}] = {_number(x.ravel()[at])}"
    else:
        packed = base64.b64encode(zlib.compress(x.tobytes())).decode()
        rows = "".join(f"{packed[at : at + 100]}\n" for at in range(0, len(packed), 100))
        yield f'{name} = zlib.decompress(base64.b64decode("""\n{rows}"""))'
        yield f"{name} = np.frombuffer({name}, {dtype}).reshape({x.shape})"


def _has_unusual_nan(x: Array) -> bool:
    """Whether a NaN in `x` has other bits than `np.nan` or `-np.nan` would give it."""
    nans = bits_of(x[is_nan(x)])
    return nans.size > 0 and not np.isin(nans, bits_of(np.array([np.nan, -np.nan], x.dtype))).all()


def _number(x: Array) -> str:
    if not as_format(x.dtype).is_float:
        return str(x)
    with np.errstate(invalid="ignore"):
        number = float(x)
    return (
        repr(number) if np.isfinite(number) else f"{'-' * int(np.signbit(number))}np.{abs(number)}"
    )


def _is_numpys(x: Array) -> bool:
    return x.dtype.type.__module__ == "numpy"


def _wrapped(items: str) -> str:
    rows = textwrap.wrap(items, 96)
    return items if len(items) < 60 else "".join(f"\n    {row}" for row in rows) + "\n"
