"""The scales of quantized `[K, N]` weights, whose blocks run along N, for a product that sums across those blocks.

Each k has scales of its own, so not even one for a whole line can wait for the sums. A kernel decodes two neighbours
in a line, as they are stored, and transposes them afterwards.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir.dialects import arith

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode.decoders import Decoder, Factors, decoder_for, with_line_scale
from pallas_gemm._backends.mosaic.decode.scales import as_float
from pallas_gemm._backends.mosaic.ops import weight_scales
from pallas_gemm._backends.mosaic.ops.weight_scales import Held
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import Lowered
from pallas_gemm._backends.operands import scale_of_sums
from pallas_gemm._core import Scalar
from pallas_gemm._formats.qarray import QArray

_OF_LINES = "of_lines"


@dataclasses.dataclass(frozen=True)
class ScalesAcross:
    w: QArray
    dtype: np.dtype  # Of the decoded weights.

    @property
    def _of_lines(self) -> QArray | None:
        """A scale for each whole line, or a global one, in the guise of blocks of which a line has one."""
        scales = scale_of_sums(self.w)
        return None if scales is None else QArray.tree_unflatten("fp8_1x128", (None, scales))

    @property
    def decoder(self) -> Decoder:
        decoder = decoder_for(self.w, self.dtype)
        return decoder if self._of_lines is None else with_line_scale(decoder, self.dtype)

    def load(
        self,
        start: tuple[Scalar, Scalar, Scalar],
        shape: tuple[int, int],
        origin: Callable[[], tuple[Int, Int]],
        places: Sequence[int],
    ) -> Held[jax.Array]:
        """For the weights `[k, columns]` from (expert, k, column). A thread holds each k of `places` from `origin`."""

        def of(w: QArray) -> Held[jax.Array]:
            expert = start[0] if len(w.scales) > 1 else 0
            return weight_scales.load(w, (expert, *start[1:]), shape, origin, [(k, 0) for k in places], is_inside=False)

        return of(self.w) | ({} if (lines := self._of_lines) is None else {_OF_LINES: of(lines)["scales"]})

    def factors(self, held: Held[Lowered], place: int) -> Factors:
        """While a kernel is lowered: what `decoder` takes for one of the places."""
        inner = decoder_for(self.w, self.dtype)
        factors = weight_scales.factors(self.w, inner, held, place)
        if (lines := self._of_lines) is None:
            return factors
        scale = as_float(lines, Int.of(held[_OF_LINES][place]))
        return *factors, Int.bits_of(arith.mulf(scale, ptx.constant(scale.type, inner.remainder)))

    def decoded(self, values: jax.Array, held: Held[jax.Array]) -> jax.Array:
        """For a twin: `[columns, k]`, from stored `values [k, columns]`."""
        blocks = {name: entries for name, entries in held.items() if name != _OF_LINES}
        decoded = weight_scales.decoded(self.w, values, blocks, self.dtype)
        if _OF_LINES in held:
            scales = held[_OF_LINES][0].astype(jnp.float32) * decoder_for(self.w, self.dtype).remainder
            decoded = (decoded.astype(jnp.float32) * scales).astype(self.dtype)
        return decoded.T
