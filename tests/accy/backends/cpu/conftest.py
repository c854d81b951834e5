import pytest

import accy
from accy.backends.cpu.toolchain import host_targets


@pytest.fixture(params=[target.name for target in host_targets()])
def cpu(request):
    """The cpu device for each target that this machine runs."""
    return accy.device("cpu", target=request.param)
