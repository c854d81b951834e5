"""Every opcode that the emulator accepts, found by trying each choice of modifiers in its table."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from accy.ir import AccyError
from fakegpu.emulator.instructions import floats
from fakegpu.emulator.instructions.forms import Form, read_form
from fakegpu.emulator.instructions.operands import Modifiers
from fakegpu.emulator.linking.architectures import first_sm, is_type
from fakegpu.emulator.linking.decoder import FORMS, ROWS, form_row

# Orders, scopes, hints and vectors cannot change what a thread does to an element of its own.
_IDLE = re.compile(r"relaxed|acquire|release|acq_rel|cta|gpu|sys|cluster|v\d|.*::.*")


def types_in(opcode: str) -> list[str]:
    return list(filter(is_type, opcode.split(".")))


class _Enumerator(Modifiers):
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
    """The opcodes whose result depends only on the lane's own operands."""
    rows = *floats.FORMS.items(), *FORMS.items()  # `add` and others have a row in each
    forms = {}
    for opcode in (opcode for name, row in rows for opcode in _explore(name, row)):
        # A row may also look at the whole opcode, so the decoder has the last word.
        with suppress(AccyError):
            if row := form_row(opcode):
                forms[opcode] = read_form(row, opcode)
    return forms


def others(name: str) -> list[str]:
    """The opcodes of an instruction that parses its own operands."""
    return list(dict.fromkeys(_explore(name, _take_modifiers)))


def refusal(opcode: str, sm: int) -> str | None:
    """The kind of error that the emulator has for a form's opcode, if it has one."""
    try:
        if row := form_row(opcode):
            read_form(row, opcode)
        elif opcode.partition(".")[0] in ROWS:
            _take_modifiers(Modifiers(opcode))
        else:
            return "unsupported"
    except AccyError as error:
        return error.kind
    return "bad_ptx" if first_sm(opcode) > sm else None


def _take_modifiers(modifiers: Modifiers) -> None:
    with suppress(_Finished):
        ROWS[modifiers.name](modifiers, _NoOperands())  # type: ignore[arg-type]


def _explore(name: str, row: Callable[[Modifiers], object]) -> Iterator[str]:
    script: list[int] = []
    while True:
        chooser = _Enumerator(name, script)
        with suppress(AccyError):
            row(chooser)
            words = sorted(chooser.taken, key=is_type)
            yield ".".join([name, *words])
        while script and script[-1] + 1 == chooser.widths[len(script) - 1]:
            script.pop()
        if not script:
            return
        script[-1] += 1
