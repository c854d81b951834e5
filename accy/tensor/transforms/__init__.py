"""Derivatives and batching. Each traces a function to a region, and rewrites that by a table.

Forward mode (`forward`, with the rules of `derivatives` and `tangents`) adds ops that are linear
in the tangents. Reverse mode transposes those (`backward`, with the rules of `cotangents`).
"""

from accy.tensor.transforms.functions import grad, jvp, value_and_grad, vmap

__all__ = ["grad", "jvp", "value_and_grad", "vmap"]
