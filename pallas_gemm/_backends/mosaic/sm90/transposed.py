"""A dense product as its own transpose, `w @ x.T`, which makes `x` operand A with no change to the kernel."""

import dataclasses
import re

from pallas_gemm._backends import refusal
from pallas_gemm._backends.mosaic.sm90 import plan
from pallas_gemm._backends.mosaic.sm90.mainloops import mainloop_for
from pallas_gemm._backends.mosaic.sm90.mainloops.base import Mainloop
from pallas_gemm._backends.operands import LARGEST_AXIS
from pallas_gemm._core import Arrays, Problem
from pallas_gemm.configs import HopperConfig

_TWINS = {"tile_m": "tile_n", "tile_n": "tile_m", "cluster_m": "cluster_n", "cluster_n": "cluster_m"}


def why_not(product: Problem) -> str | None:
    if product.groups is not None or product.experts != product.batch:
        return "for groups, and for a batch that shares its weights"
    if not product.transpose_rhs or product.w_dtype.itemsize == 1:
        return "unless the weights are [N, K], of 16 or 32 bits"
    if product.batch * product.n > LARGEST_AXIS:
        return "for more than 2^30 lines of weights"
    if product.gating or product.operand_kinds:
        return "for an epilogue with gating or operands"
    if product.is_extended:
        return "for gathered rows or several results"
    return None


def problem(product: Problem) -> Problem:
    turned = dataclasses.replace(product, m=product.n, n=product.m, transpose_out=not product.transpose_out)
    return dataclasses.replace(turned, x_dtype=product.w_dtype, x_format=None)


def config(given: HopperConfig) -> HopperConfig:
    fields = {field: getattr(given, twin) for field, twin in _TWINS.items()}
    return dataclasses.replace(given, **fields, swap=not given.swap)


def mainloop(product: Problem, given: HopperConfig) -> Mainloop:
    """That of the product, or of its transpose if the config has no swap."""
    kind = mainloop_for(product)
    return kind(product, given) if given.swap else kind(problem(product), config(given))


def fault(product: Problem, given: HopperConfig) -> str | None:
    if type(given.swap) is not bool:
        return refusal(given, "swap", "True or False")
    if not given.swap and (reason := why_not(product)):
        return refusal(given, "swap", f"True {reason}")
    message = plan.fault(mainloop(product, given))
    return message if given.swap else message and re.sub("|".join(_TWINS), lambda field: _TWINS[field[0]], message)


def arrays(product: Problem, prepared: Arrays) -> Arrays:
    x, [w] = prepared.x, prepared.w
    return prepared._replace(
        x=w.reshape(-1, 1, w.shape[-1]),
        w=(x.reshape(product.batch, product.m, x.shape[-1]),),
        bias=tuple(bias.mT for bias in prepared.bias),
    )
