"""Sharded operands on 8 simulated devices: the numbers, and what the compiled program moves."""

import functools
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P, lax

import pallas_gemm as pg
from tests import moe_oracle
from tests.eight_devices import AXIS_TYPES, HAS_DEVICES, MOVES, mesh_of, placed, run
from tests.harness import BF16, F32
from tests.quantized_oracle import random_qarray
from tests.transform_cases import CASES, IDS, E, K, M, N, assert_trees_close, grouped, loss, routed

# Which mesh axis each axis of a case is sharded along.
_LAYOUTS = {
    "rows_and_n": {"m": "a", "n": "b", "N": "b"},
    "batch_and_rows": {"b": "b", "m": "a"},
    "rows_and_k": {"m": "b", "k": "a"},
    "n_and_k": {"n": "a", "N": "a", "k": "b"},
    "rows_twice": {"m": ("b", "a")},
}


@pytest.mark.slow
@pytest.mark.skipif(HAS_DEVICES, reason="this is that process")
def test_in_a_process_with_eight_devices(request):
    """The count of devices is fixed when JAX starts."""
    command = [sys.executable, "-m", "pytest", "-n0", "-q", *pathlib.Path(__file__).parent.glob("test_shard*.py")]
    command += ["--exhaustive"] * request.config.getoption("--exhaustive")
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout


def with_gradient(function):
    return lambda arrays: (function(arrays), jax.grad(loss(function))(arrays))


@functools.cache
def expected(name):
    return jax.device_get(jax.jit(with_gradient(CASES[name].plain))(CASES[name].arrays()))


