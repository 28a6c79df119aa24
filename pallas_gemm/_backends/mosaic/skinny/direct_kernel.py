"""The skinny kernel without a ring, for one row or a short K, where filling one would take much of the time.

Its blocks are small and many. Each asks for all its operands at once, and the GPU deals them as they finish.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic import epilogue, ptx
from pallas_gemm._backends.mosaic.epilogue.store import DirectStore
from pallas_gemm._backends.mosaic.ops import launch
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.skinny.direct_plan import DirectPlan
from pallas_gemm._backends.mosaic.skinny.direct_products import Dots, Lines, ShortProducts
from pallas_gemm._backends.mosaic.skinny.kernel import own_tile
from pallas_gemm._backends.mosaic.skinny.partial_sums import ROWS
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Arrays


def run(plan: DirectPlan, arrays: Arrays, device: Device) -> jax.Array:
    """`arrays` come from `operands.prepared`."""
    places = plan.config.tile_n * plan.x_rows * plan.warpgroups * 4
    return launch.launch(
        functools.partial(_block, plan),
        arrays,
        out=plan.problem.out,
        scratch=lambda: plgpu.SMEM((places,), jnp.float32) if plan.is_dot else None,
        clusters=plan.tiles,
        cluster_size=1,
        threads=1 if device.simulated else plan.warpgroups,
        name="pallas_gemm_skinny_direct",
        simulated=device.simulated,
    )


def _block(plan: DirectPlan, refs: Arrays, out: Any, places: Any) -> None:
    products = Dots(plan, places) if plan.is_dot else ShortProducts(plan)
    launch.declare_accumulators(products.registers)
    tile, overlap = own_tile(plan), DependentLaunch(plan.config.dependent_launch)
    sources = [operands.weight_source(plan.problem, refs.w, tile.column, part) for part in range(plan.parts)]
    weights = [Lines(source, jnp.int32(tile.expert), column) for source, column in sources]
    x = Lines(refs.x, jnp.int32(tile.batch), tile.row)
    overlap.start()
    store = DirectStore(plan.problem, epilogue.layout_for(plan.problem, refs), out, ROWS, plan.out_width)
    finish = epilogue.TileEpilogue(refs, store, tile, plan.strips)
    ahead = finish.load_ahead()
    if launch.interpreting():
        finish.write(functools.partial(_interpret, plan, weights, x), plan.tile_m, ahead, position=0)
        return

    def take_round(index: Any, _: Any) -> None:
        first_k = jnp.int32(index * (plan.stages * plan.config.tile_k))
        native(lambda _, weights, x, k: products.emit_round(weights, x, ptx.Int.of(k)), weights, x, first_k)

    native(lambda _: ptx.zero_accumulators(range(products.registers)))
    if plan.rounds == 1:
        take_round(0, None)
    else:
        launch.plain_loop(plan.rounds, take_round, None)
    overlap.end()
    products.finish(lambda: finish.write(products.read, plan.tile_m, ahead, position=0))


def _interpret(plan: DirectPlan, weights: list[Lines], x: Lines, block: int, top: int, rows: int) -> jax.Array:
    """The twin of all rounds, and of reading one fragment."""

    def gathered(lines: Lines, skipped: int, count: int) -> jax.Array:
        matrix = lines.array[lines.lead].astype(jnp.float32)
        return matrix[jnp.minimum(lines.first + skipped + lax.iota(jnp.int32, count), len(matrix) - 1)]

    strip, part = divmod(block, plan.parts)
    left, right = gathered(weights[part], strip * COLUMNS, COLUMNS), gathered(x, top, rows)
    return jnp.dot(left, right.T, precision=lax.Precision.HIGHEST)
