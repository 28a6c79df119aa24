"""Experts that are sharded under plain `jit` stay where they are, and so do their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import pallas_gemm as pg
from tests import absent_gpu
from tests.eight_devices import AXIS_TYPES, HAS_DEVICES, MOVES, collectives, mesh_of, placed
from tests.harness import BF16, F32
from tests.moe_oracle import assert_near, densely, inputs, pulled_back
from tests.quantized_oracle import random_qarray
from tests.transform_cases import CASES, K, N, assert_trees_close, grouped, loss

EXPERTS = 8
# Rows 0 and 15 are in no group, two groups are skipped, expert 7 has two groups, and one device's experts have none.
_ROUTING = {"offsets": np.int32([1, 3, 5, 6, 7, 9, 10, 13, 15]), "ids": np.int32([7, 0, -1, 1, 4, 8, 7, 6])}
_GROUPED = [name for name, case in CASES.items() if "e" in case.axes["w"]]
_LAYOUTS = {
    "alone": {"e": "b"},
    "one_each": {"e": ("a", "b")},
    "beside_rows": {"e": "b", "m": "a"},
    "beside_n": {"e": "a", "n": "b", "N": "b"},
    "beside_k": {"e": "b", "k": "a"},
    "on_the_rows_axis": {"e": "b", "m": "b"},
    "on_the_outer_of_the_rows_axes": {"e": "a", "m": ("a", "b")},
    "on_more_axes_than_the_rows": {"e": ("a", "b"), "m": "b"},
}


def routed_with_gradient(function):
    def routed(arrays):
        return function(arrays | _ROUTING)

    return lambda arrays: (routed(arrays), jax.grad(loss(routed))(arrays))


@functools.cache
def expected(name):
    return jax.device_get(jax.jit(routed_with_gradient(CASES[name].plain))(CASES[name].arrays(experts=EXPERTS)))


def moved(compiled):
    return [shape for name, shape in collectives(compiled) if name in MOVES]


class ExpertsTestCase(parameterized.TestCase):
    __test__ = HAS_DEVICES

    def assert_sharded_alike(self, actual, wanted):
        for got, like in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
            self.assertTrue(got.sharding.is_equivalent_to(like.sharding, like.ndim), (got.sharding, like.sharding))

    def assert_no_device_has_all(self, compiled, weights):
        """No instruction at all, and so no collective either, has the shape of all experts."""
        for leaf in jax.tree.leaves(weights):
            self.assertNotRegex(compiled.as_text(), rf"[\[,]{','.join(map(str, leaf.shape))}\]")


class ProductTest(ExpertsTestCase):
    def check(self, name, layout, kind):
        case, mesh, names = CASES[name], mesh_of(kind), _LAYOUTS[layout]
        if (name, layout) == ("halves", "beside_n"):  # Halves of one array do not line up across shards.
            names = {"e": names["e"]}
        specs = {key: P(*map(names.get, axes)) for key, axes in case.axes.items()}
        out_sharding = jax.NamedSharding(mesh, specs.pop("out"))
        arrays = placed(mesh, case.arrays(experts=EXPERTS), specs)
        with jax.set_mesh(mesh):
            compiled = jax.jit(routed_with_gradient(case.ours)).lower(arrays).compile()
            result, gradients = compiled(arrays)
        assert_trees_close((result, gradients), expected(name))
        self.assertTrue(result.sharding.is_equivalent_to(out_sharding, 2), result.sharding)
        self.assert_sharded_alike(gradients["w"], arrays["w"])
        self.assert_no_device_has_all(compiled, arrays["w"])
        if not layout.startswith("on_") and (name, layout) != ("planes", "beside_n"):
            self.assertEmpty(moved(compiled))

    def test_rows_that_travel(self):
        self.check("grouped_bias_and_fill", "on_the_outer_of_the_rows_axes", "explicit")

    @parameterized.product(name=_GROUPED, layout=list(_LAYOUTS), kind=list(AXIS_TYPES))
    @pytest.mark.exhaustive
    def test_every_layout(self, name, layout, kind):
        self.check(name, layout, kind)

    @pytest.mark.exhaustive
    def test_shardings_that_only_jit_was_given(self):
        mesh, arrays = mesh_of("auto"), CASES["grouped"].arrays(experts=EXPERTS)
        shardings = {"x": jax.NamedSharding(mesh, P()), "w": jax.NamedSharding(mesh, P("b"))}
        compiled = jax.jit(routed_with_gradient(grouped), in_shardings=[shardings]).lower(arrays).compile()
        assert_trees_close(compiled(arrays), expected("grouped"))
        self.assert_no_device_has_all(compiled, arrays["w"])

    @parameterized.product(out_dtype=[BF16, jnp.float8_e4m3fn], kind=["auto", "explicit"])
    @pytest.mark.exhaustive
    def test_the_numbers_are_those_of_one_device(self, out_dtype, kind):
        arrays = CASES["grouped"].arrays(experts=EXPERTS)
        arrays["x"][2], arrays["w"][2] = np.nan, np.nan

        @jax.jit
        def product(arrays):
            return grouped(arrays | _ROUTING, epilogue=jnp.sin, fill=-3, out_dtype=out_dtype)

        sharded = placed(mesh_of(kind), arrays, {"x": P("b"), "w": P("b")})
        ours, alone = (np.asarray(product(each)).astype(F32) for each in (sharded, arrays))
        np.testing.assert_array_equal(ours, alone)

    @parameterized.product(format=["mxfp4", "nvfp4", "fp8_128x128", "int4_1x32+zeros"], kind=["auto", "explicit"])
    @pytest.mark.exhaustive
    def test_quantized(self, format, kind):
        rng, mesh, sizes = np.random.default_rng(0), mesh_of(kind), np.int32([3, 0, 1, 2, 0, 0, 5, 4])
        x, w = rng.standard_normal((16, 128), F32), random_qarray(rng, (EXPERTS, 256, 128), format)

        def both_passes(x, w):
            result, pull_back = jax.vjp(lambda x: pg.grouped_matmul(x, w, sizes, transpose_rhs=True), x)
            return result, pull_back(result)

        sharded = jax.tree.map(lambda leaf: placed(mesh, leaf, P("b") if leaf.ndim else P()), w)
        compiled = jax.jit(both_passes).lower(x, sharded).compile()
        assert_trees_close(compiled(x, sharded), jax.jit(both_passes)(x, w))
        self.assertEmpty(moved(compiled))

    @parameterized.product(mapped=["x", "w"], kind=["auto", "explicit"])
    @pytest.mark.exhaustive
    def test_second_derivatives_under_vmap(self, mapped, kind):
        case, mesh = CASES["halves"], mesh_of(kind)
        arrays = case.arrays(experts=EXPERTS)
        arrays[mapped] = np.stack([case.arrays(seed, EXPERTS)[mapped] for seed in range(4)])

        def transformed(function):
            first = jax.grad(loss(lambda arrays: function(arrays | _ROUTING)))
            second = jax.grad(lambda arrays: sum(jnp.sin(each).sum() for each in first(arrays).values()))
            return jax.jit(jax.vmap(second, ({key: 0 if key == mapped else None for key in arrays},)))

        specs = {"x": P("a"), "w": P("b")} if mapped == "x" else {"x": P("b"), "w": P("a", "b")}
        with jax.set_mesh(mesh):
            sharded = placed(mesh, arrays, specs)
            compiled = transformed(case.ours).lower(sharded).compile()
        assert_trees_close(compiled(sharded), transformed(case.plain)(arrays), 1e-4)
        self.assert_no_device_has_all(compiled, case.arrays(experts=EXPERTS)["w"])

    @pytest.mark.exhaustive
    def test_the_hopper_kernels_take_the_rows_of_peers(self):
        arrays = jax.tree.map(lambda leaf: leaf.astype(BF16), CASES["grouped"].arrays(experts=EXPERTS))
        ours, alone = (
            jax.jit(routed_with_gradient(functools.partial(grouped, backend=backend, out_dtype=F32)))
            for backend in ("hopper", "xla")
        )
        with pg.testing.simulate("sm_90"):
            result = ours(placed(mesh_of("explicit", (1, 2)), arrays, P("b")))
        assert_trees_close(result, alone(arrays), 1e-2)

    @parameterized.product(recipe=[None, "fp8"], kind=["auto", "explicit"])
    @pytest.mark.exhaustive
    def test_layers_under_scan(self, recipe, kind):
        rng, sizes = np.random.default_rng(0), np.int32([3, 0, 1, 2, 0, 1, 5, 4])
        x, layers = rng.standard_normal((16, 128), F32), rng.standard_normal((2, EXPERTS, 128, 128), F32) / 12

        def layer(x, w):
            return x + pg.grouped_matmul(x, w.astype(BF16), sizes, epilogue=jnp.tanh, recipe=recipe), None

        step = jax.jit(jax.grad(loss(lambda layers, x: jax.lax.scan(jax.checkpoint(layer), x, layers)[0])))
        with jax.set_mesh(mesh := mesh_of(kind)):
            sharded = placed(mesh, (layers, x), (P(None, "b"), P()))
            compiled = step.lower(*sharded).compile()
        assert_trees_close(compiled(*sharded), step(layers, x), 1e-2)
        self.assert_no_device_has_all(compiled, layers[0])
        self.assertEmpty(moved(compiled))

    @parameterized.parameters("auto", "explicit")
    @pytest.mark.skipif(not absent_gpu.CAN_COMPILE, reason="needs the `compile` dependency group")
    @pytest.mark.exhaustive
    def test_compiles_for_four_gpus(self, kind):
        devices = absent_gpu.devices(90, 4)
        by_device = jax.NamedSharding(jax.sharding.Mesh(devices, ("b",), AXIS_TYPES[kind][:1]), P("b"))
        shapes = {"x": (4096, 512), "w": (EXPERTS, 512, 1024)}
        arrays = {key: jax.ShapeDtypeStruct(shape, BF16, sharding=by_device) for key, shape in shapes.items()}
        with jax.default_device(devices[0]):
            compiled = jax.jit(jax.grad(loss(grouped))).lower(arrays).compile()
        self.assertEqual(compiled.as_text().count('custom_call_target="mosaic_gpu'), 3)
        self.assert_no_device_has_all(compiled, arrays["w"])

    def test_each_device_launches_only_its_own_experts(self):
        with jax.set_mesh(mesh := mesh_of("explicit")):
            arrays = placed(mesh, CASES["grouped"].arrays(experts=EXPERTS), {"x": P(), "w": P("b")})
            products = [entry.product for entry in pg.explain(jax.grad(loss(grouped)), arrays)]
        self.assertIn(f"E=2 M=16 N={N} K={K} float32", products)
        self.assertIn(f"weight gradient E=2 M=16 P={K} Q={N} float32", products)


class MoeTest(ExpertsTestCase):
    def check(self, tokens, kind):
        _, w_in, w_out, _, _ = args = inputs((16,), experts=EXPERTS, width=24)
        biases = {"bias_in": w_in[:, 0], "bias_out": w_out[:, 0]}
        with jax.set_mesh(mesh := mesh_of(kind)):
            sharded = placed(mesh, (args, biases), ((P(tokens), P("b"), P("b"), P(tokens), P(tokens)), P("b")))
            compiled = jax.jit(lambda args, biases: pulled_back(pg.moe, args, **biases)).lower(*sharded).compile()
            result, gradients = compiled(*sharded)
        assert_near((result, gradients), jax.jit(functools.partial(pulled_back, densely))(args, **biases))
        self.assert_sharded_alike((result, gradients[:3]), (sharded[0][0], sharded[0][:3]))
        self.assert_no_device_has_all(compiled, (w_in, w_out))
        if tokens in (None, "a"):
            self.assertEmpty(moved(compiled))

    @parameterized.parameters("auto", "explicit")
    @pytest.mark.exhaustive
    def test_fully_sharded_data_parallelism_beside_experts(self, kind):
        _, w_in, w_out, _, _ = args = inputs((16,), experts=EXPERTS, width=24)
        biases = {"bias_in": w_in[:, 0], "bias_out": w_out[:, 0]}
        specs = (P("a"), P("b", "a"), P("b", None, "a"), P("a"), P("a")), P("b", "a")
        with jax.set_mesh(mesh := mesh_of(kind)):
            sharded = placed(mesh, (args, biases), specs)
            ours = jax.jit(lambda args, biases: pulled_back(pg.moe, args, **biases))(*sharded)
        assert_near(ours, jax.jit(functools.partial(pulled_back, densely))(args, **biases))
        self.assert_sharded_alike(ours[1][1:3], sharded[0][1:3])

    @parameterized.parameters("auto", "explicit")
    @pytest.mark.exhaustive
    def test_a_shard_map_over_only_the_tokens(self, kind):
        args, specs = inputs((16,), experts=EXPERTS), (P("a"), P(), P(), P("a"), P("a"))
        block = jax.shard_map(pg.moe, in_specs=specs, out_specs=P("a"), axis_names={"a"})
        with jax.set_mesh(mesh := mesh_of(kind)):
            ours = jax.jit(functools.partial(pulled_back, block))(placed(mesh, args, specs))
        assert_near(ours, jax.jit(functools.partial(pulled_back, densely))(args))

    def test_tokens_on_the_experts_axis(self):
        self.check("b", "auto")

    @parameterized.product(tokens=[None, "a", "b", ("a", "b")], kind=list(AXIS_TYPES))
    @pytest.mark.exhaustive
    def test_every_layout(self, tokens, kind):
        self.check(tokens, kind)

    @parameterized.product(quantize=[None, "mxfp8"], kind=["auto", "explicit"])
    @pytest.mark.exhaustive
    def test_quantized(self, quantize, kind):
        x, w_in, w_out, ids, weights = inputs((16,), experts=EXPERTS, hidden=64, width=96)
        experts, mesh = [pg.quantize(w.mT, "mxfp4") for w in (w_in, w_out)], mesh_of(kind)

        def both_passes(x, experts):
            result, pull_back = jax.vjp(
                lambda x: pg.moe(x, *experts, ids, weights, quantize=quantize, transpose_rhs=True), x
            )
            return result, pull_back(x)

        with jax.set_mesh(mesh):
            sharded = placed(mesh, (x, experts), (P("a"), P("b")))
            compiled = jax.jit(both_passes).lower(*sharded).compile()
        assert_near(compiled(*sharded), jax.jit(both_passes)(x, experts))
        self.assertEmpty(moved(compiled))
