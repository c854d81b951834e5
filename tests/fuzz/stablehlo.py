"""StableHLO text: the limits that are checked before jaxlib parses it, and all that follows."""

import accy
import accy.interop.stablehlo.reading.mlir
from accy.interop.stablehlo.reading import for_checking
from tests.accy.programs import floats, softmax
from tests.fuzz.support import fuzz

_WRITTEN = """
#here = loc("model.py":3:1)
#called = loc(callsite("f"(#here) at fused[#here, unknown]))
!pair = tuple<tensor<2xbf16>, tensor<i32>>
func.func private @data() -> tensor<2xbf16> {
  %c = stablehlo.constant dense<[1.5, 0x7F80]> : tensor<2xbf16> loc(#called)
  return %c : tensor<2xbf16>
}
func.func @main(%i: tensor<i32>) -> tensor<2xbf16> {  // a comment (
  %x = call @data() : () -> tensor<2xbf16>
  %t = stablehlo.tuple %x, %i : !pair
  %y = stablehlo.get_tuple_element %t[0] : (!pair) -> tensor<2xbf16>
  %h = stablehlo.constant dense<"0xC03F807F"> : tensor<2xbf16>
  %p = stablehlo.constant dense<[true, false]> : tensor<2xi1>
  %a = chlo.atan %y : tensor<2xbf16> -> tensor<2xbf16> loc("a\\22b"(#here))
  %z = stablehlo.select %p, %a, %h : tensor<2xi1>, tensor<2xbf16>
  stablehlo.custom_call @check.expect_close(%z, %h) {max_ulp_difference = 2 : i64}
    : (tensor<2xbf16>, tensor<2xbf16>) -> ()
  return %z : tensor<2xbf16>
}
"""
_CONVOLUTION = """
func.func @main(%x: tensor<1x2x5xf32>, %w: tensor<2x1x2xf32>) -> tensor<1x2x3xf32> {
  %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0],
    window = {stride = [2], pad = [[1, 1]], rhs_dilate = [1], reverse = [true]}
    {batch_group_count = 1 : i64, feature_group_count = 2 : i64}
    : (tensor<1x2x5xf32>, tensor<2x1x2xf32>) -> tensor<1x2x3xf32>
  return %y : tensor<1x2x3xf32>
}
"""
_X, _IDS = floats(row=2, col=3), accy.spec(accy.i32, id=2)
_EXPORTED = [
    accy.trace(softmax, _X),
    accy.trace(lambda x, ids: x.scatter_add(ids, x.gather(ids, "col"), "col"), _X, _IDS),
    accy.trace(lambda x: accy.scan(lambda c, y: (c + y, c), 0.0, x.sum("row"), axis="col"), _X),
    accy.trace(lambda x: x.pad(1, col=(1, 0, 1)).cumsum("col").contract(x.sum("col"), "row"), _X),
]
SAMPLES = [text.encode() for text in (_WRITTEN, _CONVOLUTION, *map(accy.to_stablehlo, _EXPORTED))]


def read(data: bytes):
    try:
        for_checking(data.decode(errors="replace"), "f.mlir")
    except accy.AccyError as error:
        if not (error.source or "f.mlir" in error.message):
            raise


if __name__ == "__main__":
    fuzz(read, SAMPLES, "accy.interop")
