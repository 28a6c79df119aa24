"""What follows from a skinny config whose operands go straight to registers."""

import dataclasses
import functools

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic.skinny.plan import Plan, is_power_of_two
from pallas_gemm._core.device import Device
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import ceil_div
from pallas_gemm.configs import SkinnyConfig

UNIT = 8  # Elements of K in one thread's load.
LINE = 64  # Elements of K in a line of the cache.
WARPGROUP_K = 128 * UNIT
MOST_DOT_ROWS = 4


@dataclasses.dataclass(frozen=True)
class DirectPlan(Plan):
    @property
    def is_dot(self) -> bool:
        return self.config.method == "dot"

    @property
    def warpgroups(self) -> int:
        return self.config.tile_k // WARPGROUP_K if self.is_dot else 1

    @property
    def rounds(self) -> int:
        """A round loads `stages` steps, and then multiplies them."""
        return ceil_div(self.steps, self.stages)

    @property
    def loaded_registers(self) -> int:
        """Of a thread, in one round."""
        config = self.config
        if self.is_dot:
            return 4 * self.stages * (config.tile_n + self.x_rows)
        return self.stages * config.tile_k * (config.tile_n // 4 + self.tile_m) // 64

    @property
    def most_loaded_registers(self) -> int:
        """Half of what a thread can have."""
        return min(256 // self.warpgroups, 128)

    def _shape_fault(self, device: Device) -> str | None:
        problem, config, refuse = self.problem, self.config, functools.partial(refusal, self.config)
        if not problem.transpose_rhs:
            return refuse("method", "'ring' unless the weights are [N, K]")
        if self.is_dot and problem.m > MOST_DOT_ROWS:
            return refuse("method", f"'ring' or 'short' for more than {MOST_DOT_ROWS} rows")
        for field, value in (("swap", True), ("split_k", 1)):
            if getattr(config, field) != value:
                return refuse(field, f"{value} with method={config.method!r}")
        narrowest, widest = (self.gate_parts, 8) if self.is_dot else (64 * self.gate_parts, 128)
        if not is_power_of_two(config.tile_n, narrowest, widest):
            return refuse("tile_n", f"a power of two from {narrowest} to {widest}, for this product and method")
        step = WARPGROUP_K if self.is_dot else LINE
        if type(config.tile_k) is not int or config.tile_k % step or not 0 < config.tile_k <= 8 * step:
            return refuse("tile_k", f"a multiple of {step}, up to {8 * step}, with method={config.method!r}")
        if self.loaded_registers > self.most_loaded_registers:
            field = "stages" if self.stages > 1 else "tile_k"
            return refuse(
                field, f"less: the loads take {self.loaded_registers} of {self.most_loaded_registers} registers"
            )
        return None


def plan_for(problem: Problem, config: SkinnyConfig, interleaved: bool = False) -> Plan:
    return (DirectPlan if config.method in ("dot", "short") else Plan)(problem, config, interleaved)
