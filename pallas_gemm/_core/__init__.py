"""What a product is, as data: its problem, groups, schedule and device."""

# ruff: noqa: F401
from pallas_gemm._core.device import Device
from pallas_gemm._core.grouping import SKIPPED, Groups
from pallas_gemm._core.problem import Arrays, Output, Problem, Result, Slots
from pallas_gemm._core.schedule import LANES, Schedule, Tile, ceil_div, quotient, round_up
from pallas_gemm._core.types import Ref, Scalar
from pallas_gemm._core.weight_gradient import WeightGradient
