"""`pallas_gemm.lax` and the checkpoint policies on sharded operands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import P

import pallas_gemm as pg
from tests.eight_devices import HAS_DEVICES, MOVES, mesh_of, placed, run
from tests.transform_cases import assert_trees_close, loss

_SIZES = np.int32([3, 0, 5, 6])
_RAGGED_SUM = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
_BATCHED = jax.lax.RaggedDotDimensionNumbers((((2,), (2,)), ((0,), (0,))), [1], [1])


def normal(*shapes):
    return tuple(np.random.default_rng(0).standard_normal(shape, np.float32) / 2 for shape in shapes)


def with_gradients(function):
    return lambda *args: (function(*args), jax.grad(loss(function), (0, 1))(*args))


class LaxTest(parameterized.TestCase):
    __test__ = HAS_DEVICES

    @parameterized.product(
        (
            {"summed": ((2,), (0,)), "specs": (P("a", "b"), P()), "out": None},
            {"summed": ((2,), (0,)), "specs": (P("a"), P(None, "b")), "out": None},
            {"summed": ((2,), (0,)), "specs": (P("a"), P(None, None, "b")), "out": None},
            {"summed": ((2,), (0,)), "specs": (P("a"), P(reduced={"a"})), "out": None},
            {"summed": ((1, 2), (0, 1)), "specs": (P("a", "b"), P("b")), "out": P("a", "b")},
            {"summed": ((1, 2), (0, 1)), "specs": (P(None, None, "b"), P(None, "b")), "out": P()},
            {"summed": ((0, 1), (0, 1)), "specs": (P("a", "b"), P("a", "b")), "out": P("a")},
        ),
        kind=["auto", "explicit"],
    )
    @pytest.mark.exhaustive
    def test_dot_general_has_the_types_of_jax(self, summed, specs, out, kind):
        if kind == "auto":
            specs, out = tuple(P(*spec.partitions) for spec in specs), None

        def through(lax):
            return with_gradients(lambda *a: lax.dot_general(*a, (summed, ((), ())), out_sharding=out))

        with jax.set_mesh(mesh := mesh_of(kind)):
            args = placed(mesh, normal((8, 8, 8), (8, 8, 8)), specs)
            self.assertNotEmpty(pg.explain(through(pg.lax), *args))
            ours, theirs = (jax.jit(through(lax))(*args) for lax in (pg.lax, jax.lax))
            self.assertEqual(jax.tree.map(jax.typeof, ours), jax.tree.map(jax.typeof, theirs))
            assert_trees_close(*jax.tree.map(lambda a: jax.reshard(a, P()) if kind != "auto" else a, (ours, theirs)))

    @pytest.mark.exhaustive
    def test_an_unreduced_result_goes_to_jax(self):
        x, w = normal((8, 8), (8, 8))
        with jax.set_mesh(mesh := mesh_of("explicit")):
            args = placed(mesh, (x, w), (P(None, "b"), P("b")))
            result = pg.lax.dot_general(*args, (((1,), (0,)), ((), ())), out_sharding=P(unreduced={"b"}))
            self.assertEqual(result.sharding.spec.unreduced, {"b"})
            assert_trees_close(jax.reshard(result, P()), x @ w)

    @parameterized.parameters(("auto", None), ("explicit", None), ("explicit", P("a", "b")))
    @pytest.mark.exhaustive
    def test_ragged_dot_leaves_experts_where_they_are(self, kind, out):
        args = normal((16, 8), (4, 8, 12))
        expected = jax.jit(with_gradients(lambda *a: jax.lax.ragged_dot(*a, _SIZES)))(*args)
        with jax.set_mesh(mesh := mesh_of(kind)):
            product = with_gradients(lambda *a: pg.lax.ragged_dot(*a, _SIZES, out_sharding=out))
            ours, collectives = run(product, *placed(mesh, args, (P("a"), P("b"))))
        assert_trees_close(ours, expected)
        self.assertTrue(ours[0].sharding.is_equivalent_to(jax.NamedSharding(mesh, out or P("a")), 2))
        self.assertEmpty(collectives & MOVES if out is None else ())

    @pytest.mark.exhaustive
    def test_a_ragged_sum_is_computed_where_it_is_wanted(self):
        args = normal((16, 8), (16, 12))

        def product(*args):
            return pg.lax.ragged_dot_general(*args, _SIZES, _RAGGED_SUM, out_sharding=P("b"))

        expected = jax.lax.ragged_dot_general(*args, _SIZES, _RAGGED_SUM)
        with jax.set_mesh(mesh := mesh_of("explicit")):
            args = placed(mesh, args, P("a"))
            assert_trees_close(product(*args), expected)
            self.assertIn("E=1 M=8", pg.explain(product, *args)[0].product)

    @parameterized.parameters((P("a"), P()), (P(), P("a", "b")), (P("a"), P(None, "a")))
    @pytest.mark.exhaustive
    def test_a_sharded_batch(self, *specs):
        args, sizes = normal((2, 16, 8), (2, 4, 8, 12)), np.stack([_SIZES, _SIZES[::-1]])
        expected = jax.lax.ragged_dot_general(*args, sizes, _BATCHED)
        with jax.set_mesh(mesh := mesh_of("explicit")):
            assert_trees_close(pg.lax.ragged_dot_general(*placed(mesh, args, specs), sizes, _BATCHED), expected)

    @pytest.mark.exhaustive
    def test_group_offset_in_shard_map(self):
        @jax.shard_map(in_specs=(P(), P("b")), out_specs=P())
        def parallel(x, w):
            return jax.lax.psum(pg.lax.ragged_dot(x, w, _SIZES, group_offset=jax.lax.axis_index("b")), "b")

        args = normal((16, 8), (4, 8, 12))
        expected = jax.jit(with_gradients(lambda *a: jax.lax.ragged_dot(*a, _SIZES)))(*args)
        with jax.set_mesh(mesh := mesh_of("explicit")):
            assert_trees_close(jax.jit(with_gradients(parallel))(*placed(mesh, args, (P(), P("b")))), expected)

    @parameterized.product(kind=["auto", "explicit", "manual"], offloads=[False, True])
    @pytest.mark.exhaustive
    def test_a_policy_keeps_a_sharded_product(self, kind, offloads):
        policies, args, specs = jax.checkpoint_policies, normal((16, 8), (8, 12)), (P("a"), P(None, "b"))
        policy = (
            policies.offload_dot_with_no_batch_dims("device", "pinned_host") if offloads else policies.dots_saveable
        )
        layer = jax.checkpoint(lambda x, w: jnp.tanh(pg.matmul(x, w)), policy=policy)
        if kind == "manual":
            layer = jax.shard_map(layer, in_specs=specs, out_specs=P("a", "b"))
        expected = jax.grad(loss(lambda x, w: jnp.tanh(x @ w)), (0, 1))(*args)
        with jax.set_mesh(mesh := mesh_of("auto" if kind == "auto" else "explicit")):
            step, args = jax.value_and_grad(loss(layer), (0, 1)), placed(mesh, args, specs)
            self.assertLen(pg.explain(step, *args), 3)
            assert_trees_close(jax.jit(step)(*args)[1], expected)
