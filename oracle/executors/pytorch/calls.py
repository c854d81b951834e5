"""Calling PyTorch code, so that it is compiled once, and never runs eagerly unseen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any

from oracle.executors.interface import SkipError


class Written:
    """The function `f` that a source defines. A compile serves every call, as does its failure."""

    def __init__(self, source: str, **names: Any) -> None:
        self._source, self._namespace = source, {"__name__": "written", **names}
        self._function: Callable[..., Any] | None = None
        self._failure: tuple[Exception, TracebackType | None] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._failure:
            error, traceback = self._failure
            raise error.with_traceback(traceback)
        try:
            if self._function is None:
                exec(self._source, self._namespace)
                self._function = self._namespace["f"]
            return self._function(*arguments)
        except Exception as error:
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                self._failure = error, error.__traceback__
            raise


written = functools.lru_cache(maxsize=128)(Written)


def require_compiling() -> None:
    import torch

    def probe(x: Any) -> Any:
        return x + int(torch.compiler.is_compiling())

    if not torch.compile(probe, backend="eager")(torch.zeros((), device="cpu")):
        raise SkipError("torch.compile is turned off, as by TORCHDYNAMO_DISABLE or set_stance")
