import os
import signal
import time
from dataclasses import dataclass, replace

import pytest

from oracle.running import pool
from oracle.running.pool import Ended, LocalPool, UnusableWorkerError


@dataclass(frozen=True)
class Script:
    """Each act gives its name and its process. One that is fatal gives the death in its place."""

    acts: tuple[str, ...]
    timeout: float = 600

    def results(self, mark):
        for act in self.acts:
            mark(act)
            if act == "hang":
                time.sleep(3600)
            if act == "exit":
                os._exit(7)
            if act == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if act == "raise":
                raise KeyError(lambda: "this does not pickle")
            mark(None)
            yield act, os.getpid()
            if act == "spoil":
                raise UnusableWorkerError

    def resumed(self, done, death):
        left = self.acts[done:]
        if death:
            left = (f"{death.kind} in {death.step}: {death.detail}", *left[1:])
        return replace(self, acts=left, timeout=600 if death else self.timeout)


@pytest.fixture
def perform():
    workers = LocalPool(1)

    def perform(*acts, **options):
        workers.submit(Script(acts, **options))
        results = []
        while not (results and isinstance(results[-1], Ended)):
            results += [result for _, result in workers.events(0.05)]
        return results

    yield perform
    workers.cancel()


@pytest.mark.parametrize(
    ("act", "words"),
    [
        ("exit", "crash in exit: It ended with status 7."),
        ("kill", "crash in kill: It was killed by SIGKILL."),
        ("spoil", "spoil"),
    ],
)
def test_a_job_goes_on_in_a_new_process_from_where_it_was(perform, act, words):
    first, second, third, end = perform("before", act, "after")
    assert (first[0], second[0], third[0], end) == ("before", words, "after", Ended())
    assert first[1] != third[1]


def test_a_step_that_takes_too_long_is_a_hang(perform):
    (words, _), _ = perform("hang", timeout=0.1)
    assert words.startswith("hang in hang: It was stopped after 0.1 s")


def test_any_exception_comes_back_with_its_traceback(perform):
    (end,) = perform("raise")
    assert str(end.error).startswith("KeyError: <function")
    assert "in results" in end.error.__notes__[0]


def test_a_worker_is_kept_until_it_has_done_its_share(perform, monkeypatch):
    monkeypatch.setattr(pool, "_RESULTS_PER_WORKER", 2)
    first, second, third = (perform("work")[0][1] for _ in range(3))
    assert first == second != third
    with pytest.raises(ProcessLookupError):
        os.kill(first, 0)
