"""What the tests of weight gradients share: their factors, the FP8 recipe in NumPy, and the comparison."""

import itertools

import jax.numpy as jnp
import numpy as np

from tests import oracle


def spread(rng, rows, columns, dtype=jnp.bfloat16, scale=1.0):
    """Rows and columns differ in size, so that a scale from the wrong block or column shows."""
    of_rows, of_columns = (np.exp2(rng.uniform(-2, 2, shape)) for shape in ((rows, 1), (1, columns)))
    return (scale * rng.standard_normal((rows, columns)) * of_rows * of_columns).astype(dtype)


def rounded(factor, offsets):
    """Each 128 rows of a group, in each column, keep what e4m3 holds of them when their largest becomes 448."""
    factor = np.array(factor, np.float32)
    for start, end in itertools.pairwise(offsets):
        for block in np.split(factor[start:end], range(128, end - start, 128)):
            largest = np.abs(block).max(axis=0, initial=0)
            scale = np.where(np.isfinite(largest), np.maximum(largest / 448, 2.0**-126), np.nan)
            block[:] = (block / scale).astype(jnp.float8_e4m3fn).astype(np.float32) * scale
    return factor


def assert_sums(actual, left, right, owner, experts, tolerance):
    """Beside the result's rounding, an element may be off by `tolerance` times the norm of its terms.

    FP8 tensor cores and float16 keep 11 bits or more. Rounding to FP8 in any other way would be off by a few percent.
    """
    left, right = oracle.wide(left), oracle.wide(right)
    expected, squares = (oracle.outer_sums(left**power, right**power, owner, experts) for power in (1, 2))
    np.testing.assert_equal(actual.shape, expected.shape)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    kind = jnp.finfo(actual.dtype)
    rounding = 0.51 * float(kind.eps) * np.maximum(np.abs(expected), float(kind.tiny))
    errors = np.abs(oracle.wide(actual) - expected)
    np.testing.assert_array_equal(errors > tolerance * np.sqrt(squares) + rounding, False)
