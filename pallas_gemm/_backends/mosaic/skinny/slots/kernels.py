"""The skinny mainloops, on a batch with one row for each slot.

Slots are neighbours in the grid, so those that share an expert meet in the L2 cache. In the second product a cluster
takes the slots of one token, and adds them up.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.epilogue import swapped_layout
from pallas_gemm._backends.mosaic.epilogue.stores import Store
from pallas_gemm._backends.mosaic.ops import fragments, launch, rounding, split_k
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ops.direct_store import DirectStore, Window
from pallas_gemm._backends.mosaic.ops.lanes import current_lanes
from pallas_gemm._backends.mosaic.ops.slot_sums import SlotStore, SlotSums
from pallas_gemm._backends.mosaic.skinny.kernel import Cta, CtaScratch
from pallas_gemm._backends.mosaic.skinny.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._backends.mosaic.skinny.slots import heuristics, sharing
from pallas_gemm._backends.mosaic.skinny.slots.resident import ResidentMainloop
from pallas_gemm._core import Arrays, Device, Ref, Scalar, Slots, Tile, ceil_div, quotient

_LARGEST_CLUSTER = 8


class _Scratch(NamedTuple):
    cta: CtaScratch
    rounded: Ref | None  # It is global memory, for x as its format holds it.
    sums: SlotSums | None


@dataclasses.dataclass(frozen=True)
class _Product:
    slots: Slots
    cta: Cta

    @classmethod
    def of(cls, slots: Slots, plan: Plan, device: Device) -> Self:
        rows = heuristics.resident_rows(slots)
        return cls(slots, Cta(ResidentMainloop(plan, slots.x_rounding, rows) if rows else mainloop_for(plan), device))

    @property
    def plan(self) -> Plan:
        return self.cta.plan

    def place(self, neighbours: int) -> tuple[jax.Array, jax.Array]:
        """Which of the slots or tokens this cluster has, and its tile along N."""
        index = lax.axis_index(launch.CLUSTER_AXIS)
        strip = quotient(index, neighbours)
        return index - strip * neighbours, strip

    def tile(self, slot: Scalar, expert: Scalar, strip: Scalar) -> Tile:
        column = strip * self.plan.out_width
        end = jnp.minimum(column + self.plan.out_width, self.plan.problem.out_n)
        return Tile(slot, expert, 0, 1, 0, column, column, end)

    def has_expert(self, expert: jax.Array) -> jax.Array:
        return (expert >= 0) & (expert < self.plan.problem.experts)

    def multiply(self, refs: Arrays, tile: Tile, x_rows: list[Scalar], store: Store, scratch: _Scratch) -> None:
        cta = self.cta
        if isinstance(cta.mainloop, ResidentMainloop):
            cta = dataclasses.replace(cta, mainloop=dataclasses.replace(cta.mainloop, x_rows=x_rows))
        elif self.slots.x_rounding and scratch.rounded is not None:
            rounding.round_row(refs.x, scratch.rounded, x_rows[0], self.slots.x_rounding, cta.threads)
            refs = refs._replace(x=scratch.rounded)
        cta.multiply(refs, tile, [store], DependentLaunch("off"), scratch.cta, x_batch=x_rows[0])

    def launch(self, body: Callable[..., None], inputs: tuple[Any, ...], rows: int, ranks: int, name: str) -> jax.Array:
        plan, x = self.plan, inputs[0].x

        def scratch() -> _Scratch:
            is_rounded_ahead = self.slots.x_rounding and not isinstance(self.cta.mainloop, ResidentMainloop)
            rounded = cast(Ref, jax.ShapeDtypeStruct(x.shape, x.dtype)) if is_rounded_ahead else None
            sums = SlotSums.scratch(self.slots.top_k, plan.out_width) if self.slots.adds else None
            return _Scratch(self.cta.scratch(), rounded, sums)

        return launch.launch(
            body,
            inputs,
            out=jax.ShapeDtypeStruct((rows, 1, plan.problem.out_n), plan.problem.out_dtype),
            scratch=scratch,
            clusters=rows * plan.column_tiles,
            cluster_size=ranks,
            threads=self.cta.threads,
            name=f"{self.cta.mainloop.kernel_name}_{name}",
            simulated=False,
        )


def first_product(slots: Slots, plan: Plan, arrays: Arrays, ids: jax.Array, device: Device) -> jax.Array:
    """From `x [tokens, 1, K]` to `[slots, 1, N]`. The row of a slot without an expert is not written."""
    product, [output] = _Product.of(slots, plan, device), plan.problem.outputs
    overlap = DependentLaunch(plan.config.dependent_launch)

    def body(inputs: tuple[Arrays, Ref], out: Ref, scratch: _Scratch) -> None:
        (refs, ids), (slot, strip) = inputs, product.place(plan.problem.batch)
        product.cta.declare(scratch.cta)
        overlap.start()
        team = heuristics.resident_rows(slots)
        expert, others = sharing.team_of(ids, slot, team) if team > 1 else (current_lanes().load(ids, slot), [])

        @pl.when(product.has_expert(expert))
        def _() -> None:
            target = output, swapped_layout(plan.problem, refs), out, split_k.ROWS
            store = sharing.TeamStore(*target, [slot, *others]) if others else DirectStore(*target, plan.out_width)
            tokens = [jnp.where(each < 0, -1, quotient(each, slots.top_k)) for each in others]
            product.multiply(
                refs, product.tile(slot, expert, strip), [quotient(slot, slots.top_k), *tokens], store, scratch
            )

        overlap.end()

    return product.launch(body, (arrays, ids), plan.problem.batch, plan.config.split_k, "by_slot")


def second_product(
    slots: Slots, plan: Plan, arrays: Arrays, ids: jax.Array, weights: jax.Array, device: Device
) -> jax.Array:
    """From `x [slots, 1, K]` to `[tokens, 1, N]`, with the routing `weights [slots, 1, 1]`."""
    product, [output], top_k = _Product.of(slots, plan, device), plan.problem.outputs, slots.top_k
    turns = ceil_div(top_k, _LARGEST_CLUSTER)
    ranks, overlap = ceil_div(top_k, turns), DependentLaunch(plan.config.dependent_launch)

    def body(inputs: tuple[Arrays, Ref, Ref], out: Ref, scratch: _Scratch) -> None:
        (refs, ids, weights), (token, strip), sums = inputs, product.place(slots.tokens), scratch.sums
        assert sums is not None
        product.cta.declare(scratch.cta)

        def take_turn(turn: Scalar) -> None:
            own = launch.cta_rank() + turn * ranks

            @pl.when(turns * ranks == top_k or own < top_k)
            def _() -> None:
                slot, layout = token * top_k + own, fragments.SWAPPED
                expert, weight = (
                    current_lanes().load(ids, slot),
                    fragments.load(layout, split_k.ROWS, weights, (slot, 0, 0)),
                )
                store = SlotStore(output, layout, split_k.ROWS, sums, ranks, own, weight)
                tile = product.tile(slot, expert, strip)
                lax.cond(
                    product.has_expert(expert),
                    lambda: product.multiply(refs, tile, [slot], store, scratch),
                    store.write_zeros,
                )

            if turns > 1:
                launch.with_ints(ptx.bar_sync)

        overlap.start()
        if turns == 1:
            take_turn(0)
        else:
            launch.plain_loop(turns, lambda turn, _: take_turn(turn), None)
        overlap.end()
        tile = product.tile(0, 0, strip)
        sums.store_total(ranks, output, out, Window(token, 0, 1, tile.column, tile.column, tile.column_end))

    return product.launch(body, (arrays, ids, weights), slots.tokens, ranks, "adding_slots")