class JitTest(parameterized.TestCase):
    __test__ = HAS_DEVICES

    def check(self, name, layout, kind, shape=(2, 4)):
        case, mesh, names = CASES[name], mesh_of(kind, shape), dict(_LAYOUTS[layout])
        if name in ("halves", "pair_and_closure"):  # Halves of one array do not line up across shards.
            names.pop("N", None)
        if (layout, kind) == ("rows_twice", "mixed"):  # JAX itself moves an array unless its explicit axis leads.
            names["m"] = "a", "b"
        specs = {key: P(*map(names.get, axes)) for key, axes in case.axes.items()}
        out_spec = specs.pop("out")
        arrays = placed(mesh, case.arrays(), specs)
        result, forward = run(case.ours, arrays)
        with jax.set_mesh(mesh):
            gradients, backward = run(jax.grad(loss(case.ours)), arrays)
        assert_trees_close((result, gradients), expected(name))
        self.assertEqual(forward, {"all-reduce"} if "k" in names else set())
        if name != "halves":
            self.assertTrue(result.sharding.is_equivalent_to(jax.NamedSharding(mesh, out_spec), result.ndim))
        if name not in ("planes", "pair_and_closure") or "n" not in names:
            self.assertEmpty(backward & MOVES)

    @parameterized.parameters(
        ("dense", "rows_twice", "auto"),
        ("shared_weights", "batch_and_rows", "auto"),
        ("shared_weights", "n_and_k", "explicit"),
        ("batched_and_transposed", "batch_and_rows", "explicit"),
        ("pair_and_closure", "rows_and_n", "auto"),
        ("grouped_bias_and_fill", "rows_and_k", "auto"),
        ("grouped_operands", "rows_and_n", "explicit"),
        ("interleaved", "rows_and_n", "mixed"),
        ("planes", "rows_and_n", "explicit"),
        ("unfused", "rows_and_k", "explicit"),
    )
    @pytest.mark.exhaustive
    def test_some_layouts(self, name, layout, kind):
        self.check(name, layout, kind)

    @parameterized.product(name=list(CASES), layout=list(_LAYOUTS), kind=list(AXIS_TYPES))
    @pytest.mark.exhaustive
    def test_every_layout(self, name, layout, kind):
        self.check(name, layout, kind)

    def test_mesh_of_six_devices_in_another_order(self):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[6:0:-1]).reshape(3, 2), ("a", "b"))
        arrays = placed(mesh, CASES["grouped"].arrays(), {"x": P("b"), "w": P(None, None, "a")})
        result, collectives = run(grouped, arrays)
        assert_trees_close(result, expected("grouped")[0])
        self.assertEmpty(collectives)

    @parameterized.parameters("auto", "explicit")
    def test_shardings_that_do_not_fit_are_moved(self, kind):
        case = CASES["halves"]
        for x_spec, w_spec in ((P("a"), P(None, "a", "b")), (P("b", "a"), P(None, "b"))):
            arrays = placed(mesh_of(kind), case.arrays(), {"x": x_spec, "w": w_spec})
            assert_trees_close(jax.jit(with_gradient(case.ours))(arrays), expected("halves"))

    @parameterized.parameters("auto", "explicit")
    @pytest.mark.exhaustive
    def test_vmap_over_a_sharded_axis(self, kind):
        case = CASES["grouped_operands"]
        arrays, xs = case.arrays(), np.stack([case.arrays(seed)["x"] for seed in range(4)])

        def transformed(function):
            return with_gradient(lambda a: jax.vmap(lambda x: function({**a, "x": x}))(a["x"]))

        mesh = mesh_of(kind)
        with jax.set_mesh(mesh):
            sharded = placed(mesh, {"x": xs, "residual": arrays["residual"]}, {"x": P("b", "a"), "residual": P("a")})
            ours, collectives = run(transformed(case.ours), arrays | sharded)
        assert_trees_close(ours, jax.jit(transformed(case.plain))(arrays | {"x": xs}))
        self.assertEmpty(collectives & MOVES)

    @parameterized.parameters(
        ("auto", "fp8_128x128", "fp8_128x128", 256, set()),
        ("explicit", "fp8_128x128", "nvfp4", 256, set()),
        ("auto", "mxfp8", "mxfp4", 256, set()),
        ("explicit", "fp8_1x128", "fp8_128x128", 192, {"all-gather"}),  # The shards would end inside a block.
        ("auto", "fp8_1xK", "int4_1xK+zeros", 256, set()),
        ("explicit", "int8_1xK", "int4_1x32+zeros", 256, set()),
        ("explicit", "int4_1x128+zeros", "fp8_1xK", 256, set()),
    )
    @pytest.mark.exhaustive
    def test_quantized(self, kind, x_format, w_format, n, moves):
        rng, mesh = np.random.default_rng(0), jax.make_mesh((2, 2, 2), tuple("mnk"), AXIS_TYPES[kind][:1] * 3)
        x, w = random_qarray(rng, (256, 256), x_format), random_qarray(rng, (n, 256), w_format)

        def sharded(q, rows):
            return jax.tree.map(lambda leaf: placed(mesh, leaf, P(rows, "k" if leaf.shape[1] > 1 else None)), q)

        product = functools.partial(pg.matmul, epilogue=jnp.abs, transpose_rhs=True, out_dtype=F32)
        result, collectives = run(product, sharded(x, "m"), sharded(w, "n"))
        assert_trees_close(result, jnp.abs(pg.dequantize(x) @ pg.dequantize(w).T))
        self.assertEqual(collectives & MOVES, moves)

    def test_out_sharding_eagerly_and_explain(self):
        mesh, case = mesh_of("explicit"), CASES["dense"]
        arrays = placed(mesh, case.arrays(), {"x": P("a", "b"), "w": P("b")})
        with jax.set_mesh(mesh):
            result = pg.matmul(arrays["x"], arrays["w"], epilogue=jnp.sin, out_sharding=P("a", "b"))
        self.assertEqual(result.sharding.spec, P("a", "b"))
        assert_trees_close(result, np.sin(expected("dense")[0]))
        [entry] = pg.explain(functools.partial(pg.matmul, epilogue=jnp.sin), arrays["x"], arrays["w"])
        self.assertEqual((entry.product, entry.unfused), (f"M={M // 2} N={N} K={K // 4} float32", "K is sharded"))

    @parameterized.parameters("auto", "explicit")
    @pytest.mark.exhaustive
    def test_export_for_an_abstract_mesh(self, kind):
        mesh, case = mesh_of(kind), CASES["grouped"]
        arrays = placed(mesh, case.arrays(), {"x": P("a"), "w": P(None, None, "b")})
        types = {
            key: jax.ShapeDtypeStruct(each.shape, F32, sharding=each.sharding.update(mesh=mesh.abstract_mesh))
            for key, each in arrays.items()
        }
        exported = jax.export.export(jax.jit(with_gradient(case.ours)), platforms=["cpu"])(types)
        assert_trees_close(exported.call(arrays), expected("grouped"))


