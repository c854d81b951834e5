"""Running a user's script for what it defines, and saying where it failed if it does."""

from __future__ import annotations

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from accy.ir import AccyError
from accy.ir.extras import EXTRAS

# The top-level modules that scripts were the first to import.
_IMPORTED: set[str] = set()


def run_script(path: Path) -> dict[str, object]:
    """A script's globals. It sees its folder and no arguments, but is not `__main__`."""
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with _beside(path), contextlib.chdir("."), contextlib.redirect_stdout(sys.stderr):
            return runpy.run_path(str(path), run_name="__accy__")
    except (Exception, SystemExit) as error:
        raise AccyError("bad_file", _explain(path, error)) from None
    finally:
        sys.argv = arguments


@contextlib.contextmanager
def _beside(script: Path) -> Iterator[None]:
    """Imports come from the script's folder first, even if another script's had the same names."""
    folder = str(script.resolve().parent)
    for top in _IMPORTED & sys.modules.keys():
        own = PathFinder.find_spec(top, [folder])
        if own and own.origin not in (None, getattr(sys.modules[top], "__file__", None)):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
    before = set(sys.modules)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        _IMPORTED.update(name for name in sys.modules.keys() - before if "." not in name)
        # Workers inherit the path, and a select.py at its head would hide Python's own from them.
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def _explain(path: Path, error: BaseException) -> str:
    if isinstance(error, AccyError) and error.source:
        return str(error)
    if isinstance(error, SyntaxError):
        line = f":{error.lineno}" if error.lineno else ""
        return f"{error.filename or path}{line}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
    place = f"{path}{lines[-1] if lines else ''}"
    if isinstance(error, SystemExit):
        return f'{place}: the script exits. Put that under `if __name__ == "__main__":`.'
    if isinstance(error, ModuleNotFoundError) and error.name in ("jax", "triton", "ray"):
        return f"{place}: it imports {error.name}: {EXTRAS[error.name].advice}."
    label = "" if isinstance(error, AccyError) else f"{type(error).__name__}: "
    return f"{place}: {label}{error}"
