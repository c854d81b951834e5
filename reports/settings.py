"""The form of a case's settings: what running it again takes, besides a program and inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from accy.ir import require
from reports.records import decode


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


class _Settings(NamedTuple):
    target: str | None = None
    allow: tuple[str, ...] = ()
    ulps: Mapping[str, float] = {}
    strict: bool = False
    checks: tuple[_Check, ...] = ()
    transform: _Transform | None = None
    has_outside_reference: bool = False


class _LaunchSettings(NamedTuple):
    grid: list[int]
    block: list[int]
    shared_bytes: int
    outputs: list[int]


def require_well_formed(settings: Mapping[str, Any], *, is_launch: bool) -> None:
    typed: _Settings = decode(_Settings, settings, "settings")
    if is_launch:
        decode(_LaunchSettings, settings, "settings")
        is_plain = not (typed.checks or typed.transform)
        require(is_plain, "bad_file", "settings: only a program has checks or a transform")
