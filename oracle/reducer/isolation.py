"""A predicate in a process of its own, for executors that may crash or hang on a candidate."""

from __future__ import annotations

import multiprocessing
import signal
from types import TracebackType
from typing import Self

from pebble import ProcessExpired, ProcessPool

from accy.ir import Array, Program
from oracle.reducer.search import Predicate
from properties import Launch


class Isolated:
    """Asks `still_fails`, which must pickle, in a worker that is replaced when it is lost.

    If the worker dies the answer is `on_death`, and after `timeout` seconds it is `on_hang`.
    """

    def __init__(
        self,
        still_fails: Predicate,
        timeout: float,
        *,
        on_death: bool = False,
        on_hang: bool = False,
    ) -> None:
        self.still_fails = still_fails
        self.timeout = timeout
        self.on_death = on_death
        self.on_hang = on_hang
        # Ctrl-C reaches the worker too, and is the parent's to handle.
        self._pool = ProcessPool(
            1,
            initializer=signal.signal,
            initargs=[signal.SIGINT, signal.SIG_IGN],
            context=multiprocessing.get_context("spawn"),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self._pool.join()

    def __call__(self, function: Program | Launch, inputs: tuple[Array, ...]) -> bool:
        future = self._pool.schedule(self.still_fails, [function, inputs], timeout=self.timeout)
        try:
            return bool(future.result())
        except ProcessExpired:
            return self.on_death
        except TimeoutError:
            return self.on_hang
