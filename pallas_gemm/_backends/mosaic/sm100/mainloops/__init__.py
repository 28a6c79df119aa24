"""The SM100 kernel's mainloops. All that depends on the operands' types is in one of them."""

from pallas_gemm._backends.mosaic.sm100.mainloops.across_blocks import AcrossBlocksMainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.base import Mainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.block_scaled import BlockScaledMainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.blockwise import BlockwiseMainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.decoding import DecodingMainloop
from pallas_gemm._backends.mosaic.sm100.mainloops.plain import PlainMainloop
from pallas_gemm._core import Problem

_BEST_FIRST: tuple[type[Mainloop], ...] = (
    AcrossBlocksMainloop,
    PlainMainloop,
    BlockScaledMainloop,
    BlockwiseMainloop,
    DecodingMainloop,
)


def mainloop_for(problem: Problem) -> type[Mainloop]:
    return next(each for each in _BEST_FIRST if each.accepts(problem))
