from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.programs import read, samples
from tests.fuzz.support import damaged, quick


@quick(400)
@given(st.deferred(lambda: damaged(samples(6))))
def test_damaged_text_is_refused_with_its_place_or_is_valid(data):
    read(data)
