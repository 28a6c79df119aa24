"""16-bit rows times quantized `[K, N]` weights, as `dx` meets them. The transform warps transpose what they decode."""

from pallas_gemm._backends.mosaic.ops.scales_across import ScalesAcross
from pallas_gemm._backends.mosaic.ops.tcgen05.decode_across import DecodeAcross
from pallas_gemm._backends.mosaic.sm100.mainloops.decoding import DecodingMainloop
from pallas_gemm._core import Arrays, Problem


class AcrossBlocksMainloop(DecodingMainloop):
    _decode = DecodeAcross

    @staticmethod
    def accepts(problem: Problem) -> bool:
        return problem.sums_across_blocks

    @property
    def depth(self) -> int:
        """A thread holds scales for every 16 elements of it."""
        return self.config.tile_k or min(super().depth, 128)

    def remainder(self, refs: Arrays) -> float:
        return ScalesAcross(refs.w[0], self.x_dtype).decoder.remainder
