"""The pytest plugin. Every project's test run loads it, so it acts only once a test uses accy."""

from __future__ import annotations

import argparse
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from accy_startup import marker
from accy_startup.imports import why_hidden
from accy_startup.listener import Listener, listener, listeners

if TYPE_CHECKING:
    from accy.runtime.device import Device
    from oracle.plugin.batches import Batch
    from oracle.plugin.triage import Triage
    from oracle.running.pool import Pool

_DEVICES = "interp", "cpu", "emu", "cuda"
# The attribute of a test's own report that carries accy's, from an xdist worker as from here.
_PARCEL = "accy_parcel"
_OPTIONS = "--accy-on", "--accy-seed", "--accy-profile", "--accy-out"
_FIXTURES = frozenset({"accy_device", "accy_batch", "accy_seed", "accy_profile"})


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("accy", "judging programs with accy").addoption
    add(
        "--accy-on",
        action="extend",
        type=_names,
        metavar="NAMES",
        help="Executors. Default: interp,cpu,emu, and cuda on a GPU.",
    )
    add("--accy-seed", type=_seed, default=0, metavar="N", help="Fixes all generated values.")
    add(
        "--accy-profile",
        choices=("quick", "nightly"),
        default="quick",
        help="How much of the suites to run. Default: quick.",
    )
    add(
        "--accy-out",
        default="accy-report",
        metavar="DIR",
        help="Where to save the report. Default: accy-report, if there is anything to tell.",
    )


def _names(text: str) -> list[str]:
    if names := list(filter(None, map(str.strip, text.split(",")))):
        return names
    raise argparse.ArgumentTypeError(f"name an executor, such as {','.join(_DEVICES)}")


def _seed(text: str) -> int:
    if text.strip().isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0")


def _on(config: pytest.Config) -> tuple[str, ...] | None:
    return tuple(dict.fromkeys(config.option.accy_on or ())) or None


def pytest_configure(config: pytest.Config) -> None:
    if names := _on(config):
        if message := why_hidden():
            raise pytest.UsageError(f"--accy-on: {message}")
        from accy.ir import AccyError
        from oracle.executors.registry import executor_names, require_known

        try:
            for name in names:
                require_known(name, executor_names())
        except AccyError as error:
            raise pytest.UsageError(f"--accy-on: {error}") from None
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Collector(config), "accy-collector")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """A case of `accy emulate` holds its kernel as it was, so it runs only if it is named."""
    if not all((collection_path / name).is_file() for name in ("case.json", "memory.npz")):
        return None
    named = {Path(config.invocation_params.dir, each).resolve() for each in config.args}
    return named.isdisjoint(collection_path.parents[:2]) or None


def pytest_collectstart(collector: pytest.Collector) -> None:
    if isinstance(collector, pytest.Module):
        marker.register_for(collector.path, collector.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config = metafunc.config
    if _is_open(metafunc, "accy_device"):
        marker.register(config)
        devices = [
            pytest.param(name, marks=[pytest.mark.cuda] if name.startswith("cuda") else [])
            for name in _on(config) or _DEVICES
        ]
        metafunc.parametrize("accy_device", devices, indirect=True)
    if _is_open(metafunc, "accy_batch"):
        _require_unhidden()
        from oracle.plugin.batches import units

        batches = units(config.option.accy_profile, config.option.accy_seed)
        ids = [f"{unit.suite}-{unit.batch}" for unit in batches]
        metafunc.parametrize("accy_batch", batches, indirect=True, ids=ids)


def _is_open(metafunc: pytest.Metafunc, fixture: str) -> bool:
    """Whether the test uses the fixture, and has not chosen its values itself."""
    if fixture not in metafunc.fixturenames:
        return False
    marks = metafunc.definition.iter_markers("parametrize")
    chosen = (mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in marks)
    return not any(fixture in (_names(x) if isinstance(x, str) else x) for x in chosen)


def _require_unhidden() -> None:
    if message := why_hidden():
        pytest.fail(message, pytrace=False)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if any(name.startswith("cuda") for name in _on(config) or ()):
        return  # the user asked for the GPU, so a test that needs it must not be skipped
    for item in items:
        if reason := marker.why_skipped(item):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture
def accy_device(request: pytest.FixtureRequest) -> Device:
    """A new device of each kind in turn. A missing one is skipped, unless --accy-on names it."""
    import accy

    try:
        return accy.device(request.param)
    except accy.AccyError as error:
        if error.kind != "no_device":
            raise
        reason = str(error)
    if request.param in (_on(request.config) or ()):
        pytest.fail(f"--accy-on: {reason}", pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def accy_seed(pytestconfig: pytest.Config) -> int:
    """The value of --accy-seed."""
    return int(pytestconfig.option.accy_seed)


@pytest.fixture(scope="session")
def accy_profile(pytestconfig: pytest.Config) -> str:
    """The value of --accy-profile: "quick" or "nightly"."""
    return str(pytestconfig.option.accy_profile)


@pytest.fixture
def accy_batch(request: pytest.FixtureRequest, _accy_pool: Pool) -> Batch:
    """Each batch of the generated suites that --accy-profile takes. `.check()` judges it."""
    from oracle.plugin.batches import Batch

    return Batch(request.param, _accy_pool)


@pytest.fixture(scope="session")
def _accy_pool() -> Iterator[Pool]:
    _require_unhidden()
    from oracle.running.pool import LocalPool

    pool = LocalPool(1)
    yield pool
    pool.cancel()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    listeners.append(Listener(_on(item.config), item.config.option.accy_seed))
    try:
        return (yield)
    finally:
        listeners.pop()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    outcome = yield
    # A report of a saved case's own test would replace the report that the case belongs to.
    if (heard := listener().heard) and not item.path.with_name("case.json").exists():
        from oracle.plugin.triage import pack

        has_fixture = not _FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
        setattr(outcome, _PARCEL, (pack(heard, outcome.nodeid), has_fixture))
        heard.clear()
    return outcome


def _has_option(config: pytest.Config) -> bool:
    """Whether one was given, even at its default value."""
    added = *config.getini("addopts"), *os.environ.get("PYTEST_ADDOPTS", "").split()
    return any(str(each).startswith(_OPTIONS) for each in (*config.invocation_params.args, *added))


class _Collector:
    """The side of the process that the user started, which alone writes."""

    def __init__(self, config: pytest.Config) -> None:
        self._folder = Path(config.invocation_params.dir, config.option.accy_out)
        self._seed, self._on = config.option.accy_seed, _on(config) or ()
        self._triage: Triage | None = None
        self._is_wanted = _has_option(config)
        self._summary = ""

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        if self._is_wanted and not (session.config.option.collectonly or why_hidden()):
            from reports.checkpoints import supersede

            supersede(self._folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if parcel := vars(report).pop(_PARCEL, None):
            from oracle.plugin.triage import Triage

            self._triage = self._triage or Triage(self._folder, self._seed, self._on)
            packed, has_fixture = parcel
            self._is_wanted |= has_fixture or report.failed
            self._triage.add(
                packed, report.nodeid, is_expected=not report.failed, is_wanted=self._is_wanted
            )

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._triage:
            is_interrupted = exitstatus == pytest.ExitCode.INTERRUPTED
            self._summary = self._triage.finish(is_interrupted, is_wanted=self._is_wanted)
            if exitstatus == pytest.ExitCode.OK and self._triage.has_idle_executor:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._summary:
            terminalreporter.write_line(f"accy: {self._summary}")
