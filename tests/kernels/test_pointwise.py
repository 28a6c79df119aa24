"""Every step that an epilogue may hold, against JAX's own result for the same function."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax import lax, nn

import pallas_gemm as pg
from pallas_gemm._epilogue.program import FLOAT_STEPS, INTEGER_STEPS
from pallas_gemm._epilogue.tracing import programs_of, to_program
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend

ACTIVATIONS = {
    name: getattr(nn, name)
    for name in [
        *("celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_tanh", "identity", "leaky_relu"),
        *("log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_sign", "softplus"),
        *("sparse_plus", "sparse_sigmoid", "squareplus", "tanh", "log1mexp"),
    ]
} | {"exact_gelu": lambda x: nn.gelu(x, approximate=False)}


def _integer_steps(dtype):
    def integers(x):
        a = (x * 5).astype(jnp.int32).astype(dtype)
        b = (a * 7 + 3) % 37 - 2
        bitwise = [a & b, a | b, a ^ b, ~a, lax.shift_left(a, b), lax.shift_right_logical(a, b)]
        signed = [lax.shift_right_arithmetic(a, b), -a, jnp.abs(a), lax.sign(a), lax.div(a, b), lax.rem(a, b)]
        compared = [
            a < b,
            a <= b,
            a > b,
            a >= b,
            a == b,
            a != b,
            (a < b) ^ ~(a > 0),
            (a < b) == a.astype(bool),
        ]
        total = lax.max(a, b) - lax.min(a, b)
        for value in [*bitwise, *signed, *compared]:
            total = total * 3 + value.astype(dtype)
        return (total & 0xFFFF).astype(F32) + a.astype(F32)

    return integers


OTHERS = {
    "rounding": lambda x: jnp.floor(x) + 8 * jnp.ceil(x) + 64 * jnp.round(x) + 512 * lax.round(x) + jnp.sign(x),
    "trigonometry": lambda x: jnp.sin(x) + jnp.cos(x) + jnp.arctan2(x, 1.5),
    "powers": lambda x: jnp.abs(x) ** 1.5 + x**3 + (x + 0.3) ** -2 + lax.exp2(x) + lax.rsqrt(jnp.abs(x) + 1),
    "logarithms": lambda x: jnp.log(jnp.abs(x) + 2) + lax.erf(x),
    "comparisons": lambda x: (x != x) + 2.0 * jnp.isfinite(x) + 4.0 * (x == 1) + 8.0 * (x <= 1) + 16.0 * (x >= 2),
    "narrow_floats": lambda x: ((x * 1.37).astype(BF16)).astype(F32) + (x * 0.77).astype(F16),
    "signed": _integer_steps(jnp.int32),
    "unsigned": _integer_steps(jnp.uint32),
}
FUNCTIONS = ACTIVATIONS | OTHERS


def _through_a_product(matmul, fn, values):
    """`fn(values)`, with the values as the bias of a product of zeros."""
    return matmul(np.zeros((1, 8), BF16), np.zeros((8, len(values)), BF16), bias=values, epilogue=fn, out_dtype=F32)


@on_every_backend
class Pointwise(ProductTest):
    @parameterized.parameters(*FUNCTIONS)
    def test_matches_jax(self, name):
        if name == "narrow_floats" and self.backend == "xla" and jax.default_backend() == "gpu":
            self.skipTest("on a GPU, XLA drops a cast that another undoes")
        values = np.arange(-30, 30, dtype=np.float32) / 4
        extremes = [11, -12, 13, -14] if "signed" in name else [-100, 100, np.inf, np.nan]
        values = np.concatenate([values, np.float32(extremes)])
        with jax.default_device("cpu"):
            expected = FUNCTIONS[name](jnp.asarray(values))
        result = _through_a_product(self.matmul, FUNCTIONS[name], values)
        np.testing.assert_allclose(result[0], expected, rtol=0 if "signed" in name else 1e-5, atol=2e-6)


class FusionTest(parameterized.TestCase):
    @parameterized.parameters(*FUNCTIONS)
    def test_fuses(self, name):
        [entry] = pg.explain(lambda: _through_a_product(pg.matmul, FUNCTIONS[name], np.zeros(8, np.float32)))
        self.assertIsNone(entry.unfused)

    def test_the_functions_above_use_every_step(self):
        programs = [to_program(jax.make_jaxpr(fn)(np.zeros(4, np.float32)).jaxpr, ()) for fn in FUNCTIONS.values()]
        used = {step.name for program in programs for step in program.steps}
        self.assertEmpty((FLOAT_STEPS | INTEGER_STEPS) - used)

    def test_the_derivative_of_erf(self):
        x, derivative = np.float32([*np.linspace(-9, 9, 37), np.inf, np.nan]), jax.vmap(jax.grad(lax.erf))
        [program] = programs_of(lambda x: [derivative(x)], x)
        np.testing.assert_allclose(program(x), 2 / np.sqrt(np.pi) * np.exp(-(x.astype(float) ** 2)), rtol=1e-5)

    def test_a_function_named_like_one_of_jax_keeps_its_meaning(self):
        @jax.jit
        def exp_neg_sq(x):
            return 2 * x

        [program] = programs_of(lambda x: [exp_neg_sq(x)], x := np.float32([3]))
        self.assertEqual(program(x), 6)
