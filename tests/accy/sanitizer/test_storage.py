import numpy as np

from accy.sanitizer import UNINITIALIZED, Storage


def test_a_copy_keeps_the_bytes_and_the_taint_that_it_was_made_with():
    storage = Storage(5)
    storage.data[:2] = 7
    storage.set_taint(slice(0, 2), None)
    saved = storage.copy()
    storage.set_taint(slice(2, 3), None)
    storage.upload(np.arange(5, dtype=np.uint8))
    storage.copy_from(saved, 0, 0, 5)
    assert storage.download(np.dtype(np.uint8)).tolist() == [7, 7, 0, 0, 0]
    assert storage.taint_of(slice(0, 5)).tolist() == [0, 0, *[UNINITIALIZED] * 3]