class ReducedTest(parameterized.TestCase):
    """All but the rows are tagged `reduced`, so their gradients are `unreduced`."""

    __test__ = HAS_DEVICES

    def check(self, name, kind, rows, in_shard_map=False):
        case, mesh = CASES[name], mesh_of(kind)
        specs = {
            key: P(*(rows if axis == "m" else None for axis in axes)) if "m" in axes else P(reduced={"a"})
            for key, axes in case.axes.items()
        }
        out_spec, ours = specs.pop("out"), case.ours
        if in_shard_map:
            ours = jax.shard_map(ours, in_specs=(specs,), out_specs=out_spec)

        def reduced_gradients(arrays):
            gradients = jax.grad(loss(ours))(arrays)
            for key, spec in specs.items():
                self.assertEqual(jax.typeof(gradients[key]).sharding.spec.unreduced, spec.reduced)
            return jax.reshard(gradients, P())

        with jax.set_mesh(mesh):
            arrays = placed(mesh, case.arrays(), specs)
            assert_trees_close(jax.jit(reduced_gradients)(arrays), expected(name)[1])
        return mesh, ours, arrays

    @parameterized.parameters(("dense", False), ("dense", True), ("grouped", False))
    def test_nothing_is_summed_across_devices(self, name, in_shard_map):
        mesh, ours, arrays = self.check(name, "explicit", "a", in_shard_map)
        with jax.set_mesh(mesh):
            self.assertEmpty(run(jax.grad(loss(ours)), arrays)[1])

    @parameterized.parameters(
        ("interleaved", "explicit", "a"),
        ("planes", "explicit", ("a", "b")),
        ("shared_weights", "explicit", "a"),
        ("batched_and_transposed", "explicit", None),
        ("dense", "explicit", None, True),
        ("batched_and_transposed", "explicit", "a", True),
    )
    @pytest.mark.exhaustive
    def test_some_cases(self, *case):
        self.check(*case)

    @parameterized.parameters(False, True)
    @pytest.mark.exhaustive
    def test_moe(self, in_shard_map):
        args = moe_oracle.inputs(lead=(16,))
        mesh, specs = mesh_of("explicit"), (P("a"), P(reduced={"a"}), P(reduced={"a"}), P("a"), P("a"))
        ours = jax.shard_map(pg.moe, in_specs=specs, out_specs=P("a")) if in_shard_map else pg.moe

        def gradients(block, *args):
            return jax.grad(lambda *args: (block(*args) ** 2).sum(), (1, 2))(*args)

        with jax.set_mesh(mesh):
            actual = jax.jit(gradients, static_argnums=0)(ours, *placed(mesh, args, specs))
            self.assertEqual([jax.typeof(each).sharding.spec.unreduced for each in actual], [{"a"}] * 2)
            actual = jax.reshard(actual, P())
        moe_oracle.assert_near(actual, gradients(moe_oracle.densely, *args), 1e-4)

    def test_refused_beside_automatic_axes(self):
        with self.assertRaisesRegex(ValueError, "expected no reduced axes on a mesh with automatic ones"):
            self.check("dense", "mixed", "a")

    @parameterized.product(
        name=sorted(CASES.keys() - {"pair_and_closure", "unfused"}),  # JAX refuses what their epilogues close over.
        layout=[("explicit", "a"), ("explicit", None), ("explicit", ("a", "b"))],
    )
    @pytest.mark.exhaustive
    def test_every_case(self, name, layout):
        self.check(name, *layout)


class QuantizeTest(parameterized.TestCase):
    __test__ = HAS_DEVICES

    @parameterized.parameters(
        ("nvfp4", "auto", P("a", "b"), {"all-reduce"}),
        ("nvfp4", "explicit", P("b", "a"), {"all-reduce"}),
        ("int4_1xK", "auto", P("a", "b"), {"all-reduce"}),
        ("fp8_128x128", "mixed", P("a", "b"), set()),
        ("mxfp4", "auto", P(("b", "a")), set()),
    )
    def test_each_device_quantizes_its_shard(self, format, kind, spec, moves):
        array, mesh = np.random.default_rng(0).standard_normal((1024, 1024), F32), mesh_of(kind)
        array[3, 700] = np.nan
        q, collectives = run(lambda array: pg.quantize(array, format), placed(mesh, array, spec))
        self.assertEqual(collectives, moves)
        for leaf in (q.values, q.scales):
            wanted = jax.NamedSharding(mesh, spec if leaf.shape[1] > 1 else P(spec[0]))
            self.assertTrue(leaf.sharding.is_equivalent_to(wanted, 2))
        for actual, wanted in zip(*map(jax.tree.leaves, (q, pg.quantize(array, format))), strict=True):
            np.testing.assert_array_equal(np.asarray(actual).astype(F32), np.asarray(wanted).astype(F32))

    def test_a_traced_index_keeps_the_shards(self):
        with jax.set_mesh(mesh := mesh_of("explicit")):
            q = pg.quantize(placed(mesh, np.ones((3, 8, 32), F32), P(None, "b")), "mxfp4")
            picked, collectives = run(lambda q, index: q[index], q, 1)
        self.assertEqual((picked.scales.sharding.spec, collectives), (P("b", None), set()))


