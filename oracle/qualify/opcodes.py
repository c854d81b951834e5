"""Every opcode that the emulator accepts, found by answering its rows' questions in every way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from accy.ir import AccyError
from fakegpu.emulator import floats
from fakegpu.emulator.decoder import FORMS, ROWS
from fakegpu.emulator.forms import Form
from fakegpu.emulator.operands import Modifiers
from fakegpu.emulator.syntax import TYPE_BITS

T = TypeVar("T")

# Orders and scopes cannot change what a thread does to memory of its own.
_IDLE = frozenset({"relaxed", "acquire", "release", "acq_rel", "cta", "gpu", "sys", "cluster"})


class _Chooser(Modifiers):
    """It makes the choices in `script`, and then the first of each; `widths` counts the options."""

    def __init__(self, name: str, script: list[int]) -> None:
        super().__init__(name)
        self.script = script
        self.widths: list[int] = []
        self.taken: list[str] = []

    def take(self, *choices: str) -> str | None:
        return self._choose(None, *(each for each in choices if each not in _IDLE))

    def need(self, *choices: str) -> str:
        return self._choose(*choices) or ""

    def _choose(self, *options: str | None) -> str | None:
        if len(self.widths) == len(self.script):
            self.script.append(0)
        chosen = options[self.script[len(self.widths)]]
        self.widths.append(len(options))
        self.taken += [chosen] if chosen else []
        return chosen


class _Finished(Exception):
    pass


class _NoOperands:
    """A row has taken its modifiers by the time that it looks at operands."""

    def __getattr__(self, name: str) -> Any:
        raise _Finished


def lanewise() -> dict[str, Form]:
    """Those whose result depends only on the lane's own operands."""
    rows = *floats.FORMS.items(), *FORMS.items()  # `add` and others have a row in each
    return {opcode: form for name, row in rows for opcode, form in _explore(name, row)}


def others(name: str) -> list[str]:
    """Those of an instruction that reads its own operands."""

    def row(modifiers: Modifiers) -> None:
        with suppress(_Finished):
            ROWS[name](modifiers, _NoOperands())  # type: ignore[arg-type]

    return list(dict(_explore(name, row)))


def _explore(name: str, row: Callable[[Modifiers], T]) -> Iterator[tuple[str, T]]:
    script: list[int] = []
    while True:
        chooser = _Chooser(name, script)
        with suppress(AccyError):
            made = row(chooser)
            yield ".".join([name, *sorted(chooser.taken, key=TYPE_BITS.__contains__)]), made
        while script and script[-1] + 1 == chooser.widths[len(script) - 1]:
            script.pop()
        if not script:
            return
        script[-1] += 1
