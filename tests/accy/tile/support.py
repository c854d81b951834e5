"""Short ways to make and run a tile kernel."""

import numpy as np

from accy import tile as t


def whole(pointer, shape):
    """The addresses of an array of `shape`."""
    return pointer + t.iota("i32", int(np.prod(shape))).reshape(shape)


def kernel_for(body, *arrays):
    """A kernel that stores what `body` makes of whole arrays, and its arguments."""
    made = []

    def loaded(pointers):
        results = body(*(whole(p, x.shape).load() for p, x in zip(pointers, arrays, strict=False)))
        return results if isinstance(results, tuple | list) else [results]

    t.define(*(t.pointer(x.dtype) for x in arrays))(lambda *pointers: made.extend(loaded(pointers)))
    outputs = [np.zeros(tile.shape, tile.format.dtype) for tile in made]

    @t.define(*(t.pointer(x.dtype) for x in (*arrays, *outputs)))
    def computed(*pointers):
        for out, tile in zip(pointers[len(arrays) :], loaded(pointers), strict=True):
            whole(out, tile.shape).store(tile)

    return computed, [*arrays, *outputs]


def computed(device, body, *arrays):
    kernel, args = kernel_for(body, *arrays)
    device.run(kernel, grid=1, args=args)
    return args[len(arrays) :]


def bits_but_of_nans(array):
    with np.errstate(invalid="ignore"):
        is_nan = array != array
    return is_nan.tolist(), array[~is_nan].tobytes()
