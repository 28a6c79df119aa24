"""16-bit rows times 8-bit or 4-bit weights, which are decoded in registers and never written out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.decode import weight_scales
from pallas_gemm._backends.mosaic.decode.decoders import DECODERS, Decoder
from pallas_gemm._backends.mosaic.ops import fragments, tma, wgmma
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.ops.launch import INT, gather_warps, interpreting
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.sm90.mainloops import Step, decoded_products
from pallas_gemm._backends.mosaic.sm90.mainloops.decoded_products import DecodedProducts
from pallas_gemm._backends.mosaic.sm90.plan import Plan
from pallas_gemm._backends.mosaic.sm90.stages import Stages
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._formats.codec import decode
from pallas_gemm._formats.qarray import QArray


@dataclasses.dataclass(frozen=True)
class DecodingMainloop:
    """Its state is the sums, and the bits of the coming step's scales."""

    stages: Stages
    waits_ahead: ClassVar[bool] = False

    @staticmethod
    def registers(plan: Plan) -> int:
        return wgmma.Accumulators.of(plan).count

    @property
    def _plan(self) -> Plan:
        return self.stages.plan

    @property
    def _decoder(self) -> Decoder:
        return DECODERS[self._plan.problem.w_type]

    def _load_scales(self, step: Any) -> Any:
        places = functools.partial(decoded_products.scale_places, self._plan)
        return weight_scales.load(self.stages, step, places, count=len(decoded_products.held_scales(self._plan)))

    def start(self) -> Any:
        sums = wgmma.Accumulators.of(self._plan).unset()
        if self._plan.by_mma and not interpreting():
            native(lambda _: ptx.zero_accumulators(range(self.registers(self._plan))))
        return sums, self._load_scales(0)

    def multiply(self, state: Any, step: Step) -> Any:
        (sums, scales), plan = state, self._plan
        next_scales = self._load_scales(step.index + 1)
        if plan.by_mma:
            gather_warps()  # Unlike wgmma, nothing else keeps them in step.
            step.release_previous()
        if interpreting():
            sums = self._interpret(sums, step)
        elif plan.by_mma:
            self._with_quickest_decoder(scales, functools.partial(self._by_mma, step, scales))
        else:
            self._emit(step, scales, self._decoder, lambda products, index: products.by_wgmma(accumulate=index))
        if not plan.by_mma:
            step.release_previous()
        return sums, next_scales

    def _floats(self, scale_bits: Any) -> list[list[Any]]:
        return [
            [weight_scales.as_float(self.stages.source(block), Int.of(each)) for each in bits]
            for block, bits in enumerate(scale_bits)
        ]

    def _with_quickest_decoder(self, scales: Any, action: Callable[[Decoder], None]) -> None:
        if self._decoder.shortcut is None:
            action(self._decoder)
            return
        limit, quicker = self._decoder.shortcut

        def lanes_over_limit(_: Any, scale_bits: Any) -> Any:
            over = [ptx.exceeds(scale, limit) for block in self._floats(scale_bits) for scale in block]
            return ptx.count_lanes(functools.reduce(Int.__or__, over)).as_scalar()

        fits = native(lanes_over_limit, scales, results=INT) == 0
        lax.cond(fits, lambda: action(quicker), lambda: action(self._decoder))

    def _by_mma(self, step: Step, scales: Any, decoder: Decoder) -> None:
        plan = self._plan

        def span(start: int) -> None:
            self._emit(step, scales, decoder, lambda products, _: products.by_mma(start))

        for start in range(0, plan.depth, decoded_products.SPAN):
            always_holds_some_k = (plan.all_steps - 1) * plan.depth + start < plan.problem.k
            holds_some_k = always_holds_some_k or self.stages.along_k(step.index) < plan.all_steps - 1
            pl.when(holds_some_k)(functools.partial(span, start))

    def _emit(self, step: Step, scales: Any, decoder: Decoder, action: Callable[[DecodedProducts, Int], None]) -> None:
        plan, (w, x, _) = self._plan, self.stages.buffers

        def emit(_: Any, scale_bits: Any, *places: Any) -> None:
            w, w_row, x, x_row, index = map(Int.of, places)
            held = decoded_products.held_scales(plan)
            multipliers = [
                dict(zip(held, map(decoder.multiplier, each), strict=True)) for each in self._floats(scale_bits)
            ]
            w, x = w + w_row * plan.w_row_bytes, x + x_row * tma.ROW_BYTES
            action(DecodedProducts(plan, decoder, step.rows, w, x, multipliers), index)

        native(emit, scales, w, self.stages.w_row(step.slot), x, self.stages.x_row(step.slot), step.index)

    def _interpret(self, sums: Any, step: Step) -> Any:
        stages, plan, (w, x, _) = self.stages, self._plan, self.stages.buffers
        format, blocks = plan.problem.w_format, []
        for block in range(plan.blocks):
            values = w[pl.ds(stages.w_row(step.slot) + block * COLUMNS, COLUMNS)]
            if format:
                scales = weight_scales.interpret_load(stages, block, step.index)
                global_scale = 1.0 if format.has_global_scale else None
                values = decode(QArray(values, scales, format.by_row.name, global_scale), x.dtype)
            blocks.append(values if plan.problem.transpose_rhs else values.T)
        boxes = [x[pl.ds(stages.x_row(step.slot, box), step.rows)] for box in range(plan.x_boxes)]
        return wgmma.interpret_product(sums, jnp.concatenate(blocks), jnp.concatenate(boxes, axis=1), step.index)

    def finish(self) -> None:
        if self._plan.by_mma:
            gather_warps()
        else:
            wgmma.wait(pending=0)

    def reader(self, state: Any) -> Callable[[int, int, int], jax.Array]:
        read = functools.partial(wgmma.Accumulators.of(self._plan).read, state[0])
        format = self._plan.problem.w_format
        if format is None or not format.has_global_scale:
            return read

        def factors(block: int) -> jax.Array:
            w, column = self.stages.weights(block * COLUMNS)
            start = self.stages.tile.expert, 0, column
            scales = fragments.load(fragments.PLAIN, self._plan.store_rows, w.global_scale, start, transposed=True)
            return scales if interpreting() else scales * self._decoder.remainder

        loaded = [factors(block) for block in range(self._plan.blocks)]
        return lambda block, top, rows: read(block, top, rows) * loaded[block][:, :rows]
