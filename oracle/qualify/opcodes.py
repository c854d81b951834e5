"""Every opcode that the emulator accepts, found by answering its rows' questions in every way."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from accy.ir import AccyError
from fakegpu.emulator import floats
from fakegpu.emulator.decoder import FORMS, ROWS, form_row
from fakegpu.emulator.forms import Form, read_form
from fakegpu.emulator.operands import Modifiers

# Orders, scopes, hints and vectors cannot change what a thread does to an element of its own.
_IDLE = re.compile(r"relaxed|acquire|release|acq_rel|cta|gpu|sys|cluster|v\d|.*::.*")
_TYPE = re.compile(r"pred|([bsuf]\d+|bf16|tf32|e\dm\d)(x\d)?")


def types_in(opcode: str) -> list[str]:
    return list(filter(_TYPE.fullmatch, opcode.split(".")))


class _Chooser(Modifiers):
    """It makes the choices in `script`, and then the first of each; `widths` counts the options."""

    def __init__(self, name: str, script: list[int]) -> None:
        super().__init__(name)
        self.script = script
        self.widths: list[int] = []
        self.taken: list[str] = []

    def take(self, *choices: str) -> str | None:
        return self._choose(None, *(each for each in choices if not _IDLE.fullmatch(each)))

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
    forms = {}
    for opcode in (opcode for name, row in rows for opcode in _explore(name, row)):
        # A row may also look at the whole opcode, so the decoder has the last word.
        with suppress(AccyError):
            if row := form_row(opcode):
                forms[opcode] = read_form(row, opcode)
    return forms


def others(name: str) -> list[str]:
    """Those of an instruction that reads its own operands."""

    def row(modifiers: Modifiers) -> None:
        with suppress(_Finished):
            ROWS[name](modifiers, _NoOperands())  # type: ignore[arg-type]

    return list(dict.fromkeys(_explore(name, row)))


def _explore(name: str, row: Callable[[Modifiers], object]) -> Iterator[str]:
    script: list[int] = []
    while True:
        chooser = _Chooser(name, script)
        with suppress(AccyError):
            row(chooser)
            words = sorted(chooser.taken, key=lambda word: bool(_TYPE.fullmatch(word)))
            yield ".".join([name, *words])
        while script and script[-1] + 1 == chooser.widths[len(script) - 1]:
            script.pop()
        if not script:
            return
        script[-1] += 1
