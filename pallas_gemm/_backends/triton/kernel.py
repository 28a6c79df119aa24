"""The Triton kernel: each block finds its tile, sums over K, and stores the epilogue's result."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.operands import FLOATS, as_float, gate_and_up_are_interleaved
from pallas_gemm._backends.triton import mainloop, pointwise, split_k
from pallas_gemm._backends.triton.arithmetic import uniform
from pallas_gemm._backends.triton.chips import chiplets
from pallas_gemm._backends.triton.launch import launch
from pallas_gemm._backends.triton.memory import Run, load_side, store
from pallas_gemm._backends.triton.operands import Strip
from pallas_gemm._backends.triton.plan import Plan
from pallas_gemm._backends.triton.tiles import find_tile, spread_over_chiplets
from pallas_gemm._core import SKIPPED, Arrays, Ref, Scalar, Tile


def run(plan: Plan, arrays: Arrays) -> jax.Array:
    problem, schedule, split = plan.problem, plan.schedule(fills=arrays.fill is not None), plan.split

    def when_live(tile: Tile, work: Callable[[], None]) -> None:
        if arrays.groups is None:
            return work()
        return pl.when(uniform((tile.rows > 0) & (tile.expert != SKIPPED), plan.device))(work)

    def sum_a_share(block: Scalar, refs: Arrays, shares: Ref) -> None:
        assert split is not None
        index, first, end = split_k.share_of(split, block)
        work = _Work(plan, refs, shares, find_tile(schedule, index, refs.groups))
        when_live(work.tile, lambda: split_k.store_share(shares, block, work.sums(first, end)))

    def finish_a_tile(block: Scalar, inputs: tuple[Arrays, Ref], out: Ref) -> None:
        (refs, shares), index = inputs, spread_over_chiplets(block, schedule.most_tiles, chiplets(plan.device))
        work = _Work(plan, refs, out, find_tile(schedule, index, refs.groups))
        if split is None:
            when_live(work.tile, lambda: work.finish(work.sums(0, plan.steps)))
        elif split.whole_tiles:  # There are then no groups.
            pl.when(index < split.whole_tiles)(lambda: work.finish(work.sums(0, plan.steps)))
            pl.when(index >= split.whole_tiles)(lambda: work.finish(split_k.add_shares(split, shares, index)))
        else:
            when_live(work.tile, lambda: work.finish(split_k.add_shares(split, shares, index)))
        if refs.groups is not None and refs.fill is not None:
            pl.when(work.tile.expert == SKIPPED)(work.fill)

    inputs, shares, on_device = _prepared(arrays, problem.out_dtype), None, (plan.config, plan.device)
    if split is not None:
        parts = 1 + (problem.gating is not None and not gate_and_up_are_interleaved(problem, arrays.w))
        tile = plan.ordered(plan.config.tile_m, plan.config.tile_n // parts)
        workspace = jax.ShapeDtypeStruct((split.blocks, parts, *tile), jnp.float32)
        shares = launch("pallas_gemm_triton_shares", sum_a_share, inputs, workspace, split.blocks, *on_device)
    # XLA casts a float8 result, because Triton saturates where JAX gives NaN.
    out = problem.out if problem.out_dtype in FLOATS else problem.out.update(dtype=jnp.float32)
    result = launch("pallas_gemm_triton", finish_a_tile, (inputs, shares), out, schedule.most_tiles, *on_device)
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

    def _strips(self) -> tuple[Strip, list[Strip]]:
        plan, tile, problem = self.plan, self.tile, self.plan.problem
        x = Strip(plan, self.refs.x, (self._rows.shifted(tile.batch * problem.m), tile.plane))
        sources = self._sources(self.refs.w)
        return x, [Strip(plan, ref, (tile.expert, columns), problem.transpose_rhs) for ref, columns in sources]

    def sums(self, first: Scalar, end: Scalar) -> list[jax.Array]:
        return mainloop.sums(self.plan, *self._strips(), first, end)

    def _operand(self, kind: str, ref: Ref) -> jax.Array:
        if kind == "row":
            return self.tile.row + lax.iota(jnp.int32, self._rows.size)[:, None]
        if kind == "column":
            return self.tile.column + lax.iota(jnp.int32, self._columns.size)[None, :]
        return load_side(ref, self.tile.expert if kind == "per_expert" else self.tile.batch, self._rows, self._columns)

    def finish(self, totals: list[jax.Array]) -> None:
        problem = self.plan.problem
        sums = self._gate_and_up(mainloop.products(self.plan, *self._strips(), totals))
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
