"""Bad arguments raise while tracing, and say which argument, what came and what was expected."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.experimental import checkify

import pallas_gemm as pg
from pallas_gemm.configs import HopperConfig, XlaConfig

WIDE, WIDE_ROW = np.int64(2**32), np.arange(6) << 31


@dataclasses.dataclass(slots=True)
class Shift:
    by: np.integer

    def __call__(self, acc):
        return acc + self.by


SHIFT = Shift(WIDE)


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


def dense(**changes):
    return lambda: pg.matmul(**{"x": ones(4, 8), "w": ones(8, 6), **changes})


def grouped(**changes):
    return lambda: pg.grouped_matmul(**{"x": ones(4, 8), "w": ones(2, 8, 6), "groups": [1, 3], **changes})


def offsets(*args):
    return lambda: grouped(groups=pg.Groups.from_offsets(*args))()


class ArgumentsTest(parameterized.TestCase):
    @parameterized.parameters(
        (dense(x=ones(8)), ValueError, r"x: got shape \(8,\)"),
        (dense(x=[[1.0]]), TypeError, "x: got list"),
        (dense(x=ones(4, 8, dtype=np.int8)), TypeError, "x: got dtype int8"),
        (dense(w=ones(6, 8)), ValueError, r"w: got shape \(6, 8\), expected \(8, N\).*transpose_rhs=False"),
        (dense(x=ones(2, 4, 8), w=ones(3, 8, 6)), ValueError, r"w: got shape \(3, 8, 6\).*\(2, 8, N\)"),
        (dense(w=(ones(8, 6), ones(8, 6))), ValueError, "w: got a tuple of 2.*gated"),
        (dense(w=(ones(8, 6), ones(8, 4)), epilogue=pg.swiglu()), ValueError, r"w: got gate.*\[8, 4\]"),
        (dense(w=ones(8, 5), epilogue=pg.swiglu()), ValueError, "w: got.*N = 5, expected an even N"),
        (dense(bias=ones(3), epilogue=pg.swiglu()), ValueError, r"bias: got shape \(3,\), expected \(6,\)"),
        (dense(out_dtype=jnp.int32), TypeError, "out_dtype: got"),
        (dense(out_dtype="nonsense"), TypeError, "out_dtype: got 'nonsense'"),
        (dense(precision="best"), ValueError, "precision: got 'best'"),
        (dense(out_sharding="x"), TypeError, "out_sharding: got 'x'"),
        (dense(transpose_rhs="yes"), TypeError, "transpose_rhs: got 'yes'"),
        (dense(backend="volta"), ValueError, "backend: got 'volta'"),
        (dense(config={"tile_m": 8}), TypeError, "config: got"),
        (dense(config=HopperConfig(), backend="xla"), ValueError, "config: got HopperConfig"),
        (dense(config=XlaConfig(tile_m=0)), ValueError, "config.tile_m: got 0"),
        (dense(epilogue="gelu"), TypeError, "epilogue: got str"),
        (dense(epilogue=lambda a, b: a), TypeError, "epilogue: got a function that fails"),
        (dense(epilogue=lambda a: (a, a)), TypeError, "epilogue: got a function that returns tuple"),
        (dense(epilogue=lambda a: a * 1j), TypeError, "epilogue: got a function that returns complex64"),
        (dense(epilogue=lambda a: a + 2**31), TypeError, "epilogue: got a function that fails.*overflow"),
        (dense(epilogue=lambda a, c=WIDE: a + c), ValueError, "closes over.*4294967296.*wraps"),
        (dense(epilogue=lambda a: jnp.where(a > 0, WIDE, a)), ValueError, "closes over.*4294967296.*wraps"),
        (dense(epilogue=lambda a: a + WIDE_ROW), ValueError, "(?s)closes over array.*wraps"),
        (dense(epilogue=lambda a: a + WIDE_ROW[3]), ValueError, "(?s)closes over array.*wraps"),
        (dense(epilogue=lambda a: a + SHIFT.by), ValueError, "closes over.*4294967296.*wraps"),
        (dense(epilogue=SHIFT), ValueError, "closes over.*4294967296.*wraps"),
        (dense(epilogue=jax.jit(lambda a: a + WIDE)), ValueError, "closes over.*4294967296.*wraps"),
        (dense(epilogue=lambda a: a[None]), ValueError, r"epilogue: got.*\(1, 4, 6\), expected \(4, 6\)"),
        (dense(epilogue=pg.Epilogue(jnp.add, ones(4))), ValueError, r"operand 0: got shape \(4,\).*\(4, 6\)"),
        (
            dense(epilogue=pg.Epilogue(jnp.add, pg.per_expert(ones(1)))),
            ValueError,
            "operand 0: got pg.per_expert",
        ),
        (lambda: pg.Epilogue(jnp.add, gated="odd"), ValueError, "gated: got 'odd'"),
        (lambda: pg.swiglu("odd"), ValueError, "layout: got 'odd'"),
        (grouped(w=ones(8, 6)), ValueError, r"w: got shape \(8, 6\), expected \[E, K, N\]"),
        (grouped(groups=[1, 2, 1]), ValueError, r"groups: got shape \(3,\), expected \(2,\)"),
        (grouped(groups=[1.0, 3.0]), TypeError, "groups: got dtype float64"),
        (grouped(groups=[5, -1]), ValueError, r"groups: got sizes\[1\] = -1"),
        (grouped(groups=[2, 3]), ValueError, "groups: got groups that end at row 5.*4 rows"),
        (offsets([0, 3, 2]), ValueError, r"groups: got offsets\[2\] = 2 after 3"),
        (offsets([-1, 3, 4]), ValueError, r"groups: got offsets\[0\] = -1"),
        (offsets([0, 3, 9]), ValueError, "groups: got groups that end at row 9"),
        (offsets([0, 3, 4], [0]), ValueError, r"expert_ids: got shape \(1,\), expected \(2,\)"),
        (offsets([0, 3, 4], None, 3), ValueError, "num_active: got 3, expected 0 to 2"),
        (offsets([]), ValueError, r"offsets: got shape \(0,\)"),
        (grouped(bias=ones(3, 6)), ValueError, r"bias: got shape \(3, 6\), expected \(6,\) or \(2, 6\)"),
        (grouped(fill=ones(6)), ValueError, r"fill: got shape \(6,\)"),
        (grouped(fill=ones(4, 6), transpose_out=True), ValueError, r"fill: got shape \(4, 6\).*\(6, 4\)"),
        (grouped(plane_splits=(3,)), ValueError, r"x: got shape \(4, 8\), expected \(4, 2, 8\)"),
        (grouped(x=ones(4, 3, 8), plane_splits=(4, 2)), ValueError, r"plane_splits: got \(4, 2\)"),
        (grouped(x=ones(4, 2, 8), plane_splits=(7,)), ValueError, r"plane_splits: got \(7,\).*N = 6"),
        (grouped(x=ones(4, 2, 8), plane_splits=(1.5,)), TypeError, r"plane_splits: got \(1.5,\)"),
        (
            grouped(epilogue=pg.Epilogue(jnp.add, pg.per_expert(ones(3)))),
            ValueError,
            r"operand 0: got shape \(3,\)",
        ),
    )
    def test_raises_while_tracing(self, call, error, message):
        with self.assertRaisesRegex(error, message) as raised:
            jax.eval_shape(call)
        self.assertIn("expected", str(raised.exception))

    @parameterized.named_parameters(
        ("softmax", jax.nn.softmax),
        ("standardize", jax.nn.standardize),
        ("transpose", jnp.transpose),
        ("symmetrize", lambda a: a + a.T),
        ("cumsum", lambda a: jnp.cumsum(a, axis=0)),
        ("roll", lambda a: jnp.roll(a, 1, axis=1)),
        ("flip", lambda a: a[::-1]),
        ("sort", jnp.sort),
        ("first_column", lambda a: a - a[:, :1]),
        ("one_element", lambda a: a - a[0, 0]),
        ("product", lambda a: a @ jnp.eye(6)),
        ("permute", lambda a: a[:, jnp.array([1, 0, 2, 3, 4, 5])]),
        ("flat_sum", lambda a: a / a.ravel().sum()),
        ("scan", lambda a: jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(6), a)[1]),
        ("inside_cond", lambda a: jax.lax.cond(jnp.zeros(()) > 1, jnp.sin, jax.nn.softmax, a)),
    )
    def test_epilogue_that_mixes_elements(self, epilogue):
        with self.assertRaisesRegex(ValueError, "epilogue: got a function that mixes elements"):
            jax.eval_shape(dense(x=ones(6, 8), epilogue=epilogue))

    @parameterized.named_parameters(
        ("select", lambda a: jnp.select([a < 0, a < 9], [-a, 2 * a], 1.0)),
        ("polyval", lambda a: jnp.polyval(jnp.array([0.5, 1.0, 2.0]), a)),
        ("interp", lambda a: jnp.interp(a, jnp.array([0.0, 16.0]), jnp.array([1.0, 3.0]))),
        ("vectorize", jnp.vectorize(lambda a: jax.lax.cond(a > 0, jnp.sin, jnp.cos, a))),
        ("nearest_level", lambda a: jnp.abs(a[..., None] - jnp.array([1.0, 7.0])).min(axis=-1)),
        ("gammaln", jax.scipy.special.gammaln),
        ("constant", lambda a: 2.0),
    )
    def test_unusual_elementwise_epilogue(self, epilogue):
        result = dense(epilogue=epilogue, out_dtype=jnp.float32)()
        np.testing.assert_allclose(result, np.broadcast_to(epilogue(jnp.full((4, 6), 8.0)), (4, 6)), rtol=1e-6)

    @parameterized.parameters(2**31, -(2**40), 2**70, np.int64(3 << 32), np.uint64(2**63), (np.array(2**33),))
    def test_a_wide_integer_does_not_wrap(self, wide):
        row, x = np.full(6, wide), 0 * ones(4, 8)
        calls = [
            dense(x=x, epilogue=pg.Epilogue(jnp.add, wide)),
            dense(x=x, epilogue=lambda acc: jnp.maximum(acc + float(wide), 0 if wide > 0 else -np.inf)),
            grouped(groups=[0, 0], fill=wide),
        ]
        if row.dtype != object:
            calls += [dense(x=x, bias=row), grouped(x=x, epilogue=pg.Epilogue(jnp.add, pg.per_expert(row[:2])))]
        for call in calls:
            np.testing.assert_array_equal(call().astype(np.float32), np.float32(wide))

    def test_wide_integers_in_moe_and_swiglu(self):
        arrays = ones(1, 2), ones(1, 2, 2), ones(1, 2, 2), [[0]], ones(1, 1)
        wide = pg.Epilogue(lambda acc, operand: acc + operand, 2**32)
        self.assertEqual(pg.moe(*arrays, activation=wide, bias_in=np.full((1, 2), 2**32))[0, 0], 2.0**34)
        self.assertEqual(dense(epilogue=pg.swiglu(limit=np.int64(2**32)))()[0, 0], 64)

    @parameterized.parameters(
        ([0, 3, 4], 2, None),
        ([0, 3, -9], 1, None),
        ([0, 3, 2], 2, "fall"),
        ([0, 3, 5], 2, "pass the 4 rows"),
        ([0, 3, 4], 3, "num_active"),
    )
    def test_checkify_reports_traced_offsets(self, values, active, message):
        checked = jax.jit(checkify.checkify(lambda values, active: offsets(values, None, active)()))
        error, _ = checked(np.int32(values), np.int32(active))
        if message is None:
            self.assertIsNone(error.get())
        else:
            self.assertIn(message, error.get())

    @parameterized.parameters(
        ({"tile_m": 24}, "tile_m: got 24, expected a multiple of 16"),
        ({"tile_m": 256}, "tile_m: got 256, expected at most 192"),
        ({"tile_n": 64, "pingpong": False}, "tile_n: got 64, expected a multiple of 128"),
        ({"stages": 9}, "stages: got 9, expected None, or 2 to 6"),
        ({"stages": 1}, "stages: got 1"),
        ({"row_step": 4}, "row_step: got 4"),
        ({"cluster_m": 2, "cluster_n": 2}, "cluster_n: got 2, expected 1"),
        ({"cluster_m": 4}, "cluster_m: got 4, expected 1 or 2"),
        ({"panel_m": 0}, "panel_m: got 0"),
    )
    def test_config_that_cannot_work(self, fields, message):
        with pg.testing.simulate("sm_90"), self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(dense(config=HopperConfig(**fields)))
