"""The public names, signatures, commands and options are those in `public.txt`.

Each line there is a promise to users: it may gain an optional parameter, and may never go. Members
of a class that are not listed are private. `python -m tests.test_public` prints all that could be.
"""

import inspect
from importlib import import_module
from pathlib import Path

import numpy as np
from typer.main import get_command

import accy
import oracle
from accy.runtime.cuda import CudaDevice
from oracle.cli.commands import app

MODULES = "accy", "accy.kernel", "accy.kernel.library", "accy.tile", "fakegpu", "oracle", "reports"
# What the manual shows of modules that are otherwise private.
SHOWN = {
    "accy.ir": ["APPROX_BOUNDS"],
    "accy.tensor": ["as_function"],
    "accy.tile.assembler": ["CUBIN_BLOCK", "assemble", "cubin_arguments"],
    "oracle.judge": ["SkipError"],
    "oracle.sweep": ["sweep"],
    "oracle.truth.latitude": ["Leeway"],
}
PROMISED = Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()


class Default:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        is_plain = isinstance(self.value, bool | int | float | str | tuple | None)
        return repr(self.value) if is_plain else "..."


def signature(function):
    def shown(parameter):
        default = parameter.default
        default = default if default is parameter.empty else Default(default)
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(shown, inspect.signature(function).parameters.values())))


def exports():
    listed = {module: import_module(module).__all__ for module in MODULES}
    for module, names in (listed | SHOWN).items():
        for name in names:
            yield f"{module}.{name}", getattr(import_module(module), name)


def results():
    """What public functions return, which users need not name."""
    program = accy.trace(lambda x: -x, accy.spec(accy.f32, n=1))
    executable, x = accy.compile(program, device="interp"), np.ones(1, np.float32)
    yield "format", accy.f32
    yield "port", program.inputs[0]
    yield "device", executable.device
    yield "cuda", CudaDevice
    yield "executable", executable
    yield "launch", executable.kernels[0]
    yield "profile", (profile := executable.profile(x, repeats=1))
    yield "kernel_time", profile.kernels[0]
    yield "invocation", executable.prepare(x)
    yield "enclosure", oracle.reference(program, x)[0]
    yield "error", accy.AccyError("kind", "message")


def members(owner, thing):
    fields = getattr(thing, "__dataclass_fields__", ())
    for name in sorted(name for name in {*dir(thing), *fields} if not name.startswith("_")):
        member = inspect.getattr_static(thing, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, staticmethod)
        yield f"{owner}.{name}" + (signature(getattr(thing, name)) if is_method else "")


def options():
    for name, command in sorted(get_command(app).commands.items()):
        yield f"accy {name}"
        flags = (flag for each in command.params for flag in each.opts if flag.startswith("-"))
        yield from (f"accy {name} {flag}" for flag in flags)


def surface():
    for name, thing in exports():
        yield name + (signature(thing) if inspect.isfunction(thing) else "")
        # A plain exception has no signature to show.
        if inspect.isclass(thing) and thing.__init__ is not Exception.__init__:
            yield name + signature(thing)
            yield from members(name, thing)
    for name, thing in results():
        yield from members(name, thing)
    yield from options()


def test_every_promise_is_kept():
    assert set(PROMISED) - set(surface()) == set()


def test_nothing_is_exported_that_is_not_promised():
    promised = {line.partition("(")[0] for line in PROMISED}
    assert {*dict(exports()), *options()} - promised == set()


if __name__ == "__main__":
    print(*surface(), sep="\n")
