"""The Triton kernel: each block finds its tile, sums over K, and stores the epilogue's result."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.operands import FLOATS, allows_tf32, as_float, gate_and_up_are_interleaved
from pallas_gemm._backends.triton import pointwise
from pallas_gemm._backends.triton.arithmetic import multiply_add, scale_add
from pallas_gemm._backends.triton.launch import launch
from pallas_gemm._backends.triton.memory import Run, load_side, store
from pallas_gemm._backends.triton.operands import Strip
from pallas_gemm._backends.triton.plan import FNUZ, Plan, chiplets
from pallas_gemm._backends.triton.tiles import find_tile, spread_over_chiplets
from pallas_gemm._core import SKIPPED, Arrays, Ref, Scalar, Tile, ceil_div


def run(plan: Plan, arrays: Arrays) -> jax.Array:
    problem, schedule = plan.problem, plan.schedule(fills=arrays.fill is not None)

    def body(block: Scalar, refs: Arrays, out: Ref) -> None:
        index = spread_over_chiplets(block, schedule.most_tiles, chiplets(plan.device))
        tile = find_tile(schedule, index, refs.groups)
        work = _Work(plan, refs, out, tile)
        if refs.groups is None:
            work.compute()
            return
        pl.when((tile.rows > 0) & (tile.expert != SKIPPED))(work.compute)
        if refs.fill is not None:
            pl.when(tile.expert == SKIPPED)(work.fill)

    # XLA casts a float8 result, because Triton saturates where JAX gives NaN.
    out = problem.out if problem.out_dtype in FLOATS else problem.out.update(dtype=jnp.float32)
    inputs = _prepared(arrays, problem.out_dtype)
    result = launch("pallas_gemm_triton", body, inputs, out, schedule.most_tiles, plan.config, plan.device)
    return result.astype(problem.out_dtype)


def _prepared(arrays: Arrays, out_dtype: np.dtype) -> Arrays:
    """Gives the side arrays types that the kernel loads. `x` and `w` are never copied."""
    groups, fill = arrays.groups, arrays.fill
    if groups is not None and groups.num_active is not None:
        groups = dataclasses.replace(groups, num_active=groups.num_active.reshape(1))
    if fill is not None and fill.dtype not in FLOATS:
        fill = fill.astype(out_dtype).astype(jnp.float32)
    biases = tuple(as_float(bias, jnp.float32) for bias in arrays.bias)
    return arrays._replace(bias=biases, groups=groups, fill=fill)


def _factors(scales: list[jax.Array | None]) -> list[jax.Array]:
    """Shapes the scales of a tile's rows and of its columns so that they broadcast."""
    return [jnp.expand_dims(each, 1 - axis) for axis, each in enumerate(scales) if each is not None]


@dataclasses.dataclass(frozen=True)
class _Work:
    """Computes or fills one tile of the result."""

    plan: Plan
    refs: Arrays
    out: Ref
    tile: Tile

    @property
    def _rows(self) -> Run:
        problem, height = self.plan.problem, self.plan.config.tile_m
        is_whole = problem.groups is None and problem.m % height == 0
        return Run(self.tile.row, height, None if is_whole else self.tile.row + self.tile.rows)

    @property
    def _columns(self) -> Run:
        """These columns are computed. Where planes meet, fewer are stored."""
        problem, width = self.plan.problem, self.plan.out_columns
        is_whole = not problem.plane_splits and problem.out_n % width == 0
        return Run(self.tile.column, width, None if is_whole else problem.out_n)

    def _sources(self, refs: tuple[Ref, ...]) -> list[tuple[Ref, Run]]:
        """Where the weights or biases of the tile's columns are. Gate and up are apart unless they interleave."""
        problem, columns = self.plan.problem, self._columns
        if gate_and_up_are_interleaved(problem, refs):
            return [(refs[0], Run(2 * columns.start, 2 * columns.size, columns.end and problem.n))]
        if problem.gating and len(refs) == 1:
            return [(refs[0], columns), (refs[0], columns.shifted(problem.out_n))]
        return [(ref, columns) for ref in refs]

    def _gate_and_up(self, parts: list[jax.Array]) -> list[jax.Array]:
        if self.plan.problem.gating and len(parts) == 1:
            return list(jnp.unstack(parts[0].reshape(len(parts[0]), -1, 2), axis=-1))
        return parts

    def _products(self) -> list[jax.Array]:
        plan, tile, problem, config = self.plan, self.tile, self.plan.problem, self.plan.config
        x = Strip(plan, self.refs.x, (self._rows.shifted(tile.batch * problem.m), tile.plane))
        sources = self._sources(self.refs.w)
        weights = [Strip(plan, ref, (tile.expert, columns), problem.transpose_rhs) for ref, columns in sources]
        order = slice(None, None, -1 if config.swap_operands else 1)
        tf32 = bool(allows_tf32(problem.precision))

        def add_step(step: Scalar, totals: list[jax.Array]) -> list[jax.Array]:
            rows, row_scales = x.tile(step), x.sum_scales(step)

            def add(w: Strip, total: jax.Array) -> jax.Array:
                left, right = (rows, w.tile(step))[order]
                if not (factors := _factors([row_scales, w.sum_scales(step)][order])):
                    return multiply_add(left, right.T, total, tf32=tf32)
                sums = multiply_add(left, right.T, jnp.zeros_like(total), tf32=tf32)
                return scale_add(sums, factors[0] * factors[1] if len(factors) == 2 else factors[0], total)

            return list(map(add, weights, totals))

        totals = [jnp.zeros((config.tile_m, columns.size)[order], jnp.float32) for _, columns in sources]
        if problem.k:
            totals = lax.fori_loop(0, ceil_div(problem.k, config.tile_k), add_step, totals)
        if plan.dtype == FNUZ:  # Both operands were halved.
            totals = [4 * total for total in totals]
        factors = [_factors([x.total_scales(), w.total_scales()][order]) for w in weights]
        totals = [math.prod(each, start=total) for total, each in zip(totals, factors, strict=True)]
        return [total.T if config.swap_operands else total for total in totals]

    def _operand(self, kind: str, ref: Ref) -> jax.Array:
        if kind == "row":
            return self.tile.row + lax.iota(jnp.int32, self._rows.size)[:, None]
        if kind == "column":
            return self.tile.column + lax.iota(jnp.int32, self._columns.size)[None, :]
        return load_side(ref, self.tile.expert if kind == "per_expert" else self.tile.batch, self._rows, self._columns)

    def compute(self) -> None:
        problem = self.plan.problem
        sums = self._gate_and_up(self._products())
        if self.refs.bias:
            sources = self._sources(self.refs.bias)
            biases = [load_side(ref, self.tile.expert, self._rows, columns) for ref, columns in sources]
            sums = [each + bias.astype(jnp.float32) for each, bias in zip(sums, self._gate_and_up(biases), strict=True)]
        operands = map(self._operand, problem.operand_kinds, self.refs.operands)
        result = pointwise.evaluate(problem.program, [*sums, *operands]).astype(self.out.dtype)
        store(self.out, result.T if problem.transpose_out else result, *self._destination)

    def fill(self) -> None:
        store(self.out, load_side(self.refs.fill, *self._destination), *self._destination)

    @property
    def _destination(self) -> tuple[Scalar, Run, Run]:
        columns = self._columns
        if self.plan.problem.plane_splits:
            columns = columns._replace(first=self.tile.column_start, end=self.tile.column_end)
        if self.plan.problem.transpose_out:
            return self.tile.batch, columns, self._rows
        return self.tile.batch, self._rows, columns
