import pytest

import accy


@pytest.fixture
def run(device):
    """Calls a function of tensors on the device."""
    return lambda fn, *args: accy.jit(fn, device=device)(*args)
