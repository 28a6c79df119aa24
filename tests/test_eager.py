"""A repeated eager call traces nothing, and never runs an epilogue as it used to be."""

import contextlib
import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests.harness import BF16, F32

X, W = np.ones((4, 32), F32), np.ones((2, 32, 64), F32) / 32
BLOCK = X, W, W[..., :32], np.int32([[0], [1], [1], [0]]), np.ones((4, 1), F32)
SETTINGS = types.ModuleType("settings")
factor = 1.0


@contextlib.contextmanager
def tracing_events():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def quantized(w):
    return pg.quantize(w.swapaxes(-1, -2), "nvfp4")


def times_factor(acc):
    return acc * factor


CALLS = {
    "float32": lambda: pg.matmul(X, W[0], precision="highest"),
    "swiglu": lambda: pg.grouped_matmul(X, W, [1, 3], epilogue=pg.swiglu(limit=7.0), bias=W[:, 0]),
    "activations": lambda: [pg.matmul(X, W[0], epilogue=fn) for fn in (jax.nn.gelu, jax.nn.relu, jax.nn.silu)],
    "new_lambda": lambda: pg.matmul(X, W[0], epilogue=lambda acc: jnp.tanh(times_factor(acc)) * math.sqrt(2)),
    "operands": lambda: pg.matmul(X, W[0], epilogue=pg.Epilogue(lambda a, b, c: a * b + c, np.random.rand(), pg.ROW)),
    "named_backend": lambda: pg.matmul(X.astype(BF16), W[0].astype(BF16), backend="xla"),
    "qarrays": lambda: pg.matmul(pg.quantize(X, "mxfp8"), quantized(W[0]), transpose_rhs=True),
    "moe": lambda: pg.moe(*BLOCK),
    "quantized_moe": lambda: pg.moe(X, *map(quantized, BLOCK[1:3]), *BLOCK[3:], quantize="mxfp8", transpose_rhs=True),
}


class EagerTest(parameterized.TestCase):
    @parameterized.parameters(*CALLS)
    def test_only_the_first_call_traces(self, name):
        jax.clear_caches()
        with tracing_events() as first:
            CALLS[name]()
        with tracing_events() as second:
            CALLS[name]()
        self.assertIn("/jax/core/compile/jaxpr_trace_duration", first)
        self.assertEmpty(second)

    def test_an_epilogue_sees_what_has_changed(self):
        global factor
        self.addCleanup(globals().update, factor=factor)
        number = scalar = None
        table, holder, array = {}, types.SimpleNamespace(), np.zeros((), F32)
        functions = {
            "cell": lambda acc: acc * number,
            "jax_scalar": lambda acc: acc * scalar,
            "global": times_factor,
            "inner_function": lambda acc: jax.vmap(lambda row: times_factor(row))(acc),
            "partial": functools.partial(lambda table, acc: acc * table["by"], table),
            "attribute": lambda acc: acc * holder.by,
            "module": lambda acc: acc * SETTINGS.by,
            "numpy": lambda acc: acc * float(array),
        }
        for value in (2.0, 0.0, -0.0):
            number = factor = table["by"] = holder.by = SETTINGS.by = array[()] = value
            scalar = jnp.float32(value)
            for name, fn in functions.items():
                result = np.asarray(pg.matmul(X, W[0], epilogue=fn))[0, 0]
                self.assertEqual(result.tobytes(), np.float32(value).tobytes(), name)

    def test_each_swiglu_has_its_own_trace(self):
        for limit in (0.5, 0.25, None):
            gate = limit or 1.0
            result = pg.matmul(X, W[0], epilogue=pg.swiglu(limit=limit))
            np.testing.assert_allclose(result, gate * gate / (1 + math.exp(-gate)), rtol=1e-5)

    def test_an_activation_sees_what_has_changed(self):
        def activation(gate, up):
            return gate * up * number * scalar

        for number, scalar in [(2.0, jnp.float32(1)), (2.0, jnp.float32(3)), (5.0, jnp.float32(3))]:
            result = pg.moe(*BLOCK, activation=pg.Epilogue(activation, gated="halves"))
            np.testing.assert_array_equal(result, number * scalar)

    def test_a_gradient_reaches_what_a_known_activation_closes_over(self):
        def total(scale):
            return pg.moe(*BLOCK, activation=pg.Epilogue(lambda gate, up: gate * up * scale, gated="halves")).sum()

        self.assertEqual(total(jnp.float32(2)), 2 * X.size)
        self.assertEqual(jax.grad(total)(jnp.float32(2)), X.size)

    def test_the_default_precision_is_read_on_each_call(self):
        for setting in ("highest", "default"):
            with jax.default_matmul_precision(setting):
                text = jax.jit(lambda x: pg.matmul(x, W[0], backend="xla")).lower(X).as_text()
            self.assertEqual("HIGHEST" in text, setting == "highest")
