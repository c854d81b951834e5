import gc
import os

import pytest

# Each core has a worker. Idle BLAS threads spin, and would take time from the others.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# At the default pace, a tenth of a run goes to garbage collection.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' thousands of kernels out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _bytecode(tmp_path_factory):
    """Where none may be written beside the source, each child process would compile all of it."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("PYTHONDONTWRITEBYTECODE"):
            patch.delenv("PYTHONDONTWRITEBYTECODE")
            patch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.mktemp("bytecode")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _plain_pytest():
    """Some tests run pytest and read what it prints, which this run's options would change."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTEST_ADDOPTS", raising=False)
        yield


@pytest.fixture
def device(accy_device):
    return accy_device
