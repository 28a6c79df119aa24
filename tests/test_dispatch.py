import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm.configs import HopperConfig, SkinnyConfig, XlaConfig
from tests import oracle
from tests.harness import BF16, F16, F32, ProductTest, shaped, stored

FP8 = jnp.float8_e4m3fn


class DispatchTest(parameterized.TestCase):
    @parameterized.parameters(("sm_90", "hopper"), ("sm_100", "blackwell"), ("gfx942", "triton"))
    def test_one_jitted_function_is_chosen_for_anew_on_each_device(self, arch, backend):
        product, operand = jax.jit(pg.matmul), shaped(256, 256)
        with jax.default_device("cpu"):
            [on_cpu] = pg.explain(product, operand, operand)
            with pg.testing.simulate(arch):
                [simulated] = pg.explain(product, operand, operand)
        self.assertEqual((on_cpu.backend, simulated.backend), ("xla", backend))
        self.assertIn("needs an SM90 GPU", on_cpu.rejected["hopper"])

    def test_explain_lists_nested_products_in_order_and_prints_a_table(self):
        def model(x, w, experts, sizes):
            x, _ = jax.lax.scan(lambda x, w: (pg.matmul(x, w, config=XlaConfig(tile_m=3)), None), x, w)
            return pg.grouped_matmul(x, experts, sizes, epilogue=lambda acc: acc * np.ones(8, F32))

        with pg.testing.simulate("sm_90"):
            entries = pg.explain(model, shaped(512, 64), shaped(2, 64, 64), shaped(4, 64, 8), shaped(4, dtype="int32"))
        self.assertIsInstance(entries, list)
        self.assertEqual([entry.backend for entry in entries], ["xla", "hopper"])
        self.assertEqual(entries[0].config, XlaConfig(tile_m=3))
        facts = ["xla", "M=512 N=64 K=64", "hopper", "epilogue unfused: it closes over an array"]
        self.assertContainsInOrder(facts, str(entries))

    @parameterized.parameters(
        (F32, F32, {"precision": "highest"}, "precision"),
        (F32, BF16, {}, "cannot hold"),
        (BF16, F16, {}, "cannot hold"),
        (F32, FP8, {}, "cannot hold"),
        (BF16, BF16, {"out_dtype": FP8}, "float8"),
    )
    def test_named_backend_never_falls_back(self, x_dtype, w_dtype, options, reason):
        operands = shaped(128, 64, dtype=x_dtype), shaped(64, 64, dtype=w_dtype)
        with pg.testing.simulate("sm_90"):
            [entry] = pg.explain(lambda x, w: pg.matmul(x, w, **options), *operands)
            self.assertEqual(entry.backend, "triton" if w_dtype == FP8 else "xla")
            self.assertIn(reason, entry.rejected["hopper"])
            for request in ({"backend": "hopper"}, {"config": HopperConfig()}):
                with self.assertRaisesRegex(pg.UnsupportedError, reason):
                    jax.eval_shape(lambda x, w, request=request: pg.matmul(x, w, **options, **request), *operands)

    def test_default_matmul_precision_is_obeyed(self):
        operand = shaped(128, 128, dtype=F32)
        with pg.testing.simulate("sm_90"), jax.default_matmul_precision("highest"):
            self.assertEqual(pg.explain(pg.matmul, operand, operand)[0].backend, "xla")

    def test_every_shape_gets_a_valid_default(self):
        rng = np.random.default_rng(0)
        with pg.testing.simulate("sm_90"):
            for _ in range(150):
                experts, m, n, k = (int(2**power) for power in rng.uniform(0, [10, 17, 15, 15]))
                dtype, epilogue = rng.choice(["bfloat16", "float32"]), rng.choice([None, pg.swiglu()])

                def products(x, w, sizes, epilogue=epilogue):
                    options = {"epilogue": epilogue, "backend": "hopper"}
                    return pg.grouped_matmul(x, w, sizes, **options), pg.matmul(x, w[0], **options)

                args = (
                    shaped(m, k, dtype=dtype),
                    shaped(experts, k, 2 * n, dtype=dtype),
                    shaped(experts, dtype="int32"),
                )
                self.assertEqual([type(entry.config) for entry in pg.explain(products, *args)], [HopperConfig] * 2)

    @parameterized.parameters(
        ("sm_90", (1, 4096), (4096, 4096), "skinny"),
        ("sm_90", (48, 4096), (4096, 4096), "skinny"),
        ("sm_90", (49, 4096), (4096, 4096), "hopper"),
        ("sm_90", (64, 7168), (576, 7168), "skinny"),
        ("sm_90", (48, 4096), (14336, 4096), "hopper"),
        ("sm_90", (128, 16, 128), (128, 512, 128), "skinny"),
        ("sm_90", (128, 32, 128), (128, 512, 128), "hopper"),
        ("sm_90", (64, 16, 4096), (4096, 4096), "hopper"),  # Shared weights make it 1024 rows.
        ("sm_90", (1, 7168), (256, 7168), "xla"),
        ("sm_90", (1, 4096), (2048, 4096), "skinny"),
        ("sm_100", (64, 4096), (4096, 4096), "skinny"),
        ("sm_100", (65, 4096), (4096, 4096), "blackwell"),
        ("sm_90", (8192, 36), (4096, 36), "xla"),
        ("sm_90", (8192, 40), (4096, 40), "hopper"),
    )
    def test_crossover(self, arch, x, w, backend):
        with pg.testing.simulate(arch):
            [entry] = pg.explain(lambda x, w: pg.matmul(x, w, transpose_rhs=True), shaped(*x), shaped(*w))
        self.assertEqual(entry.backend, backend)
        self.assertEqual("skinny" in entry.rejected, backend != "skinny")

    @parameterized.parameters(
        (None, 1, 14336, 4096, {"method": "dot"}),
        (None, 8, 32768, 128, {"method": "short"}),
        (None, 8, 4096, 4096, {"method": "ring"}),
        (None, 256, 2048, 4096, {"split_k": 2}),
        (None, 4096, 4096, 4096, {"split_k": 1}),
        ("mxfp4", 32, 4096, 4096, {"split_k": 2, "panel_m": 2}),
        ("mxfp4", 8, 4096, 4096, {"method": "ring", "tile_n": 32}),
    )
    def test_default_fills_the_gpu(self, format, m, n, k, fields):
        with pg.testing.simulate("sm_90"):
            [entry] = pg.explain(lambda x, w: pg.matmul(x, w, transpose_rhs=True), shaped(m, k), stored(format, n, k))
        self.assertEqual({name: getattr(entry.config, name) for name in fields}, fields)

    def test_every_shape_gets_a_valid_skinny_default(self):
        rng = np.random.default_rng(0)
        with pg.testing.simulate("sm_90"):
            for _ in range(300):
                batch, m, n, k = (int(2**power) for power in rng.uniform(0, [3, 8, 15, 15]))
                options = {"epilogue": rng.choice([None, pg.swiglu()]), "transpose_rhs": rng.random() < 0.5}
                w = shaped(batch, 2 * n, k) if options["transpose_rhs"] else shaped(batch, k, 2 * n)
                [entry] = pg.explain(functools.partial(pg.matmul, backend="skinny", **options), shaped(batch, m, k), w)
                self.assertIsInstance(entry.config, SkinnyConfig)

    def test_every_quantized_shape_gets_a_valid_default(self):
        rng = np.random.default_rng(0)
        with pg.testing.simulate("sm_90"):
            for _ in range(120):
                experts, m, n, k = (int(2**power) for power in rng.uniform(0, [9, 16, 14, 9]))
                x_format, w_format = rng.choice([(None, "mxfp4"), (None, "mxfp8"), ("fp8_1x128", "fp8_128x128")])
                options = {
                    "epilogue": rng.choice([None, pg.swiglu()]),
                    "out_dtype": rng.choice(["bfloat16", "float32"]),
                }
                options["transpose_rhs"] = True

                def products(x, w, sizes, options=options):
                    return pg.grouped_matmul(x, w, sizes, **options), pg.matmul(x, w[0], **options)

                x, w = stored(x_format, m, 32 * k), stored(w_format, experts, 2 * n, 32 * k)
                entries = pg.explain(products, x, w, shaped(experts, dtype="int32"))
                dense = "skinny" if x_format is None and m <= 16 else "hopper"
                self.assertEqual([entry.backend for entry in entries], ["hopper", dense])

    def test_configs_are_frozen_and_keyword_only(self):
        with self.assertRaises(TypeError):
            HopperConfig(128)
        with self.assertRaises(dataclasses.FrozenInstanceError):
            XlaConfig().tile_m = 1

    def test_unknown_architecture(self):
        with self.assertRaisesRegex(ValueError, "arch: got 'sm_75'"), pg.testing.simulate("sm_75"):
            pass


