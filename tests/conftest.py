import pytest

import accy


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' thousands of kernels out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["interp", "cpu", "emu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each device in turn. Without a GPU, cuda is skipped with the driver's reason."""
    try:
        return accy.device(request.param)
    except accy.AccyError as error:
        if request.param == "cuda" and error.kind == "no_device":
            pytest.skip(str(error))
        raise
