"""Programs from and to other formats. Each format has a package.

Importers share `lowerings`, and writers share `exporting`.
"""

from accy.interop.onnx import to_onnx
from accy.interop.pytorch import from_torch
from accy.interop.stablehlo.reading import from_jax, from_stablehlo
from accy.interop.stablehlo.writing import to_stablehlo

__all__ = ["from_jax", "from_stablehlo", "from_torch", "to_onnx", "to_stablehlo"]
