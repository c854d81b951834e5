"""Running a user's script for what it defines, and saying where it failed if it does."""

from __future__ import annotations

import contextlib
import sys
import traceback
import zlib
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from importlib.machinery import PathFinder
from pathlib import Path
from types import MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace

import numpy as np

from accy.host.extras import EXTRAS
from accy.ir import AccyError
from accy_startup.imports import PACKAGES, hiding_message, neighbour, neighbours_imported
from reports.reading import errors_in

# The top-level modules that scripts were the first to import.
_IMPORTED: set[str] = set()
_MODULE = "__accy__"
_ATOMS = int, float, str, bytes
_ROOT = str(Path(__file__).parents[2])


def run_script(path: Path) -> dict[str, object]:
    """A script's globals. It sees its folder and no arguments, but is not `__main__`.

    It stays in `sys.modules` under a name of its own, where torch.compile looks for its globals.
    """
    _require_own_neighbours(path)
    name = f"{_MODULE}{zlib.crc32(bytes(path)):08x}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with _beside(path), contextlib.chdir("."), contextlib.redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
            return dict(vars(module))
    except (Exception, SystemExit) as error:
        raise AccyError("bad_file", _explain(path, error)) from None
    finally:
        sys.argv = arguments


def held(
    namespace: Mapping[str, object], is_wanted: Callable[[object], bool]
) -> Iterator[tuple[str, object]]:
    """The wanted values in a script's globals, at any depth, each with the expression for it.

    The shortest expressions come first. They are the same in every process, so a set, whose
    order is not, is given whole if it holds a wanted value.
    """
    pending = deque(each for each in namespace.items() if not each[0].startswith("__"))
    opened: set[int] = set()
    while pending:
        name, value = pending.popleft()
        if is_wanted(value):
            yield name, value
        elif id(value) not in opened:
            opened.add(id(value))
            if isinstance(value, set | frozenset) and any(map(is_wanted, value)):
                yield name, value
            pending += ((name + step, item) for step, item in _items(value))


def _items(value: object) -> Iterator[tuple[str, object]]:
    """Each part that could hold a program, with the subscript or attribute that gives it."""
    if isinstance(value, dict | MappingProxyType | UserDict | ChainMap):
        for position, (key, item) in enumerate(value.items()):
            if not isinstance(item, _ATOMS):
                is_stable = " at 0x" not in repr(key) and not isinstance(key, frozenset)
                yield f"[{key!r}]" if is_stable else f"[#{position}]", item
    elif isinstance(value, np.ndarray):
        if value.dtype == object:
            yield from ((f".flat[{at}]", x) for at, x in enumerate(value.flat))
    elif isinstance(value, list | tuple | deque | UserList | ValuesView | ItemsView):
        yield from ((f"[{at}]", x) for at, x in enumerate(value) if not isinstance(x, _ATOMS))
    elif isinstance(value, SimpleNamespace | Namespace) or _is_from_user(value):
        slots = (
            (name, getattr(value, name, None))
            for owner in type(value).__mro__
            for name, member in vars(owner).items()
            if isinstance(member, MemberDescriptorType)
        )
        attributes = *getattr(value, "__dict__", {}).items(), *slots
        yield from ((f".{name}", item) for name, item in attributes if not name.startswith("__"))


def _is_from_user(value: object) -> bool:
    """Whether it is a class that a script or a module of its project defines, or an instance."""
    module = str((value if isinstance(value, type) else type(value)).__module__)
    if module.startswith(_MODULE):
        return True
    if module.partition(".")[0] in (*PACKAGES, *sys.stdlib_module_names):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and "site-packages" not in Path(file).parts


def _require_own_neighbours(script: Path) -> None:
    """accy's packages are already imported, so the script would get them in place of its own."""
    with errors_in(script):
        imported = neighbours_imported(script)
    for name in (name for name in PACKAGES if name in imported):
        place = neighbour(name, [script.resolve().parent]) or imported[name][0]
        raise AccyError("bad_file", f"{script}: {hiding_message(place, name)}")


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
        # An editable install is found after the path, where a reports.py would hide it from them.
        sys.path += [each for each in dict.fromkeys((_ROOT, folder)) if each not in sys.path]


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
