"""The products of an MoE block's training step, at Qwen3's shape."""

import functools
import re
import unittest

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core.device import Device
from pallas_gemm.configs import BlackwellConfig, HopperConfig
from tests import absent_gpu, extended_products
from tests.extended_products import backward_product, first_product, result
from tests.harness import F32, ON_GPU, shaped, stored

_TOKENS, _ROWS, _EXPERTS, _HIDDEN, _WIDTH = 4096, 32768, 128, 2048, 768
_INDICES = shaped(_ROWS, dtype=jnp.int32)
_FP8 = "fp8_1x128", "fp8_128x128"


def _first(kinds, results):
    x, w = stored(kinds[0], _TOKENS, _HIDDEN), stored(kinds[1], _EXPERTS, 2 * _WIDTH, _HIDDEN)
    return {"x": x, "w": w, "rows": _INDICES}, {"gating": "halves", "results": results}


def _backward(kinds):
    x, w = stored(kinds[0], _TOKENS, _HIDDEN), stored(kinds[1], _EXPERTS, _WIDTH, _HIDDEN)
    operands = *[shaped(_ROWS, _WIDTH)] * 2, shaped(_ROWS, 1, dtype=F32)
    return {"x": x, "w": w, "rows": _INDICES, "operands": operands}, backward_product()


def _dx(format):
    return {"x": shaped(_ROWS, 2 * _WIDTH), "w": stored(format, _EXPERTS, 2 * _WIDTH, _HIDDEN)}, {
        "transpose_rhs": False
    }


_PRODUCTS = {
    **{f"dx_{kind}": functools.partial(_dx, kind) for kind in ("mxfp4", "nvfp4", "int4_1x32+zeros", "fp8_128x128")},
    "first": lambda: _first((None, None), first_product()),
    "first_fp8": lambda: _first(_FP8, first_product(format="fp8_1x128")),
    "first_mxfp4": lambda: _first((None, "mxfp4"), first_product()),
    "quantized": lambda: _first(_FP8, (result(2, pg.swiglu().fn, format="fp8_1x128"),)),
    "backward": lambda: _backward((None, None)),
    "backward_fp8": lambda: _backward(_FP8),
}


def compile_product(capability, name):
    backend, cores = ("hopper", 132) if capability == 90 else ("blackwell", 148)
    (arrays, options), device = _PRODUCTS[name](), Device("cuda", f"sm_{capability}", cores)

    def product(arrays, sizes):
        groups = pg.Groups(sizes, None, None, None)
        return extended_products.run(backend, None, device, groups=groups, fill=0.0, **arrays, **options)

    return absent_gpu.compile_for(capability, product, arrays, shaped(_EXPERTS, dtype=jnp.int32))


def compile_residual(capability):
    config = HopperConfig(tile_m=160) if capability == 90 else BlackwellConfig()

    def product(x, w, residual):
        return pg.matmul(x, w, epilogue=pg.Epilogue(jnp.add, residual), config=config)

    return absent_gpu.compile_for(capability, product, shaped(8192, 128), shaped(128, 4096), shaped(8192, 4096))


def compile_step(capability, recipe):
    def step(x, w_in, w_out, weights, ids):
        options = {"backend": "hopper" if capability == 90 else "blackwell", "recipe": recipe}
        y, pull_back = jax.vjp(lambda *args: pg.moe(*args[:3], ids, args[3], **options), x, w_in, w_out, weights)
        return pull_back(y)

    experts = shaped(_EXPERTS, _HIDDEN, 2 * _WIDTH), shaped(_EXPERTS, _WIDTH, _HIDDEN)
    routing = shaped(4 * _TOKENS, 8, dtype=F32), shaped(4 * _TOKENS, 8, dtype=jnp.int32)
    return absent_gpu.compile_for(capability, step, shaped(4 * _TOKENS, _HIDDEN), *experts, *routing)


@pytest.mark.exhaustive(off_device=True)
@unittest.skipIf(ON_GPU or not absent_gpu.CAN_COMPILE, "needs the `compile` dependency group, and no GPU")
class MachineCodeTest(parameterized.TestCase):
    @parameterized.named_parameters((f"_{sm}_{name}", sm, name) for sm in (90, 100) for name in _PRODUCTS)
    def test_no_spills_and_no_copies(self, capability, name):
        compiled = absent_gpu.process_for(capability).submit(compile_product, capability, name).result()
        self.assertEqual(compiled.launches.count("custom-call"), 1)
        self.assertIn("UTMASTG", compiled.sass)
        self.assertEqual(compiled.spilled_bytes, 0)
        self.assertNotIn("serialized", compiled.report)
        # There is room for the terms of the row sums, and on Blackwell for the transposed scales of x.
        self.assertLess(compiled.temporary_bytes, 6 * 2**20)

    @parameterized.product(capability=(90, 100), recipe=(None, "fp8"))
    def test_whole_step(self, capability, recipe):
        compiled = absent_gpu.process_for(capability).submit(compile_step, capability, recipe).result()
        self.assertIn("LDGSTS", compiled.sass)
        self.assertEqual(compiled.spilled_bytes, 0)
        if capability == 90:  # If ptxas takes the loop over tiles for divergent, it moves each wgmma's descriptors.
            self.assertLess(max(kernel.count("R2UR") for kernel in compiled.sass.split(".text.")), 100)

    @parameterized.parameters(90, 100)
    def test_a_fragment_is_read_before_its_slot_is_released(self, capability):
        """An arrival does not wait for the loads before it."""
        sass = absent_gpu.process_for(capability).submit(compile_residual, capability).result().sass
        steps = " ".join(re.findall(r"LDSM|FENCE.VIEW.ASYNC|SYNCS.ARRIVE", sass))
        self.assertIn("LDSM FENCE", steps)
        self.assertNotIn("LDSM SYNCS", steps)

    @parameterized.parameters(90, 100)
    def test_only_tma_reads_a_residual(self, capability):
        compiled = absent_gpu.process_for(capability).submit(compile_residual, capability).result()
        self.assertIn("LDSM", compiled.sass)
        self.assertNotRegex(compiled.sass, r"\bLDG\.")
        self.assertEqual((compiled.launches, compiled.spilled_bytes), (["custom-call"], 0))
