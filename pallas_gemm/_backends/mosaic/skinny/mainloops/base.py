"""What the skinny kernel asks of a mainloop."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from pallas_gemm._backends import operands
from pallas_gemm._backends.mosaic.epilogue import TileEpilogue
from pallas_gemm._backends.mosaic.ops.accumulators import Accumulators
from pallas_gemm._backends.mosaic.ops.dependent_launch import DependentLaunch
from pallas_gemm._backends.mosaic.ops.fragments import COLUMNS
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._core import Arrays, Device, Ref, Scalar, Tile
from pallas_gemm._formats.qarray import QArray

MOST_STAGES = 32


class Work(NamedTuple):
    """One CTA's tile."""

    refs: Arrays
    tile: Tile
    sums: Accumulators
    finish: TileEpilogue
    overlap: DependentLaunch


@dataclasses.dataclass(frozen=True)
class Mainloop[S](abc.ABC):
    """`S` is its scratch."""

    plan: Plan

    kernel_name: ClassVar[str]

    @staticmethod
    @abc.abstractmethod
    def accepts(plan: Plan) -> bool: ...

    @abc.abstractmethod
    def fault(self, device: Device) -> str | None:
        """The first field of the tile's shape that cannot work, with its limit."""

    @abc.abstractmethod
    def threads(self, device: Device) -> int: ...

    @abc.abstractmethod
    def scratch(self) -> S: ...

    @abc.abstractmethod
    def sums(self, twin: Ref) -> Accumulators: ...

    @abc.abstractmethod
    def run(self, work: Work, scratch: S) -> None:
        """Multiplies the tile and finishes it."""

    def registers(self, twin: Ref) -> int:
        """So many accumulators have names."""
        return self.sums(twin).numbers.stop

    def remainder(self, refs: Arrays) -> float:
        """The sums lack this factor, which the epilogue makes up."""
        return 1.0

    def sources(self, work: Work) -> list[tuple[Ref | QArray, Scalar]]:
        """The operand and the first column of each part of the tile's weights."""
        problem, parts = self.plan.problem, range(self.plan.parts)
        return [operands.weight_source(problem, work.refs.w, work.tile.column, part) for part in parts]

    def in_mma_tiles(self, parts: Sequence[jax.Array]) -> jax.Array:
        """For a twin: the lines of each part of the weights, in the order and with the gaps that the epilogue reads."""
        lines = self.plan.mma_tiles * COLUMNS // len(parts)
        padded = [jnp.pad(part, ((0, lines - len(part)), (0, 0)), constant_values=jnp.nan) for part in parts]
        return jnp.stack([part.reshape(-1, COLUMNS, part.shape[1]) for part in padded], 1).reshape(
            lines * len(parts), -1
        )


def is_power_of_two(value: object, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most and value.bit_count() == 1
