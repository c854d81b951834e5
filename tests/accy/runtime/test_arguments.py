import math

import numpy as np
import pytest

import accy
from accy.runtime.arguments import as_scalar


@pytest.mark.parametrize(
    "number",
    [0.1, -0.0, 1 + 2**-24, 1 + 3 * 2**-24, 2**-150, -3 * 2**-150, accy.f32.max, math.inf],
)
def test_a_float_argument_is_rounded_as_its_format_rounds(number):
    assert as_scalar(accy.f32, number).view(np.uint32) == accy.f32.encode(number)


def test_a_float_argument_that_overflows_is_refused():
    with pytest.raises(accy.AccyError, match="does not fit"):
        as_scalar(accy.f32, -1e39)
