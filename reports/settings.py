"""The form of a case's settings: what running it again takes, besides a program and inputs."""

from __future__ import annotations

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from accy.ir import require
from reports.records import decode


class Standard(StrEnum):
    """What results are held to."""

    DEFAULT = "default"
    ACCURACY = "accuracy"

    @classmethod
    def of(cls, name: object) -> Standard:
        message = f"{name!r} is not a standard. Use {' or '.join(cls)}."
        require(name in tuple(cls), "bad_operand", message)
        return cls(str(name))


class _Transform(NamedTuple):
    name: str
    fixed: list[str]
    size: int


class _Check(NamedTuple):
    name: str
    place: str
    tolerance: float
    output: int
    expected: Any


class Identity(NamedTuple):
    """Digests of a user's `code`, and of that with its launch and reference, before any reducing.

    `lines` are a kernel's source lines, in the order in which its code first reaches them.
    """

    code: str
    case: str
    lines: tuple[str, ...] = ()


class _Settings(NamedTuple):
    target: str | None = None
    allow: tuple[str, ...] = ()
    ulps: Mapping[str, float] = {}
    strict: bool = False
    checks: tuple[_Check, ...] = ()
    transform: _Transform | None = None
    has_outside_reference: bool = False
    # Whether it is a race between launches, copies or the host, which no saved launch shows.
    needs_whole_program: bool = False
    # Whether the fault is in a run of the PyTorch function that the program was imported from.
    needs_function: bool = False
    identity: Identity | None = None
    standard: Standard = Standard.DEFAULT
    # That of the statistical test, for a case that may need one.
    seed: int = 0
    # Whether its kernels are too large to compare with the interpreter.
    is_large: bool = False


class _LaunchSettings(NamedTuple):
    grid: list[int]
    block: list[int]
    shared_bytes: int
    outputs: list[int]
    scratch: tuple[int, ...] = ()
    # For each argument: nothing, or its allocation, its offset and its strides, in bytes.
    layouts: tuple[Any, ...] = ()


def identity_in(settings: Mapping[str, Any]) -> Identity | None:
    saved = settings.get("identity")
    return Identity(saved["code"], saved["case"], tuple(saved.get("lines", ()))) if saved else None


def require_well_formed(settings: Mapping[str, Any], *, is_launch: bool) -> None:
    typed: _Settings = decode(_Settings, settings, "settings")
    if is_launch:
        for row in decode(_LaunchSettings, settings, "settings").layouts:
            is_row = isinstance(row, list | tuple) and len(row) != 1
            is_sound = is_row and all(type(x) is int and abs(x) < 2**48 for x in row)
            require(is_sound, "bad_file", "settings.layouts must be lists of integers")
        is_plain = not (typed.checks or typed.transform)
        require(is_plain, "bad_file", "settings: only a program has checks or a transform")
