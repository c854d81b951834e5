"""What a suite yields: something to run, the inputs to run it on, and what it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from accy.ir import Array, Freedoms, Program, Target
from properties.launches import Launch
from properties.transforms import Derivation

_OWN_DEVICES = ("interp", "cpu", "emu")


class Cell(NamedTuple):
    """A square of the coverage matrix. `op` may be qualified, as in "convert to f16"."""

    op: str
    format: str
    rounding: str = "nearest_even"


@dataclass(frozen=True, eq=False)
class InputSet:
    """One array for each input, in order. `kind` names the class of values."""

    kind: str
    arrays: tuple[Array, ...]


@dataclass(frozen=True)
class Devices:
    """Which of `interp`, `cpu` and `emu` run a case, and for which target if not for their own.

    Every other executor runs it as it would any case. The kernels of a case that `is_large` are
    compared with the reference alone, since the interpreter would take too long.
    """

    names: tuple[str, ...] = _OWN_DEVICES
    target: Target | None = None
    is_large: bool = False

    def leaves_out(self, device: str) -> bool:
        return device in _OWN_DEVICES and device not in self.names


@dataclass(frozen=True, eq=False)
class Case:
    """A program or launch with its inputs. `cells` has one entry for each output, or is empty.

    `derivations` are the transforms that led to the program, from the first to the last.
    """

    name: str
    function: Program | Launch
    inputs: tuple[InputSet, ...]
    cells: tuple[Cell, ...] = ()
    derivations: tuple[Derivation, ...] = ()
    devices: Devices = Devices()

    @property
    def math(self) -> Freedoms:
        return self.function.math
