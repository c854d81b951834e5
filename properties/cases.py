"""What a suite yields: something to run, the inputs to run it on, and what it stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from accy.ir import Array, Freedoms, Program
from properties.launches import Launch
from properties.transforms import Derivation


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

    @property
    def math(self) -> Freedoms:
        return self.function.math