class XlaTest(ProductTest):
    backend = "xla"

    @parameterized.parameters((F32, BF16, F32), (BF16, F16, F32), (FP8, F16, F16), (FP8, jnp.float8_e5m2, BF16))
    def test_mixed_types(self, x_dtype, w_dtype, common):
        x, w = self.random(9, 16, dtype=x_dtype), self.random(2, 16, 8, dtype=w_dtype)
        self.assert_close(self.grouped_matmul(x, w, [4, 5]), oracle.grouped(x, w, [0] * 4 + [1] * 5), common)

    def test_highest_precision_keeps_all_of_float32(self):
        x, w = (self.rng.standard_normal((64, 64)).astype(F32) for _ in range(2))
        self.assert_close(self.matmul(x, w, precision="highest"), oracle.dense(x, w))

    @parameterized.parameters(BF16, F32)
    def test_memory_and_work_do_not_grow_with_the_experts(self, dtype):
        def compiled(experts):
            args = (
                shaped(1024, 256, dtype=dtype),
                shaped(experts, 256, 256, dtype=dtype),
                shaped(experts, dtype="int32"),
            )
            return jax.jit(lambda *args: self.grouped_matmul(*args, config=XlaConfig(tile_m=32))).lower(*args).compile()

        few, many = compiled(4), compiled(256)
        self.assertLess(many.memory_analysis().temp_size_in_bytes, few.memory_analysis().temp_size_in_bytes + 2**16)
        self.assertLess(many.cost_analysis()["flops"], 1.1 * few.cost_analysis()["flops"])
