"""The files here are not named test_*: test_emulate.py has pytest run them under the stand-in."""

import gc

import pytest
from cuda.bindings import driver as cuda

from fakegpu.driver import entries
from fakegpu.driver.machine import Machine
from fakegpu.driver.state import Driver


@pytest.fixture(scope="session")
def _quick_collections():
    gc.freeze()


@pytest.fixture
def install(_quick_collections):
    """A function that gives the process a new driver, for a machine with the fields given."""
    cuda.cuDriverGetVersion()
    original = entries.driver
    assert original, "run this under accy emulate"

    def install(**fields):
        entries.driver = Driver(Machine(**fields))
        return entries.driver

    gc.collect()  # so that no finalizer calls a driver which is not its own
    yield install
    gc.collect()
    entries.driver = original
