from hypothesis import given

from tests.fuzz.stored_files import SAMPLES, read
from tests.fuzz.support import damaged, quick


def test_each_sample_is_taken_by_one_reader():
    assert list(map(read, SAMPLES)) == [1] * len(SAMPLES)


@quick(200)
@given(damaged(SAMPLES))
def test_a_damaged_file_is_shown_or_is_refused_by_name(data):
    read(data)
