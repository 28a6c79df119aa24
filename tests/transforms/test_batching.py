"""`vmap` over any argument."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests.harness import F32, shaped
from tests.quantized_oracle import random_qarray
from tests.transform_cases import CASES, IDS, OFFSETS, E, M, N, assert_trees_close, grouped, loss

_ROUTINGS = {
    "offsets": np.stack([OFFSETS, [0, 0, 8, 16, 16], [3, 4, 4, 6, 9]]).astype(np.int32),
    "ids": np.stack([IDS, [1, 1, 0, 2], [2, 3, 0, 1]]).astype(np.int32),
}
_ALONE = [(name, (key,)) for name, case in CASES.items() for key in case.axes if key != "out"]
_ALL = [(name, (*case.arrays(), *_ROUTINGS)) for name, case in CASES.items()]


class BatchingTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(jax.default_matmul_precision("highest"))

    def check(self, name, mapped):
        """The batch is each array's last axis, and the gradient is taken inside and outside."""
        case = CASES[name]
        entries = [case.arrays(seed) for seed in range(3)]
        arrays = {key: np.stack([each[key] for each in entries], -1) for key in entries[0] if key in mapped}
        axes = {key: -1 if key in mapped else None for key in entries[0]}
        routing = {key: value for key, value in _ROUTINGS.items() if key in mapped}

        def transformed(function, arrays):
            def of_entry(arrays, routing):
                return function(arrays | routing)

            batched = jax.vmap(of_entry, (axes, 0))
            inside = jax.vmap(jax.grad(loss(of_entry)), (axes, 0))
            return batched(arrays, routing), jax.grad(loss(batched))(arrays, routing), inside(arrays, routing)

        results = (jax.jit(functools.partial(transformed, f))(entries[0] | arrays) for f in (case.ours, case.plain))
        assert_trees_close(*results)

    @parameterized.parameters(
        ("shared_weights", ("w",)),
        ("batched_and_transposed", ("x",)),
        ("pair_and_closure", ("up", "scale")),
        ("grouped_bias_and_fill", ("x", "bias")),
        ("grouped_bias_and_fill", ("w", "fill", "ids")),
        ("grouped_operands", ("x", "offsets")),
        ("planes", ("fill",)),
    )
    def test_some_arguments(self, name, mapped):
        self.check(name, mapped)

    @parameterized.parameters(*_ALONE, *_ALL, ("interleaved", ("offsets",)), ("unfused", ("ids",)))
    @pytest.mark.exhaustive
    def test_each_argument_and_all(self, name, mapped):
        self.check(name, mapped)

    def test_shared_weights_outside_own_weights(self):
        case = CASES["grouped_operands"]
        arrays = case.arrays()
        xs, ws = (np.stack([case.arrays(seed)[key] for seed in range(count)]) for key, count in (("x", 2), ("w", 3)))

        def transformed(function, xs, ws):
            nested = jax.vmap(jax.vmap(lambda x, w: function({**arrays, "x": x, "w": w}), (None, 0)), (0, None))
            return nested(xs, ws), jax.grad(loss(nested), (0, 1))(xs, ws)

        assert_trees_close(*(jax.jit(functools.partial(transformed, f))(xs, ws) for f in (case.ours, case.plain)))

    @parameterized.parameters(("fp8_128x128", "nvfp4"), ("int4_1xK+zeros", "int4_1x32+zeros"))
    def test_quantized_operands_and_active_groups(self, x_kind, w_kind):
        rng = np.random.default_rng(0)
        args = random_qarray(rng, (2, M, 32), x_kind), random_qarray(rng, (2, E, N, 32), w_kind), np.int32([4, 1])

        @jax.jit
        def product(x, w, active):
            groups = pg.Groups.from_offsets(OFFSETS, IDS, active)
            return pg.grouped_matmul(x, w, groups, transpose_rhs=True, out_dtype=F32)

        one_by_one = jnp.stack([product(*(each[index] for each in args)) for index in range(2)])
        assert_trees_close(jax.vmap(product)(*args), one_by_one)

    def test_shared_weights_make_one_tall_product(self):
        [dense] = pg.explain(jax.vmap(pg.matmul, (0, None)), shaped(5, M, 8), shaped(8, N))
        [routed] = pg.explain(jax.vmap(lambda x, w: grouped({}, x, w), (0, None)), shaped(5, M, 8), shaped(E, 8, N))
        self.assertStartsWith(dense.product, f"M={5 * M} ")
        self.assertStartsWith(routed.product, f"E={E} M={5 * M} ")

    def test_empty_batch(self):
        gradient = jax.grad(loss(jax.vmap(lambda x, w: grouped({}, x, w), (0, None))), (0, 1))
        arrays = np.zeros((0, M, 8), F32), np.zeros((E, 8, N), F32)
        assert_trees_close(gradient(*arrays), arrays)
