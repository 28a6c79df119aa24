"""Operands of float8_e4m3fnuz, in which the bits of an e4m3fn mean half as much."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests.contract.test_quantized import E4M3, QuantizedTest
from tests.harness import BF16, F32, ON_GPU, shaped

FNUZ = "float8_e4m3fnuz"


class FnuzTest(QuantizedTest):
    def check_every_code(self, arch, x_dtype, w_dtype):
        x, w = np.eye(1, 32).astype(x_dtype), np.zeros((256, 32), np.uint8)
        w[:, 0] = np.arange(256)
        with contextlib.nullcontext() if ON_GPU or arch is None else pg.testing.simulate(arch):
            result = pg.matmul(x, w.view(w_dtype), transpose_rhs=True, out_dtype=F32, backend=arch and "triton")
        np.testing.assert_array_equal(result[0], w.view(w_dtype)[:, 0].astype(F32))

    @parameterized.parameters((None, FNUZ), ("gfx942", FNUZ), ("gfx942", E4M3), ("gfx950", "bfloat16"))
    def test_every_code_keeps_its_number(self, arch, x_dtype):
        self.check_every_code(arch, x_dtype, FNUZ)

    @parameterized.product(
        arch=["gfx942", "gfx950", "sm_89"], dtypes=[(FNUZ, E4M3), (FNUZ, "float8_e5m2"), (F32, FNUZ)]
    )
    @pytest.mark.exhaustive
    def test_other_pairings(self, arch, dtypes):
        self.check_every_code(arch, *dtypes)

    @parameterized.product(backend=["xla", "triton"], w=["fp8_128x128", "mxfp4"])
    @pytest.mark.exhaustive
    def test_with_quantized_weights(self, backend, w):
        with contextlib.nullcontext() if ON_GPU else pg.testing.simulate("gfx942"):
            self.check_grouped(self.operand(FNUZ, 20, 160), self.operand(w, 2, 24, 160), [7, 13], backend=backend)

    def test_gradients(self):
        x, w = np.full((4, 16), 0.5, BF16), np.full((16, 8), 3, FNUZ)
        dx, dw = jax.jit(jax.grad(lambda x, w: pg.matmul(x, w).sum(dtype=F32), (0, 1)))(x, w)
        np.testing.assert_array_equal(dx, 24)
        self.assertEqual(dw.dtype, jnp.dtype(FNUZ))
        np.testing.assert_array_equal(dw.astype(F32), 2)

    @parameterized.parameters(("sm_90", "hopper"), ("sm_90", "skinny"), ("sm_100", "blackwell"), ("sm_90", "ffi"))
    def test_kernels_without_a_decoder_say_so(self, arch, backend):
        product = functools.partial(pg.matmul, transpose_rhs=True, backend=backend)
        with pg.testing.simulate(arch), self.assertRaisesRegex(pg.UnsupportedError, f"no decoder for {FNUZ}"):
            jax.eval_shape(product, shaped(8, 128), shaped(128, 128, dtype=FNUZ))
