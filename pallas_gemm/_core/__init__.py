"""What a product is, as data: its problem, groups, schedule and device."""

# ruff: noqa: F401
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import SKIPPED, Groups
from pallas_gemm._core.problem import Arrays, Output, Problem, Slots, WeightGradient
from pallas_gemm._core.schedule import LANES, Schedule, Tile, ceil_div, quotient, round_up
from pallas_gemm._core.types import Ref, Scalar
