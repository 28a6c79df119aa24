"""The Triton kernel: each block finds its tile, sums over K, and stores the epilogue's result."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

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

    def when_live(tile: Tile, work: Callable[[], None], also: Scalar = True) -> None:
        if arrays.groups is None:
            return work()
        return pl.when(uniform((tile.rows > 0) & (tile.expert != SKIPPED) & also, plan.device))(work)

    def sum_a_share(block: Scalar, refs: Arrays, shares: Ref) -> None:
        assert split is not None
        index, first, end = split_k.share_of(split, block)
        tile = find_tile(schedule, index, refs.groups)
        parts = _parts(plan, refs, shares, tile)

        def store_share() -> None:
            for part, totals in zip(parts, _sums(parts, first, end), strict=True):
                split_k.store_share(shares, block, totals, part.in_share)

        when_live(tile, store_share)

    def finish_a_tile(block: Scalar, inputs: tuple[Arrays, Ref], out: Ref) -> None:
        (refs, shares), index = inputs, spread_over_chiplets(block, schedule.most_tiles, chiplets(plan.device))
        parts = _parts(plan, refs, out, tile := find_tile(schedule, index, refs.groups))

        def finish(parts: list[_Part]) -> None:
            for part, totals in zip(parts, _sums(parts, 0, plan.steps), strict=True):
                part.finish(totals)

        def finish_shares() -> None:
            assert split is not None
            for part in parts:
                part.finish(split_k.add_shares(split, shares, index, part.in_share))

        upper = [part for part in parts if part.down.start == 0]
        if split is None and refs.groups is not None and len(upper) < len(parts):
            # A group's last tile often ends within the first band, and then has a loop without the others.
            full = [dataclasses.replace(part, is_full=part.down.start == 0) for part in parts]
            when_live(tile, lambda: finish(upper), tile.rows <= upper[0].down.stop)
            when_live(tile, lambda: finish(full), tile.rows > upper[0].down.stop)
        elif split is None:
            when_live(tile, lambda: finish(parts))
        elif split.whole_tiles:  # There are then no groups.
            pl.when(index < split.whole_tiles)(lambda: finish(parts))
            pl.when(index >= split.whole_tiles)(finish_shares)
        else:
            when_live(tile, finish_shares)
        if refs.groups is not None and refs.fill is not None:
            for part in parts:
                pl.when(tile.expert == SKIPPED)(part.fill)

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
class _Part:
    """Finishes or fills a band of a tile's rows in a band of its columns."""

    plan: Plan
    refs: Arrays
    out: Ref
    tile: Tile
    down: range
    across: range
    is_full: bool = False  # Whether a group is known to have all its rows.

    @property
    def _rows(self) -> Run:
        problem, tile = self.plan.problem, self.tile
        is_whole = problem.groups is None and not 0 < problem.m % self.plan.config.tile_m < self.down.stop
        end = None if is_whole or self.is_full else tile.row + tile.rows
        return Run(tile.row + self.down.start, len(self.down), end)

    @property
    def _columns(self) -> Run:
        """These columns are computed. Where planes meet, fewer are stored."""
        problem = self.plan.problem
        is_whole = not problem.plane_splits and not 0 < problem.out_n % self.plan.out_columns < self.across.stop
        return Run(self.tile.column + self.across.start, len(self.across), None if is_whole else problem.out_n)

    @property
    def in_share(self) -> tuple[Run, Run]:
        """Where the sums of each strip of weights lie in a share of K."""
        each = 2 if gate_and_up_are_interleaved(self.plan.problem, self.refs.w) else 1
        rows, columns = Run(self.down.start, len(self.down)), Run(each * self.across.start, each * len(self.across))
        return self.plan.ordered(rows, columns)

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

    @property
    def x(self) -> Strip:
        rows = self._rows.shifted(self.tile.batch * self.plan.problem.m)
        return Strip(self.plan, self.refs.x, (rows, self.tile.plane))

    @property
    def weights(self) -> list[Strip]:
        plan, sources = self.plan, self._sources(self.refs.w)
        return [Strip(plan, ref, (self.tile.expert, columns), plan.problem.transpose_rhs) for ref, columns in sources]

    def _operand(self, kind: str, ref: Ref) -> jax.Array:
        if kind == "row":
            return self._rows.start + lax.iota(jnp.int32, self._rows.size)[:, None]
        if kind == "column":
            return self._columns.start + lax.iota(jnp.int32, self._columns.size)[None, :]
        return load_side(ref, self.tile.expert if kind == "per_expert" else self.tile.batch, self._rows, self._columns)

    def finish(self, totals: Sequence[jax.Array]) -> None:
        problem = self.plan.problem
        sums = self._gate_and_up(mainloop.products(self.plan, self.x, self.weights, totals))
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


def _parts(plan: Plan, refs: Arrays, out: Ref, tile: Tile) -> list[_Part]:
    return [_Part(plan, refs, out, tile, *bands) for bands in itertools.product(plan.row_bands, plan.column_bands)]


def _sums(parts: list[_Part], first: Scalar, end: Scalar) -> Iterator[Sequence[jax.Array]]:
    """Each part's. They share one loop, so that every band is loaded and decoded once."""
    rows = [part.x for part in parts if part.across.start == 0]
    weights = [strip for part in parts if part.down.start == 0 for strip in part.weights]
    totals = mainloop.sums(parts[0].plan, rows, weights, first, end)
    return itertools.batched(totals, len(totals) // len(parts))
