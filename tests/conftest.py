import pytest

import accy


@pytest.fixture(params=["interp", "cpu", "emu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each device in turn. Without a GPU, cuda is skipped with the driver's reason."""
    try:
        return accy.device(request.param)
    except accy.AccyError as error:
        if request.param == "cuda" and error.kind == "no_device":
            pytest.skip(str(error))
        raise
