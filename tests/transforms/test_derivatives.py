"""The rules of differentiation, against plain jax.numpy and against finite differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax, test_util

import pallas_gemm as pg
from pallas_gemm._core.device import current_device
from tests.harness import BF16, F16, F32, shaped
from tests.quantized_oracle import random_qarray
from tests.transform_cases import (
    CASES,
    IDS,
    OFFSETS,
    E,
    K,
    M,
    N,
    assert_trees_close,
    choices,
    grouped,
    loss,
    reversed_gradient,
    routed,
)


def second_order(function, arrays, direction):
    """The gradient of a forward derivative of a gradient, which takes each rule through each other."""
    gradient = jax.grad(loss(function))

    def curvature(arrays):
        return sum(jnp.vdot(each, each) for each in jax.tree.leaves(gradient(arrays)))

    return jax.jvp(gradient, (arrays,), (direction,))[1], jax.grad(curvature)(arrays)


class DerivativesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_matmul_precision("highest"))

    def assert_same(self, transform, ours, plain, *args, **tolerance):
        results = (jax.jit(functools.partial(transform, function))(*args) for function in (ours, plain))
        assert_trees_close(*results, **tolerance)

    def assert_same_gradient(self, ours, plain, arrays, **tolerance):
        self.assert_same(lambda f, a: jax.value_and_grad(loss(f))(a), ours, plain, arrays, **tolerance)

    @parameterized.parameters(*CASES)
    def test_first_order(self, name):
        def both_modes(function, arrays, direction):
            return jax.jvp(function, (arrays,), (direction,)), jax.grad(loss(function))(arrays)

        case = CASES[name]
        self.assert_same(both_modes, case.ours, case.plain, case.arrays(), case.arrays(1))

    @parameterized.parameters("dense", "grouped_bias_and_fill", "pair_and_closure")
    def test_second_order(self, name):
        case = CASES[name]
        self.assert_same(second_order, case.ours, case.plain, case.arrays(), case.arrays(1))

    def check_finite_differences(self, name):
        case = CASES[name]
        test_util.check_grads(jax.jit(case.ours), (case.arrays(),), order=2, eps=3e-3, atol=2e-2, rtol=2e-2)

    def test_finite_differences(self):
        self.check_finite_differences("halves")

    @parameterized.parameters(*CASES)
    @pytest.mark.exhaustive
    def test_finite_differences_of_every_case(self, name):
        self.check_finite_differences(name)

    @parameterized.parameters("x", "w", "bias", "fill")
    def test_one_argument_alone_and_its_transpose(self, name):
        case = CASES["grouped_bias_and_fill"]

        def transforms(function, arrays, cotangent):
            def of_one(value):
                return function({**arrays, name: value})

            return jax.grad(loss(of_one))(arrays[name]), jax.vjp(of_one, arrays[name])[1](cotangent)

        arrays, cotangent = case.arrays(), case.arrays(1)["fill"]
        self.assert_same(transforms, case.ours, case.plain, arrays, cotangent)
        arrays |= {other: 0 * arrays[other] for other in ("bias", "fill") if other != name}
        transposed = jax.linear_transpose(lambda value: case.ours({**arrays, name: value}), arrays[name])(cotangent)
        assert_trees_close(transposed, transforms(case.plain, arrays, cotangent)[1])

    def test_eagerly(self):
        case = CASES["pair_and_closure"]
        arrays = case.arrays()
        with jax.checking_leaks():
            assert_trees_close(jax.grad(loss(case.ours))(arrays), jax.jit(jax.grad(loss(case.plain)))(arrays))

    def test_scan_and_remat(self):
        def stacked(function, arrays, layers):
            @jax.checkpoint
            def layer(x, w):
                return function({**arrays, "x": x, "w": w})[:, :K], None

            return jax.grad(loss(lambda x, layers: lax.scan(layer, x, layers)[0]), (0, 1))(arrays["x"], layers)

        case = CASES["interleaved"]
        layers = np.stack([case.arrays(seed)["w"] for seed in range(3)])
        self.assert_same(stacked, case.ours, case.plain, case.arrays(), layers)

    @parameterized.named_parameters(
        ("relu_at_zero", lambda acc: jax.nn.relu(acc - lax.stop_gradient(acc)) + acc),
        ("straight_through", lambda acc: acc + lax.stop_gradient(jnp.round(acc) - acc)),
        ("custom_vjp", reversed_gradient),
        ("constant", lambda acc: 2.0),
    )
    def test_epilogue_keeps_its_own_derivative(self, epilogue):
        self.assert_same_gradient(
            lambda a: pg.matmul(a["x"], a["w"], epilogue=epilogue),
            lambda a: jnp.broadcast_to(epilogue(a["x"] @ a["w"]), (M, N)),
            CASES["dense"].arrays(),
        )

    @parameterized.parameters(0.0, None)
    def test_skipped_rows_reach_no_gradient(self, fill):
        def ours(a):
            epilogue = pg.Epilogue(lambda acc, by_row, by_column: jnp.log(acc**2) * by_row * by_column, a["r"], a["c"])
            return grouped(a, bias=a["bias"], epilogue=epilogue, fill=fill)

        pull_back = jax.jit(lambda arrays, cotangent: jax.vjp(ours, arrays)[1](cotangent))
        arrays = {**CASES["unfused"].arrays(), "r": np.ones((M, 1), F32), "c": np.ones(N, F32)}
        live, cotangent = np.asarray(choices({})).any(axis=1, keepdims=True), np.ones((M, N), F32)
        spoiled = {name: np.where(live, arrays[name], np.nan) for name in ("x", "r")}
        spoiled |= {name: arrays[name].copy() for name in ("w", "bias")}
        spoiled["w"][1] = spoiled["bias"][1] = np.nan  # This expert has no rows.
        [gradients] = pull_back(arrays | spoiled, np.where(live, cotangent, np.nan))
        assert_trees_close(gradients, pull_back(arrays, cotangent)[0], tolerance=0)
        for unused in (gradients["x"][~live[:, 0]], gradients["w"][1], gradients["bias"][1]):
            np.testing.assert_array_equal(unused, 0)

    @parameterized.parameters(
        ("w", "mxfp4"),
        ("w", "fp8_128x128"),
        ("w", "int4_1x32+zeros"),
        ("x", "fp8_128x128"),
        ("x", "nvfp4"),
        ("x", "int8_1xK"),
    )
    def test_quantized_operand_is_a_constant(self, name, format):
        rng = np.random.default_rng(0)
        shapes = {"x": (M, 64), "w": (E, N, 64), "bias": (N,)}
        arrays = {key: (0.2 * rng.standard_normal(shape)).astype(F32) for key, shape in shapes.items()}
        q = jax.tree.map(jnp.asarray, random_qarray(rng, arrays.pop(name).shape, format))
        arrays = jax.tree.map(lambda array: array / 16, arrays)

        def ours(a, q):
            return grouped({**a, name: q}, bias=a["bias"], epilogue=jnp.tanh, transpose_rhs=True)

        def plain(a):
            sums = routed({**a, name: pg.dequantize(q)}, subscripts="mk,enk") + a["bias"]
            return jnp.tanh(sums) * choices(a).sum(axis=1, keepdims=True)

        gradients, of_q = jax.jit(jax.grad(loss(ours), (0, 1), allow_int=True))(arrays, q)
        assert_trees_close(gradients, jax.jit(jax.grad(loss(plain)))(arrays))
        if format != "mxfp4":  # Whose scales have a type without a zero.
            np.testing.assert_array_equal(of_q.scales.astype(F32), 0)

    @parameterized.parameters((BF16, BF16, F32), (F16, F32, None), (BF16, F16, None), (BF16, "float8_e4m3fn", None))
    def test_gradients_have_the_types_of_their_arguments(self, x_dtype, w_dtype, out_dtype):
        arrays = CASES["grouped"].arrays()
        arrays = {"x": arrays["x"].astype(x_dtype), "w": arrays["w"].astype(w_dtype)}
        ours = jax.jit(jax.grad(loss(lambda a: grouped(a, out_dtype=out_dtype).astype(F32))))(arrays)
        plain = jax.jit(jax.grad(loss(lambda a: routed(jax.tree.map(lambda leaf: leaf.astype(F32), a)))))(arrays)
        assert_trees_close(ours, plain, tolerance=2 * max(float(jnp.finfo(dtype).eps) for dtype in (x_dtype, w_dtype)))

    @parameterized.parameters((0, 4, 4, 2), (4, 0, 4, 2), (4, 4, 0, 2), (4, 4, 4, 0))
    def test_empty_sizes(self, m, k, n, experts):
        def total(x, w, bias):
            sizes = np.full(experts, m // 2)
            return pg.grouped_matmul(x, w, sizes, bias=bias, epilogue=jnp.sin).sum() + pg.matmul(x, w.sum(0)).sum()

        arrays = np.zeros((m, k), F32), np.zeros((experts, k, n), F32), np.zeros((experts, n), F32)
        expected = *arrays[:2], np.full((experts, n), m // 2, F32)
        assert_trees_close(jax.jit(jax.grad(total, (0, 1, 2)))(*arrays), expected)

    def test_backward_products_run_on_the_kernels_and_none_is_wasted(self):
        def total(x, w, **options):
            groups = pg.Groups.from_offsets(OFFSETS, IDS)
            return pg.grouped_matmul(x, w, groups, **options).astype(F32).sum()

        def backends(argnums, **options):
            gradient = jax.grad(functools.partial(total, **options), argnums)
            with pg.testing.simulate("sm_90"):
                return [(entry.backend, entry.config is None) for entry in pg.explain(gradient, *operands)]

        operands = shaped(512, 256), shaped(E, 256, 256)
        self.assertEqual(backends(0), [("hopper", False)] * 2)
        self.assertEqual(backends(0, epilogue=pg.swiglu()), [("hopper", False)] * 2)
        self.assertEqual(backends(1), [("hopper", False), ("hopper", True)])
        self.assertEqual(backends(1, backend="xla"), [("xla", False), ("xla", True)])

    def test_backend_without_a_backward_kernel_hands_it_on(self):
        gradient = jax.grad(lambda x, w: pg.matmul(x, w, backend="skinny").astype(F32).sum(), 1)
        with pg.testing.simulate("sm_90"):
            forward, backward = pg.explain(gradient, shaped(8, 256), shaped(256, 256))
        self.assertEqual((forward.backend, backward.backend), ("skinny", "xla"))
        self.assertIn("no kernel for the gradient", backward.rejected["skinny"])

    @parameterized.parameters(
        ("sm_90", BF16, ("hopper", "hopper")),
        ("sm_90", F32, ("xla", "triton")),
        ("sm_100", F16, ("blackwell", "blackwell")),
        ("gfx942", BF16, ("triton", "triton")),
    )
    def test_default_backend_of_a_dense_and_a_grouped_weight_gradient(self, arch, dtype, backends):
        def total(w, x):
            return pg.matmul(x, w[0]).sum() + pg.grouped_matmul(x, w, np.int32([500, 12])).sum()

        with pg.testing.simulate(arch), jax.default_matmul_precision("default"):
            entries = pg.explain(jax.grad(total), shaped(2, 4096, 4096, dtype=dtype), shaped(512, 4096, dtype=dtype))
        gradients = sorted((entry.product, entry.backend) for entry in entries if entry.config is None)
        self.assertEqual(tuple(backend for _, backend in gradients), backends)

    def test_only_the_sums_are_kept_for_the_epilogue(self):
        def pull_back(x, w):
            return jax.vjp(functools.partial(pg.matmul, epilogue=jax.nn.gelu), x, w)[1]

        kept = jax.tree.leaves(jax.eval_shape(pull_back, shaped(64, 8), shaped(8, 32)))
        self.assertEqual([each.dtype for each in kept if each.size == 64 * 32], [F32])

    @parameterized.parameters((None,), (("cpu", "tpu"),))
    def test_export(self, platforms):
        if platforms and jax.default_backend() != "cpu":
            self.skipTest("it runs the exported program on a CPU")
        case = CASES["interleaved"]
        arrays = case.arrays()
        targets = "__gpu$xla.gpu.triton", f"pallas_gemm_ffi_{current_device().arch}"  # For exact float32 on a GPU.
        unchecked = list(map(jax.export.DisabledSafetyCheck.custom_call, targets))
        exported = jax.export.export(jax.jit(case.ours), platforms=platforms, disabled_checks=unchecked)(arrays)
        self.assert_same_gradient(exported.call, case.plain, arrays)

    def test_export_refuses_symbolic_shapes(self):
        with self.assertRaisesRegex(TypeError, r"x: got the symbolic shape \(m, 8\)"):
            jax.export.export(jax.jit(pg.matmul))(shaped(*jax.export.symbolic_shape("m, 8")), shaped(8, 8))
