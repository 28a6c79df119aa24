"""The public surface under JAX's leak checker, and with implicit promotion of ranks and of types forbidden."""

import pathlib
import tempfile
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from flax import nnx
from safetensors.numpy import save_file

import pallas_gemm as pg
from pallas_gemm import nn
from pallas_gemm._formats import FORMATS
from tests import absent_gpu
from tests.harness import BF16, F16, F32, device_for
from tests.transform_cases import CASES, loss

X, W_IN, W_OUT = np.ones((8, 128), BF16), np.ones((2, 128, 256), BF16), np.ones((2, 128, 128), BF16)
IDS, WEIGHTS, SIZES, BIAS = np.zeros((8, 1), np.int8), np.ones((8, 1), F16), np.uint8([3, 4]), np.ones((2, 256), F16)


def lower(function, *args):
    """Lowering traces a kernel too. Nothing after it depends on the modes."""
    return jax.jit(function).lower(*args)


def lower_with_gradient(function, *args):
    lower(jax.value_and_grad(lambda *args: function(*args).astype(F32).sum(), range(len(args))), *args)


@pytest.mark.slow
class StrictModesTest(parameterized.TestCase):
    """A fault under any one of the modes is a fault under all three."""

    def setUp(self):
        super().setUp()
        jax.clear_caches()  # The leak checker sees only what is traced.
        for mode in (jax.checking_leaks(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict")):
            self.enterContext(mode)

    @parameterized.parameters(
        "batched_and_transposed", "pair_and_closure", "grouped_bias_and_fill", "interleaved", "planes"
    )
    def test_products(self, name):
        lower(jax.vmap(jax.grad(loss(CASES[name].ours))), jax.tree.map(lambda a: a[None], CASES[name].arrays()))

    @parameterized.parameters(jax.nn.gelu, jax.scipy.special.erfinv)
    def test_operands_of_other_types(self, activation):
        def product(x, w, bias, scale, fill):
            def epilogue(acc, scale, row, column):
                return activation(acc) * scale.astype(F32) + (row - column).astype(F32)

            operands = pg.per_expert(scale), pg.ROW, pg.COLUMN
            groups = pg.Groups.from_sizes(jnp.asarray(SIZES), np.int16([1, 0]))
            return pg.grouped_matmul(x, w, groups, bias=bias, fill=fill, epilogue=pg.Epilogue(epilogue, *operands))

        lower_with_gradient(product, X, W_IN.astype(F16), BIAS, BIAS.astype(BF16), F16(1))

    @parameterized.parameters(*FORMATS)
    def test_formats(self, format):
        def convert(w, index):
            return pg.dequantize(pg.prepare(pg.quantize(w, format))[index], BF16)

        lower(convert, np.ones((4, 256, 128), F16), np.uint8(1))

    def test_moe(self):
        self.check_moe("xla", "mxfp8", "nvfp4")

    @parameterized.parameters(
        ("ffi", None, None),
        ("hopper", None, None),
        ("hopper", None, "mxfp4"),
        ("hopper", "fp8_1x128", "fp8_128x128"),
        ("blackwell", None, None),
        ("blackwell", "nvfp4", "nvfp4"),
        ("triton", None, None),
        ("triton", "fp8_1x128", "nvfp4"),
    )
    @pytest.mark.exhaustive
    def test_moe_on_a_kernel(self, *case):
        self.check_moe(*case)

    def check_moe(self, backend, x_format, w_format):
        def block(x, w_in, w_out, weights, bias):
            if w_format:
                w_in, w_out = (pg.quantize(jax.lax.stop_gradient(w).mT, w_format) for w in (w_in, w_out))
            options = {"quantize": x_format, "transpose_rhs": bool(w_format), "backend": backend}
            return pg.moe(x, w_in, w_out, IDS, weights, bias_in=bias, bias_out=bias[:, :128], **options)

        with device_for(backend):
            lower_with_gradient(block, X, W_IN, W_OUT, WEIGHTS, BIAS)

    @parameterized.parameters("skinny", "hopper", "blackwell", "triton", "ffi")
    def test_a_kernel(self, backend):
        with device_for(backend):
            lower(lambda x: pg.matmul(x, W_IN[0], bias=BIAS[0], epilogue=pg.swiglu(), backend=backend), X)

    @unittest.skipUnless(absent_gpu.CAN_COMPILE, "needs the `compile` dependency group")
    @parameterized.parameters(1, 128)
    def test_kernels_as_a_gpu_gets_them(self, tokens):
        [gpu] = absent_gpu.devices(90, 1)
        arrays = np.ones((tokens, 128), BF16), W_IN, W_OUT, np.zeros((tokens, 1), np.int32), np.ones((tokens, 1), F32)
        on_gpu = jax.sharding.SingleDeviceSharding(gpu)
        with jax.default_device(gpu):
            lowered = lower(pg.moe, *(jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_gpu) for a in arrays))
        self.assertIn("@mosaic_gpu", lowered.as_text())

    def test_eager_calls(self):
        self.assertEqual(pg.moe(X, W_IN, W_OUT, IDS, WEIGHTS).dtype, BF16)
        self.assertLen(pg.explain(pg.grouped_matmul, X, W_IN, SIZES), 1)

    def test_layers(self):
        def step(x):
            linear = nn.Linear(128, 128, dtype=BF16, rngs=nnx.Rngs(0), kernel_init=ones)
            experts = nn.MoE(128, 32, 4, 2, use_bias=True, dtype=BF16, rngs=nnx.Rngs(0), kernel_init=ones)
            linear.quantize("mxfp4")
            adapters = nn.MultiLoRA(128, 4, (64, 64), 2, base_module=linear, dtype=BF16, rngs=nnx.Rngs(0))
            return adapters(experts(x), IDS[:, 0]).astype(F32) + experts.balance_loss(x)

        ones = nnx.initializers.ones
        jax.eval_shape(jax.grad(lambda x: step(x).sum()), X)

    def test_loading(self):
        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        tensors = {"weight": X.astype(jnp.float8_e4m3fn), "weight_scale_inv": np.full((1, 1), 2, F32)}
        save_file({f"a.{e}.{name}": each for e in range(2) for name, each in tensors.items()}, folder / "a.safetensors")
        np.testing.assert_array_equal(pg.dequantize(pg.load_weight(folder, "a.{}")), np.full((2, 8, 128), 2))
