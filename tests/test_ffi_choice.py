"""When "ffi" is chosen, what it refuses, and what it adds to a program."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.native import library
from pallas_gemm.configs import FfiConfig
from tests import oracle
from tests.harness import BF16, F32, ProductTest, shaped


def _explain(m, n, k, dtype=BF16, groups=16, **options):
    args = shaped(m, k, dtype=dtype), shaped(groups, k, n, dtype=dtype), shaped(groups, dtype="int32")
    [entry] = pg.explain(functools.partial(pg.grouped_matmul, **options), *args)
    return entry


def biased(x, w):
    return pg.matmul(x, w, bias=w[0])


class ChoiceTest(parameterized.TestCase):
    @parameterized.product(arch=["sm_90", "sm_100"], k=[1, 4, 7, 8])
    def test_default_for_the_rank_of_a_lora(self, arch, k):
        scaled = pg.Epilogue(lambda acc, base: base + 0.5 * acc, np.ones(4096, BF16))
        with pg.testing.simulate(arch):
            self.assertEqual(_explain(8192, 4096, k).backend, "ffi")
            self.assertEqual(_explain(256, 4096, k, epilogue=scaled).backend, "ffi")

    @parameterized.parameters(
        ({"k": 12}, "K is not from 1 to 8"),
        ({"k": 1001}, "K is not from 1 to 8"),
        ({"dtype": jnp.float8_e4m3fn}, "one type"),
        ({"out_dtype": F32}, "one type"),
        ({"n": 4095}, "16 bytes"),
        ({"transpose_out": True}, "transposed"),
        ({"epilogue": jax.nn.gelu}, "epilogue"),
        ({"epilogue": pg.Epilogue(lambda gate, up: up, gated="halves")}, "epilogue"),
    )
    def test_passed_over_without_a_build(self, changes, reason):
        with pg.testing.simulate("sm_90"), mock.patch.object(library, "load", side_effect=AssertionError("built")):
            entry = _explain(**{"m": 8192, "n": 4096, "k": 7, **changes})
        self.assertEqual(entry.backend, "hopper")
        self.assertIn(reason, entry.rejected["ffi"])

    @parameterized.parameters((7, BF16, True), (8, BF16, False), (3, F32, True), (4, F32, False))
    def test_default_for_a_dense_product_only_if_k_is_unaligned(self, k, dtype, is_default):
        with pg.testing.simulate("sm_90"):
            [entry] = pg.explain(biased, shaped(512, k, dtype=dtype), shaped(k, 4096, dtype=dtype))
        self.assertEqual(entry.backend == "ffi", is_default)

    @parameterized.parameters((16, 1, "xla"), (16, 7, "xla"), (8192, 2, "xla"), (8192, 7, "xla"), (8192, 1, "ffi"))
    def test_bare_dense_product_builds_only_where_xla_is_slow(self, m, k, backend):
        with pg.testing.simulate("sm_90"), mock.patch.object(library, "load", wraps=library.load) as load:
            [entry] = pg.explain(pg.matmul, shaped(m, k), shaped(k, 4096))
        self.assertEqual((entry.backend, load.called), (backend, backend == "ffi"))

    def test_other_devices_and_named_backends_build_nothing(self):
        with mock.patch.object(library, "load", side_effect=AssertionError("built")):
            with jax.default_device("cpu"):
                self.assertEqual(_explain(64, 64, 7).backend, "xla")
            with pg.testing.simulate("gfx942"):
                self.assertIn("NVIDIA", _explain(64, 64, 7).rejected["ffi"])
            with pg.testing.simulate("sm_90"):
                self.assertEqual(_explain(64, 64, 7, backend="hopper").backend, "hopper")

    @parameterized.parameters(
        ({"out_dtype": jnp.float8_e4m3fn}, "float8"),
        ({"dtype": F32, "precision": jax.lax.DotAlgorithmPreset.BF16_BF16_F32}, "precision"),
        ({"epilogue": pg.Epilogue(lambda *values: sum(values), *range(17))}, "at most 16 epilogue operands"),
        ({"epilogue": lambda acc: sum(acc + i for i in range(200))}, "at most 256 epilogue instructions"),
    )
    def test_refusal(self, options, reason):
        with self.assertRaisesRegex(pg.UnsupportedError, reason):
            _explain(64, 64, 7, backend="ffi", **options)

    @parameterized.parameters(
        (FfiConfig(warps=9), "config.warps: got 9, expected an integer from 1 to 8"),
        (FfiConfig(tile_m=0), "config.tile_m: got 0"),
        (FfiConfig(tile_k=1.5), "config.tile_k: got 1.5"),
        (FfiConfig(tile_k=128), "config.tile_k: got 128, expected less: a block needs 86016 bytes"),
    )
    def test_impossible_config(self, config, message):
        with self.assertRaisesRegex(ValueError, message):
            _explain(64, 64, 1001, config=config)

    def test_every_shape_gets_a_valid_default(self):
        rng = np.random.default_rng(0)
        with pg.testing.simulate("sm_90"):
            for _ in range(100):
                m, n, k, groups = (int(2**power) for power in rng.uniform(0, [20, 15, 8, 10]))
                epilogue = rng.choice([None, jax.nn.mish, pg.swiglu(limit=7.0)])
                entry = _explain(m, 2 * n, k, groups=groups, epilogue=epilogue, backend="ffi")
                self.assertIsInstance(entry.config, FfiConfig)


class ProgramTest(ProductTest):
    backend = "ffi"

    @parameterized.parameters(BF16, F32)
    def test_one_call_and_no_temporary_memory(self, dtype):
        def expand(x, w, bias, base, *groups):
            options = {"epilogue": pg.Epilogue(jnp.add, base), "fill": base, "plane_splits": (100, 201)}
            return self.grouped_matmul(x, w, pg.Groups.from_offsets(*groups), bias=bias, transpose_rhs=True, **options)

        floats = [shaped(*shape, dtype=dtype) for shape in ((50, 3, 7), (4, 301, 7), (4, 301), (50, 301))]
        compiled = (
            jax.jit(expand).lower(*floats, *(shaped(*shape, dtype="int32") for shape in ((6,), (5,), ()))).compile()
        )
        self.assertEqual(compiled.as_text().count("custom_call_target"), 1)
        self.assertEqual(compiled.memory_analysis().temp_size_in_bytes, 0)

    def test_default_call_in_a_simulation(self):
        x, w = self.random(20, 3), self.random(3, 64)
        with pg.testing.simulate("sm_90"):
            self.assertIn("pallas_gemm_ffi", jax.jit(biased).lower(x, w).as_text())
            self.assert_close(biased(x, w), oracle.dense(x, w) + oracle.wide(w[0]))

    def test_strict_promotion(self):
        x, w = self.random(5, 3), self.random(2, 3, 8)
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            result = self.grouped_matmul(x, w, [1, 4], bias=w[:, 0], epilogue=lambda acc: 2 * acc, fill=1)
        owners = [0, 1, 1, 1, 1]
        self.assert_close(result, 2 * (oracle.grouped(x, w, owners) + oracle.wide(w[owners, 0])))

    @parameterized.parameters(*range(20))
    def test_random_epilogue(self, seed):
        """Values are reused, unused and out of order, which is what the assembler must keep apart."""
        rng = np.random.default_rng(seed)
        steps = [(rng.integers(5), rng.integers(0, 4 + step, 3)) for step in range(rng.integers(0, 10))]
        output = rng.integers(4 + len(steps)) if seed % 4 == 0 else -1

        def fn(xp, *values):
            values = list(values)
            for kind, picks in steps:
                a, b, c = (values[pick] for pick in picks)
                values.append([a - b, a + b, xp.maximum(a, b), 2 - a, xp.where(a < b, c, a)][kind])
            return values[output]

        x, w, *operands = (rng.integers(-3, 4, shape).astype(F32) for shape in ((5, 3), (3, 32), (5, 16), (5, 16)))
        epilogue = pg.Epilogue(functools.partial(fn, jnp), *operands, gated="halves")
        np.testing.assert_array_equal(self.matmul(x, w, epilogue=epilogue), fn(np, *np.hsplit(x @ w, 2), *operands))

    @parameterized.parameters("bfloat16", "float16")
    def test_every_16_bit_value_is_read_and_rounded_as_numpy_does(self, name):
        with np.errstate(all="ignore"):
            values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(name))
            widened = values.astype(F32)
            ties = (widened[:-1] / 2 + widened[1:] / 2)[np.abs(widened[:-1]) > 1e-30]
            near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([65520])])
            for given, dtype in ((values, F32), (near, values.dtype)):
                zeros = np.zeros((1, 1), BF16), np.zeros((1, len(given)), BF16)
                result = self.matmul(*zeros, epilogue=pg.Epilogue(lambda _, value: value, given), out_dtype=dtype)
                np.testing.assert_array_equal(oracle.wide(result[0]), oracle.wide(given.astype(dtype)))