class ShardMapTest(parameterized.TestCase):
    __test__ = HAS_DEVICES

    @parameterized.parameters((True, True), (False, True), (True, False))
    def test_experts_and_columns(self, check_vma, jitted):
        rng, mesh = np.random.default_rng(0), mesh_of("auto")
        shapes = {"x": (M, K), "w": (4, K, 2 * N), "bias": (4, 2 * N), "scale": (4,)}
        arrays = {key: (0.5 * rng.standard_normal(shape)).astype(F32) for key, shape in shapes.items()}
        specs = {"x": P(), "w": P("b", None, "a"), "bias": P("b", "a"), "scale": P("b")}

        def experts(a, first):
            def gate(gate, up, scale):
                return jax.nn.relu(gate) * up * scale

            epilogue = pg.Epilogue(gate, pg.per_expert(a["scale"]), gated="interleaved")
            return grouped({**a, "ids": IDS - first}, bias=a["bias"], epilogue=epilogue)

        @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=P(None, "a"), check_vma=check_vma)
        def parallel(a):
            return lax.psum(experts(a, lax.axis_index("b")), "b")

        alone = jax.jit(with_gradient(lambda a: experts(a, 0)))(arrays)
        if not jitted:
            assert_trees_close(parallel(arrays), alone[0])
            return
        ours, collectives = run(with_gradient(parallel), placed(mesh, arrays, specs))
        assert_trees_close(ours, alone)
        self.assertEqual(collectives, {"all-reduce"})

    def check_one_argument_varies(self, name, key):
        case, mesh = CASES[name], mesh_of("explicit")
        arrays = case.arrays() | {key: np.stack([case.arrays(seed)[key] for seed in range(2)])}
        specs = {each: P("a") if each == key else P() for each in arrays}

        def on_shards(a):
            result = case.ours({**a, key: a[key][0]})
            self.assertEqual(jax.typeof(result).manual_axis_type.varying, {"a"})
            return result[None]

        ours = jax.shard_map(on_shards, mesh=mesh, in_specs=(specs,), out_specs=P("a"))
        plain = jax.vmap(case.plain, ({each: 0 if each == key else None for each in arrays},))
        sharded = jax.jit(with_gradient(ours))(placed(mesh, arrays, specs))
        assert_trees_close(sharded, jax.jit(with_gradient(plain))(arrays))

    @parameterized.parameters(("grouped", "x"), ("grouped_bias_and_fill", "fill"), ("pair_and_closure", "scale"))
    def test_one_argument_varies(self, name, key):
        self.check_one_argument_varies(name, key)

    @parameterized.parameters((name, key) for name, case in CASES.items() for key in case.arrays())
    @pytest.mark.exhaustive
    def test_each_argument_varies(self, name, key):
        self.check_one_argument_varies(name, key)

    @parameterized.parameters("auto", "explicit")
    def test_manual_experts_beside_sharded_rows(self, kind):
        mesh, arrays = mesh_of(kind, (2, E)), CASES["grouped"].arrays()

        @jax.shard_map(mesh=mesh, in_specs=({"x": P(), "w": P("b")},), out_specs=P(), axis_names={"b"})
        def parallel(a):
            return lax.psum(grouped({**a, "ids": IDS - lax.axis_index("b")}), "b")

        ours, collectives = run(with_gradient(parallel), placed(mesh, arrays, {"x": P("a"), "w": P("b")}))
        assert_trees_close(ours, expected("grouped"))
        self.assertEqual(collectives & MOVES, set() if kind == "explicit" else {"all-gather"})

    @parameterized.parameters("auto", "explicit", "manual")
    @pytest.mark.exhaustive
    def test_the_hopper_kernel_runs_on_shards(self, kind):
        mesh, specs = mesh_of("auto" if kind == "auto" else "explicit", (1, 2)), {"x": P(), "w": P(None, None, "b")}
        arrays = jax.tree.map(lambda leaf: leaf.astype(BF16), CASES["halves"].arrays())
        product = functools.partial(grouped, backend="hopper", out_dtype=F32)
        if kind == "manual":
            product = jax.shard_map(product, mesh=mesh, in_specs=(specs,), out_specs=P(None, "b"))
        with pg.testing.simulate("sm_90"):
            result = jax.jit(product)(placed(mesh, arrays, specs))
        assert_trees_close(result, routed(jax.tree.map(lambda leaf: leaf.astype(F32), arrays)))
