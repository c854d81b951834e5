import pytest

import accy


@pytest.fixture(params=["interp", "emu"])
def device(request):
    return accy.device(request.param)
