"""`pallas_gemm.lax` against `jax.lax`, on seeded dots of every form."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from tests.harness import BF16, F32

_MATRICES = ((1,), (0,)), ((), ())
_RAGGED_SUM = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
_F16, _FP8 = jnp.float16, jnp.float8_e4m3fn


def small_integers(rng, shape, dtype=F32):
    """Their sums of products are exact in float32, whatever the order."""
    return rng.integers(-2, 3, shape).astype(dtype)


@dataclasses.dataclass
class RandomDot:
    """`ragged` is None, or says which kind of axis is: "free", "summed" or "batch"."""

    seed: int
    ragged: str | None

    def __post_init__(self):
        rng = self.rng = np.random.default_rng(self.seed)
        batch, free, summed, columns = (
            [f"{kind}{index}" for index in range(max(rng.choice(counts), kind == self.ragged))]
            for kind, counts in (
                ("batch", [0, 0, 1, 2]),
                *((each, [0, 1, 1, 1, 2, 2]) for each in ("free", "summed", "n")),
            )
        )
        group = ["group"] * (self.ragged == "free")
        sizes = {name: int(rng.integers(1, 6)) for name in (*batch, *free, *summed, *columns, "group")}
        left, right = batch + free + summed, batch + group + summed + columns
        if rng.random() < 0.4:
            right = batch + group + columns + summed
        elif rng.random() < 0.3:
            left = batch + summed + free
        if rng.random() < (0.6 if self.ragged else 0.2):
            left, right = (list(rng.permutation(each)) for each in (left, right))
        self.lhs, self.rhs = (small_integers(rng, [sizes[name] for name in each]) for each in (left, right))
        summed = list(rng.permutation(summed))
        self.numbers = tuple(
            tuple(tuple(map(each.index, names)) for each in (left, right)) for names in (summed, batch)
        )
        if self.ragged:
            kin = {"batch": batch, "free": [name for name in left if name in free], "summed": summed}[self.ragged]
            position = rng.integers(len(kin))
            outer = batch * (self.ragged != "batch") + kin[:position] if rng.random() < 0.6 else []
            # One more share takes the rows that are in no group.
            shares = rng.dirichlet(np.full(sizes["group"] + 1, 0.5))
            self.sizes = rng.multinomial(sizes[kin[position]], shares, [sizes[name] for name in outer])[..., :-1]
            self.numbers = jax.lax.RaggedDotDimensionNumbers(
                self.numbers, [left.index(kin[position])], list(map(right.index, group))
            )

    def __call__(self, lax, lhs, rhs, **keywords):
        if self.ragged:
            return lax.ragged_dot_general(lhs, rhs, self.sizes, self.numbers, **keywords)
        return lax.dot_general(lhs, rhs, self.numbers, **keywords)


def assert_same(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_array_equal(np.asarray(ours).astype(complex), np.asarray(theirs).astype(complex))


def products(function, *args):
    return [entry.product for entry in pg.explain(function, *args)]


class PropertyTest(parameterized.TestCase):
    def check(self, seed, ragged):
        dot = RandomDot(seed, ragged)
        ours, theirs = (functools.partial(dot, lax) for lax in (pg.lax, jax.lax))
        expected = jax.jit(theirs)(dot.lhs, dot.rhs)
        cotangent, changes = small_integers(dot.rng, expected.shape), [np.flip(a) for a in (dot.lhs, dot.rhs)]

        @jax.jit
        def both_passes(lhs, rhs):
            result, pull_back = jax.vjp(ours, lhs, rhs)
            return result, pull_back(cotangent)

        result, gradients = both_passes(dot.lhs, dot.rhs)
        assert_same(result, expected)
        # JAX transposes few ragged forms. But the product is linear, so its values tell what the gradients must be.
        for side, (gradient, change) in enumerate(zip(gradients, changes, strict=True)):
            for direction in (change, small_integers(dot.rng, change.shape)):
                moved = jax.jit(theirs)(*((direction, dot.rhs), (dot.lhs, direction))[side])
                self.assertEqual(np.vdot(gradient, direction), np.vdot(cotangent, moved))
        if ragged in ("free", "summed"):
            [product] = products(ours, dot.lhs, dot.rhs)
            self.assertEqual(product.startswith("weight gradient"), ragged == "summed")

    @parameterized.product(seed=[0], ragged=[None, "free", "summed"])
    def test_some_dots(self, seed, ragged):
        self.check(seed, ragged)

    @parameterized.product(seed=list(range(1, 32)), ragged=[None, "free", "summed", "batch"])
    @pytest.mark.exhaustive(off_device=True)
    def test_many_dots(self, seed, ragged):
        self.check(seed, ragged)

    @parameterized.product(ragged=[None, "free", "summed"])
    def test_types_of_results(self, ragged):
        dot = RandomDot(0, ragged)
        for *dtypes, preferred in (
            (BF16, BF16, None),
            (BF16, BF16, F32),
            (F32, F32, BF16),
            (BF16, _F16, None),
            (_F16, F32, None),
            (_FP8, BF16, None),
            (_FP8, _FP8, None),
            (np.int8, np.int8, np.int32),
        ):
            types = [jax.ShapeDtypeStruct(a.shape, dtype) for a, dtype in zip((dot.lhs, dot.rhs), dtypes, strict=True)]
            ours, theirs = (
                jax.eval_shape(functools.partial(dot, lax, preferred_element_type=preferred), *types)
                for lax in (pg.lax, jax.lax)
            )
            self.assertEqual(ours, theirs)

    @parameterized.product(
        ragged=[None, "free", "summed"],
        dtypes=[(BF16, BF16), (BF16, _F16), (_FP8, _FP8), (F32, BF16), (np.int8, np.int8), (np.complex64,) * 2],
    )
    @pytest.mark.exhaustive(off_device=True)
    def test_other_types(self, ragged, dtypes):
        dot = RandomDot(1, ragged)
        operands = [a.astype(dtype) for a, dtype in zip((dot.lhs, dot.rhs), dtypes, strict=True)]
        preferred = np.complex64 if dtypes[0] == np.complex64 else F32
        expected = dot(jax.lax, dot.lhs, dot.rhs).astype(preferred)
        assert_same(dot(pg.lax, *operands, preferred_element_type=preferred), expected)


class RaggedDotTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        rng = np.random.default_rng(0)
        self.x, self.w, self.y = (small_integers(rng, shape) for shape in ((12, 8), (4, 8, 6), (12, 6)))
        self.sizes = np.int32([3, 0, 5, 2])

    @pytest.mark.exhaustive(off_device=True)
    def test_gradients_are_those_of_jax(self):
        def gradients(lax):
            return jax.jit(jax.grad(lambda *a: (lax.ragged_dot(*a, self.sizes) ** 2).sum(), (0, 1)))(self.x, self.w)

        assert_same(gradients(pg.lax), gradients(jax.lax))

    @parameterized.parameters((F32, 2, 2), (F32, 1, 4), (np.int32, 1, 2))
    def test_an_offset_names_the_group_of_the_first_matrix(self, dtype, offset, count):
        x, w = self.x.astype(dtype), self.w[:count].astype(dtype)
        padded = np.concatenate([np.zeros((offset, 8, 6), dtype), w, np.zeros((4, 8, 6), dtype)])[:4]
        ours = jax.jit(lambda offset: pg.lax.ragged_dot(x, w, self.sizes, group_offset=offset))(np.int32([offset]))
        assert_same(ours, jax.lax.ragged_dot(x, padded, self.sizes))

    @parameterized.parameters(F32, np.int32)
    def test_an_offset_of_a_ragged_sum(self, dtype):
        args = self.x.astype(dtype), self.y.astype(dtype), self.sizes, _RAGGED_SUM
        expected = jnp.pad(jax.lax.ragged_dot_general(*args)[2:], [(0, 2), (0, 0), (0, 0)])
        assert_same(pg.lax.ragged_dot_general(*args, group_offset=2), expected)

    @pytest.mark.exhaustive(off_device=True)
    def test_the_gradient_under_an_offset(self):
        dw = jax.grad(lambda w: (pg.lax.ragged_dot(self.x, w, self.sizes, group_offset=2) * self.y).sum())(self.w[:2])
        assert_same(dw, jax.lax.ragged_dot_general(self.x, self.y, self.sizes, _RAGGED_SUM)[2:])

    @parameterized.parameters((0, 4, 8), (12, 0, 8), (12, 4, 0))
    def test_empty_axes(self, m, groups, k):
        x, w, sizes = self.x[:m, :k], self.w[:groups, :k], self.sizes[:groups] * (m > 0)
        assert_same(pg.lax.ragged_dot(x, w, sizes), jnp.zeros((m, 6)))
        assert_same(pg.lax.ragged_dot_general(x, self.y[:m], sizes, _RAGGED_SUM), jnp.zeros((groups, k, 6)))

    def test_sizes_past_the_last_row_are_cut_as_in_jax(self):
        args = self.x, self.w, np.uint8([3, 0, 200, 2])
        assert_same(pg.lax.ragged_dot(*args), jax.lax.ragged_dot(*args))

    def test_only_arrays_are_operands(self):
        with self.assertRaisesRegex(TypeError, "not a valid JAX type"):
            pg.lax.ragged_dot(self.x, self.w, self.sizes.tolist())

    @parameterized.product(ragged=[None, "free", "summed"], seed=[3, 4], x64=[False, True])
    @pytest.mark.exhaustive(off_device=True)
    def test_second_derivatives_under_vmap_and_strict_modes(self, ragged, seed, x64):
        dot = RandomDot(seed, ragged)
        operands = np.stack([dot.lhs, -dot.lhs]), dot.rhs

        def curvature(lhs, rhs):
            """Of the squared norm, along `rhs` itself. It is quadratic in `rhs`, so that is twice its value."""
            first = jax.grad(lambda rhs: jnp.square(dot(pg.lax, lhs, rhs)).sum())
            return jnp.vdot(jax.grad(lambda at: jnp.vdot(first(at), rhs))(rhs), rhs)

        with (
            jax.enable_x64(x64),
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
            jax.checking_leaks(),
        ):
            ours = jax.jit(jax.vmap(curvature, (0, None)))(*operands)
        np.testing.assert_array_equal(ours, [2 * np.square(dot(jax.lax, dot.lhs, dot.rhs)).sum()] * 2)

    def test_a_nan_stays_in_its_group(self):
        self.w[1], self.x[11], self.x[0] = np.nan, np.nan, np.nan  # An empty group, a row in none, and a live row.
        rows = pg.lax.ragged_dot(self.x, self.w, self.sizes)
        sums = pg.lax.ragged_dot_general(self.x, self.y, self.sizes, _RAGGED_SUM)
        self.assertEqual([set(np.isnan(each).nonzero()[0]) for each in (rows, sums)], [{0}, {0}])

    def test_bad_offsets(self):
        with self.assertRaisesRegex(TypeError, "group_offset: got dtype float"):
            pg.lax.ragged_dot(self.x, self.w, self.sizes, group_offset=1.0)
        with self.assertRaisesRegex(ValueError, r"group_offset: got shape \(2,\)"):
            pg.lax.ragged_dot(self.x, self.w, self.sizes, group_offset=np.int32([0, 1]))

    def test_hopper_takes_both_forms(self):
        x, w, y = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((4096, 512), (4, 512, 1024), (4096, 1024)))
        with pg.testing.simulate("sm_90"):
            entries = pg.explain(lambda x, w: pg.lax.ragged_dot(x, w, self.sizes), x, w)
            entries += pg.explain(lambda x, y: pg.lax.ragged_dot_general(x, y, self.sizes, _RAGGED_SUM), x, y)
        self.assertEqual([entry.backend for entry in entries], ["hopper", "hopper"])


class InterfaceTest(parameterized.TestCase):
    @parameterized.parameters(pg.lax.__all__)
    def test_signatures(self, name):
        ours, theirs = (
            [(each.name, each.kind, each.default) for each in inspect.signature(getattr(lax, name)).parameters.values()]
            for lax in (pg.lax, jax.lax)
        )
        self.assertEqual(ours, [each for each in theirs if each[0] != "reduction_order"])

    def test_other_names_are_those_of_jax(self):
        self.assertIs(pg.lax.RaggedDotDimensionNumbers, jax.lax.RaggedDotDimensionNumbers)
        self.assertFalse(hasattr(pg.lax, "absent"))

    @parameterized.parameters(
        lambda lax, x, w, sizes: lax.dot_general(x, x, _MATRICES),
        lambda lax, x, w, sizes: lax.dot_general(x, w, (((2,), (1,)), ((), ()))),
        lambda lax, x, w, sizes: lax.dot_general(x, w, (((-1,), (1,)), ((), ()))),
        lambda lax, x, w, sizes: lax.dot_general(x, w[0], _MATRICES, precision="best"),
        lambda lax, x, w, sizes: lax.ragged_dot(x.T, w, sizes),
        lambda lax, x, w, sizes: lax.ragged_dot(x, w, sizes[:1]),
        lambda lax, x, w, sizes: lax.ragged_dot(x, w[:1], sizes),
        lambda lax, x, w, sizes: lax.ragged_dot(x, w, sizes[:1], group_offset=0),
        lambda lax, x, w, sizes: lax.ragged_dot(x, w, sizes[0]),
        lambda lax, x, w, sizes: lax.ragged_dot(x, w, sizes.astype(F32)),
        lambda lax, x, w, sizes: lax.ragged_dot_general(x, w, sizes, lax.RaggedDotDimensionNumbers(_MATRICES, [], [])),
    )
    def test_errors_are_those_of_jax(self, call):
        args = np.ones((3, 4), F32), np.ones((2, 4, 5), F32), np.int32([1, 2])
        with self.assertRaises((TypeError, ValueError)) as theirs:
            jax.eval_shape(functools.partial(call, jax.lax), *args)
        with self.assertRaisesWithLiteralMatch(type(theirs.exception), str(theirs.exception)):
            call(pg.lax, *args)

    @parameterized.parameters(
        ("mk,kn", {}, "M=4 N=8 K=16 float32"),
        ("bmk,nk", {}, "M=8 N=8 K=16 float32"),
        ("k,kbn", {}, "M=1 N=16 K=16 float32"),
        ("bmk,bkn", {}, "B=2 M=4 N=8 K=16 float32"),
        ("km,kn", {}, "weight gradient E=1 M=16 P=4 Q=8 float32"),
        ("mbk,nbk", {}, None),
        ("mk,k", {}, None),
        ("m,n", {}, None),
        ("mk,kn", {"dtype": np.int32}, None),
        ("mk,kn", {"precision": "F32_F32_F32"}, None),
    )
    def test_which_dots_are_ours(self, subscripts, options, product):
        names, sizes = subscripts.split(","), {"b": 2, "m": 4, "n": 8, "k": 16}
        shared = [name for name in "kb" if all(name in each for each in names)]
        numbers = [[[each.index(name) for name in shared if name == kind] for each in names] for kind in "kb"]
        operands = [np.ones([sizes[name] for name in each], options.get("dtype", F32)) for each in names]
        found = products(lambda *a: pg.lax.dot_general(*a, numbers, options.get("precision")), *operands)
        self.assertEqual(found, [product] if product else [])

    @pytest.mark.skipif("reduction_order" not in inspect.signature(jax.lax.dot).parameters, reason="needs jax 0.12.2")
    def test_a_reduction_order_goes_to_jax(self):
        x = np.ones((2, 2), F32)
        self.assertLen(products(lambda x: pg.lax.dot_general(x, x, _MATRICES, reduction_order=None), x), 1)
        with self.assertRaises(Exception) as theirs:
            jax.lax.dot_general(x, x, _MATRICES, reduction_order="absent")
        with self.assertRaisesWithLiteralMatch(type(theirs.exception), str(theirs.exception)):
            pg.lax.dot_general(x, x, _MATRICES, reduction_order="absent")

    def test_weak_types_and_symbolic_shapes_go_to_jax(self):
        ones = jax.lax.broadcast(1.0, (2, 2))
        assert_same(pg.lax.dot_general(ones, ones, _MATRICES), jax.lax.dot_general(ones, ones, _MATRICES))
        rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 2"), F32)
        exported = jax.export.export(jax.jit(lambda x: pg.lax.dot_general(x, np.eye(2, dtype=F32), _MATRICES)))(rows)
        assert_same(exported.call(jnp.ones((3, 2))), jnp.ones((3, 2)))
