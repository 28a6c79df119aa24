"""`QArray` as a container: its checks, its indexing, and its life as a pytree."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import pallas_gemm as pg
from pallas_gemm._formats import qarray
from tests import quantized_oracle as oracle

E4M3 = jnp.float8_e4m3fn


def random(shape, format):
    return oracle.random_qarray(np.random.default_rng(0), (*shape[:-1], oracle.fitting_k(shape[-1], format)), format)


def zeros(*shape, dtype=np.uint8):
    return np.zeros(shape, dtype)


SCALES = zeros(4, 2, dtype=np.float16)


class ConstructorTest(parameterized.TestCase):
    @parameterized.parameters(
        ((zeros(4, 16), zeros(4, 1), "int4"), ValueError, "format: got 'int4', expected one of 'fp8_1x128'"),
        (([[0]], zeros(4, 1), "mxfp4"), TypeError, "values: got list"),
        ((zeros(4, 32), zeros(4, 1), "mxfp8"), TypeError, "values: got dtype uint8.*float8_e4m3fn"),
        ((zeros(16), zeros(1), "mxfp4"), ValueError, r"values: got shape \(16,\)"),
        ((zeros(4, 24), zeros(4, 2), "mxfp4"), ValueError, "values: got K = 48, expected a multiple of 32"),
        ((zeros(4, 16), zeros(4, 1, dtype=E4M3), "mxfp4"), TypeError, "scales: got dtype float8_e4m3fn"),
        ((zeros(4, 8, dtype=E4M3), zeros(4, 1), "fp8_1x128"), TypeError, "scales: got dtype uint8.*float32"),
        ((zeros(4, 16), P(), "mxfp4"), TypeError, "scales: got P"),
        (
            (zeros(576, 96, dtype=E4M3), zeros(4, 1, dtype=np.float32), "fp8_128x128"),
            ValueError,
            r"scales: got shape \(4, 1\), expected \(5, 1\)",
        ),
        ((zeros(4, 16), zeros(4, 2), "nvfp4"), TypeError, "global_scale: got None"),
        ((zeros(4, 16), zeros(4, 1), "mxfp4", 1.0), ValueError, "global_scale: .*'mxfp4' has no global scale"),
        (
            (zeros(4, 16), zeros(4, 2), "nvfp4", zeros(4, dtype=np.float32)),
            ValueError,
            r"global_scale: got shape \(4,\), expected one that broadcasts to \(4, 1\)",
        ),
        ((zeros(4, 256), SCALES, "int8_1x128"), TypeError, "values: got dtype uint8, expected an array of int8"),
        ((zeros(4, 32), SCALES, "int4_1xK"), ValueError, r"scales: .*expected \(4, 1\), one for each 1 x K block"),
        ((zeros(4, 32), zeros(4, 2), "int4_1x32"), TypeError, "scales: got dtype uint8"),
        ((zeros(4, 32), SCALES, "int4_1x32", None, zeros(4, 1)), ValueError, r"zeros: got shape \(4, 1\).*\(4, 2\)"),
        ((zeros(4, 32), SCALES, "int4_1x32", None, SCALES), TypeError, "zeros: got dtype float16.*uint8"),
        ((zeros(4, 32), SCALES, "int4_1x32", None, 8), TypeError, "zeros: got int"),
        ((zeros(4, 32), SCALES, "int4_1x32", None, zeros(4, 2) - 8), ValueError, "zeros: got 248, expected 0 to 16"),
        ((zeros(4, 32), SCALES, "int4_1x32", zeros(4, 2)), ValueError, "'int4_1x32' has no global scale"),
        ((zeros(4, 32), zeros(4, 2), "mxfp4", None, zeros(4, 2)), ValueError, "zeros: .*'mxfp4' has no zeros"),
    )
    def test_rejects(self, arguments, error, message):
        with self.assertRaisesRegex(error, message):
            pg.QArray(*arguments)

    def test_checks_tracers_and_abstract_arrays(self):
        with self.assertRaisesRegex(ValueError, "scales: got shape"):
            jax.jit(lambda a: pg.QArray(a, a, "mxfp4"))(zeros(4, 16))
        with self.assertRaisesRegex(ValueError, "scales: got shape"):
            pg.QArray(*[jax.ShapeDtypeStruct((4, 16), np.uint8)] * 2, "mxfp4")

    def test_check_finds_what_unflattening_let_through(self):
        broken = jax.tree.map(lambda leaf: leaf[:, :1], random((4, 64), "mxfp8"))
        with self.assertRaisesRegex(ValueError, "w.values: got K = 1"):
            qarray.check("w", broken)

    def test_global_scale_may_be_a_python_number(self):
        q = random((4, 32), "nvfp4")
        halved, whole = (pg.dequantize(pg.QArray(q.values, q.scales, "nvfp4", scale)) for scale in (0.5, 1))
        np.testing.assert_array_equal(2 * halved, whole)


class PytreeTest(parameterized.TestCase):
    @parameterized.parameters(*oracle.KINDS)
    def test_shape_follows_the_leaves(self, format):
        q = random((3, 5, 128), format)
        self.assertEqual((q.shape, q.ndim, len(q)), ((3, 5, 128), 3, 3))
        self.assertEqual(jax.tree.map(lambda leaf: leaf[None], q).shape, (1, 3, 5, 128))
        self.assertEqual(jax.eval_shape(lambda q: q, q).shape, (3, 5, 128))

    @parameterized.parameters(("nvfp4", [".global_scale"]), ("int4_1x32+zeros", [".zeros"]), ("int4_1x32", []))
    def test_keys_are_attributes(self, kind, others):
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(random((1, 16), kind))]
        self.assertEqual(paths, [".values", ".scales", *others])

    def test_zeros_keep_their_place_when_leaves_become_none(self):
        for kind, places in (("mxfp4", 3), ("int4_1x32", 3), ("int4_1x32+zeros", 4)):
            emptied = jax.tree.map(lambda _: None, random((1, 32), kind))
            self.assertLen(jax.tree.leaves(emptied, lambda leaf: leaf is None), places)

    def test_orbax_does_not_drop_zeros(self):
        folder = f"{self.enterContext(tempfile.TemporaryDirectory())}/q"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder, {"q": random((2, 32), "int4_1x32+zeros")})
            checkpointer.wait_until_finished()
            with self.assertRaisesRegex(ValueError, "zeros"):
                checkpointer.restore(folder, {"q": random((2, 32), "int4_1x32")})

    def test_leaves_may_be_anything(self):
        q = random((2, 16), "nvfp4")
        self.assertIsNone(jax.tree.map(lambda _: None, q).values)
        self.assertEqual(jax.tree.structure(pg.QArray(P("x"), P("x"), "nvfp4", P())), jax.tree.structure(q))

    @parameterized.parameters(*oracle.FORMATS[:5], "int8_1xK", "int4_1x32+zeros")
    def test_vmap_and_scan_strip_the_leading_axis(self, format):
        q = random((3, 5, 64), format)
        expected = oracle.dequantized(q).astype(np.float32)
        np.testing.assert_array_equal(jax.vmap(pg.dequantize)(q), expected)
        np.testing.assert_array_equal(jax.lax.map(pg.dequantize, q), expected)


class IndexingTest(parameterized.TestCase):
    @parameterized.parameters(((),), ((4, 1),), ((3, 1, 1),), ((2, 1, 4, 1),), ((2, 3, 4, 1),))
    def test_global_scale_that_only_broadcasts(self, shape):
        q = random((2, 3, 4, 32), "nvfp4")
        q = pg.QArray(q.values, q.scales, "nvfp4", np.random.default_rng(1).uniform(1, 2, shape))
        mask = np.array([True, False])
        for index in (1, -1, (0, 2), slice(1, None), (slice(None), 1), [1, 0, 1], None, mask, ([0, 1], [2, 0])):
            qarray.check("q", q[index])
            np.testing.assert_array_equal(oracle.dequantized(q[index]), oracle.dequantized(q)[index])

    @parameterized.parameters(*oracle.FORMATS[:5], "int8_1xK", "int4_1x32+zeros")
    def test_traced_index_and_iteration(self, format):
        q = random((3, 130, 32), format)
        expected = oracle.dequantized(q)
        np.testing.assert_array_equal(oracle.dequantized(jax.jit(lambda i: q[i])(2)), expected[2])
        np.testing.assert_array_equal([oracle.dequantized(expert) for expert in q], expected)

    @parameterized.parameters((3,), (-4,), ([0, 3],), ((0, 0),), ((..., 0),), (np.ones((3, 4), bool),))
    def test_rejects_indices_off_the_leading_axes(self, index):
        with self.assertRaisesRegex(IndexError, "index: got"):
            jax.device_put(random((3, 4, 32), "mxfp4"))[index]

    @parameterized.parameters((jnp.int32, 3), (jnp.int32, -4), (jnp.int32, [0, 7]), (jnp.uint8, 255))
    def test_rejects_a_jax_index_out_of_range(self, dtype, index):
        with self.assertRaisesRegex(IndexError, "expected -3 to 2"):
            random((3, 4, 32), "mxfp4")[dtype(index)]

    @parameterized.parameters("fp8_128x128", "mxfp8", "mxfp4", "nvfp4", "int4_1xK")
    def test_a_traced_index_out_of_range_gives_nan(self, format):
        q = pg.quantize(np.arange(3, dtype=np.float32)[:, None, None] * np.ones((4, 32), np.float32), format)
        as_bytes = qarray.with_leaves(q, scales=q.scales.view(np.uint8)) if q.scales.itemsize == 1 else q
        for each in (q, as_bytes):
            picked = jax.jit(jax.vmap(lambda index, each=each: pg.dequantize(each[index])))(np.int32([-1, 1, 3, -4]))
            np.testing.assert_allclose(picked[:, 0, 0], [2, 1, np.nan, np.nan], rtol=1e-6)

    def test_a_matrix_does_not_pass_for_an_empty_sequence(self):
        with self.assertRaisesRegex(TypeError, "no leading axis"):
            list(random((4, 32), "mxfp4"))
