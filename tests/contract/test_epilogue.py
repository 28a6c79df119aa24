import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from tests import oracle
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend
from tests.oracle import wide


@on_every_backend
class Epilogue(ProductTest):
    def test_bias_comes_first_and_rounding_last(self):
        x, w, bias = self.random(24, 32), self.random(32, 72), self.random(72, dtype=F32, scale=50)
        expected = np.sin(oracle.dense(x, w) + wide(bias))
        self.assert_close(self.matmul(x, w, bias=bias, epilogue=jnp.sin), expected, BF16)

    @parameterized.parameters(False, True)
    def test_operands_and_indices(self, transpose_out):
        x, w = self.random(2, 3, 37, 24), self.random(24, 72)
        full, by_row = self.random(2, 3, 37, 72, dtype=F16), self.random(37, 1, dtype=F32)
        by_column, mask = self.rng.integers(-3, 4, 72), self.rng.random((2, 1, 37, 72)) < 0.8

        def fn(acc, full, by_row, by_column, mask, scale, row, column):
            return jnp.where(mask & (column <= 2 * row), acc * by_row + full, by_column * scale + row)

        epilogue = pg.Epilogue(fn, full, by_row, by_column, mask, 0.5, pg.ROW, pg.COLUMN)
        rows, columns = np.indices((37, 72))
        expected = np.where(
            mask & (columns <= 2 * rows),
            oracle.dense(x, w) * wide(by_row) + wide(full),
            by_column * 0.5 + rows,
        )
        result = self.matmul(x, w, epilogue=epilogue, transpose_out=transpose_out)
        self.assert_close(result, expected.mT if transpose_out else expected)

    def test_residual_over_a_batch(self):
        x, w, residual = self.random(3, 11, 24), self.random(24, 40), self.random(3, 11, 40)
        result = self.matmul(x, w, epilogue=pg.Epilogue(jnp.add, residual))
        self.assert_close(result, oracle.dense(x, w) + wide(residual))

    @parameterized.parameters(True, False)
    def test_per_expert_operands(self, fusable):
        offsets, ids = [2, 19, 23, 41], [2, -1, 0]
        x, w, bias = self.random(44, 24), self.random(3, 24, 72), self.random(3, 72)
        scale, shift, weight = self.random(3, dtype=F32), self.random(3, 72), self.random(44, 1)
        one = 1.0 if fusable else np.ones(72, np.float32)
        epilogue = pg.Epilogue(
            lambda acc, scale, shift, weight, row: (acc * scale + shift) * weight * one + row,
            *(pg.per_expert(scale), pg.per_expert(shift), weight, pg.ROW),
        )
        owner = oracle.row_experts(44, 3, offsets=offsets, ids=ids)
        acc = oracle.grouped(x, w, owner) + wide(bias)[owner]
        expected = (acc * wide(scale)[owner, None] + wide(shift)[owner]) * wide(weight) + np.arange(44)[:, None]
        result = self.grouped_matmul(x, w, pg.Groups.from_offsets(offsets, ids), bias=bias, epilogue=epilogue, fill=7)
        self.assert_close(result, oracle.filled(expected, owner, 7))

    @parameterized.parameters(
        # layout, w as a pair, bias as a pair, transpose_rhs, columns of the result, dtype
        ("halves", False, False, False, 72, BF16),
        ("halves", False, True, True, 72, BF16),
        ("halves", False, False, False, 12, BF16),
        ("halves", True, False, True, 37, BF16),
        ("interleaved", False, False, False, 72, BF16),
        ("interleaved", False, False, True, 104, F32),
        ("interleaved", False, True, True, 37, BF16),
        ("interleaved", True, False, False, 72, F16),
    )
    def test_gating(self, layout, w_pair, bias_pair, transpose_rhs, n, dtype):
        def together(gate, up):
            if layout == "halves":
                return np.concatenate([gate, up], axis=-1)
            return np.stack([gate, up], axis=-1).reshape(*gate.shape[:-1], -1)

        sizes = [17, 0, 12]
        x, scale = self.random(31, 40, dtype=dtype), self.random(n)
        weights, biases = self.random(2, 3, 40, n, dtype=dtype), self.random(2, 3, n)
        w = tuple(weights) if w_pair else together(*weights)
        epilogue = pg.Epilogue(lambda g, u, s, c: jnp.maximum(g, 0) * u * s + c, scale, pg.COLUMN, gated=layout)
        result = self.grouped_matmul(
            x,
            jax.tree.map(lambda w: w.mT, w) if transpose_rhs else w,
            sizes,
            bias=tuple(biases) if bias_pair else together(*biases),
            epilogue=epilogue,
            transpose_rhs=transpose_rhs,
        )
        owner = oracle.row_experts(31, 3, sizes=sizes)
        gate, up = (oracle.grouped(x, w, owner) + wide(b)[owner] for w, b in zip(weights, biases, strict=True))
        self.assert_close(result, oracle.filled(np.maximum(gate, 0) * up * wide(scale) + np.arange(n), owner, 0))

    @parameterized.parameters(({},), ({"alpha": 1.702, "limit": 7.0, "up_shift": 1.0},))
    def test_swiglu(self, options):
        x, w = self.random(20, 64), self.random(64, 144)
        acc = oracle.dense(x, w)
        layout, halves = ("interleaved", (acc[:, ::2], acc[:, 1::2])) if options else ("halves", np.hsplit(acc, 2))
        self.assert_close(self.matmul(x, w, epilogue=pg.swiglu(layout, **options)), oracle.swiglu(*halves, **options))

    @parameterized.parameters(False, True)
    def test_gating_across_planes(self, as_pair):
        sizes, splits = [9, 8], (10, 31)
        x, w = self.random(19, 3, 16), self.random(2, 16, 48)
        given = (w[..., :24], w[..., 24:]) if as_pair else w
        result = self.grouped_matmul(x, given, sizes, plane_splits=splits, epilogue=pg.swiglu(), transpose_out=True)
        acc = oracle.grouped(x, w, oracle.row_experts(19, 2, sizes=sizes), splits)
        self.assert_close(result, oracle.swiglu(*np.hsplit(acc, 2)).T)

    def test_closing_over_a_traced_scalar(self):
        x, w = self.random(16, 16), self.random(16, 24)
        product = jax.jit(lambda scale: self.matmul(x, w, epilogue=lambda acc: acc * scale))
        for scale in (2.0, -0.25):
            self.assert_close(product(scale), oracle.dense(x, w) * scale)

    def test_closing_over_a_table(self):
        x, w, table = self.random(16, 16), self.random(16, 24), jnp.array([3.0, -5.0])
        result = self.matmul(x, w, epilogue=lambda acc: table[(acc > 0).astype(int)] * acc)
        acc = oracle.dense(x, w)
        self.assert_close(result, np.where(acc > 0, -5, 3) * acc)
