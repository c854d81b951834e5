import importlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.support import damaged, quick

pytestmark = pytest.mark.extras


def target():
    """Imported late, so that a run without the extras does not load JAX to collect this."""
    pytest.importorskip("jax")
    return importlib.import_module("tests.fuzz.stablehlo")


@quick(200)
@given(st.deferred(lambda: damaged(target().SAMPLES)))
def test_damaged_text_is_refused_with_its_file_or_is_valid(data):
    target().read(data)
