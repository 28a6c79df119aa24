"""Calls that cover the products' features, each beside the same function in plain jax.numpy."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import pallas_gemm as pg

E, M, K, N = 3, 16, 8, 24
# Rows 0 and 15 are in no group, the third group is skipped, expert 0 has two groups and expert 1 has none.
OFFSETS, IDS = np.int32([1, 5, 7, 9, 15]), np.int32([0, 2, -1, 0])
SPLITS = (5, 16)


@dataclasses.dataclass(frozen=True)
class Case:
    """`ours` and `plain` take a dict of arrays. `axes` names each array's axes, and the result's under "out"."""

    axes: dict[str, str]
    ours: Callable
    plain: Callable

    def arrays(self, seed=0, experts=E):
        """The floating-point ones."""
        rng = np.random.default_rng(seed)
        sizes = {"b": 4, "e": experts, "m": M, "k": K, "n": N, "N": 2 * N, "p": 3, "1": 1}
        shapes = {name: [sizes[axis] for axis in axes] for name, axes in self.axes.items() if name != "out"}
        return {name: (0.5 * rng.standard_normal(shape)).astype(np.float32) for name, shape in shapes.items()}


def grouped(a, x=None, w=None, **options):
    groups = pg.Groups.from_offsets(a.get("offsets", OFFSETS), a.get("ids", IDS))
    return pg.grouped_matmul(a["x"] if x is None else x, a["w"] if w is None else w, groups, **options)


def choices(a):
    """`[M, E]`, with a 1 for each row's expert."""
    offsets, rows = a.get("offsets", OFFSETS), np.arange(M)[:, None]
    in_group = (rows >= offsets[:-1]) & (rows < offsets[1:])
    return in_group.astype(jnp.float32) @ (
        a.get("ids", IDS)[:, None] == np.arange(len(a["w"]) if "w" in a else E)
    ).astype(jnp.float32)


def routed(a, w="w", subscripts="mk,ekn"):
    return jnp.einsum(f"me,{subscripts}->mn", choices(a), a["x"], a[w])


def filled(a, result, fill=0.0):
    return jnp.where(choices(a).any(axis=1, keepdims=True), result, fill)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


def mixed(acc, residual, scale, row, column):
    return jnp.tanh(acc) * scale + residual * (row - column) / 16


_ROWS, _COLUMNS = np.arange(M)[:, None], np.arange(N)
_PLANE_OF_COLUMN = np.eye(3, dtype=np.float32)[sum(split <= _COLUMNS for split in SPLITS)]

CASES = {
    "dense": Case({"x": "mk", "w": "kn", "out": "mn"}, lambda a: pg.matmul(a["x"], a["w"]), lambda a: a["x"] @ a["w"]),
    "shared_weights": Case(
        {"x": "bmk", "w": "nk", "bias": "n", "residual": "b1n", "scale": "m1", "out": "bmn"},
        lambda a: pg.matmul(
            a["x"],
            a["w"],
            bias=a["bias"],
            epilogue=pg.Epilogue(mixed, a["residual"], a["scale"], pg.ROW, pg.COLUMN),
            transpose_rhs=True,
        ),
        lambda a: mixed(a["x"] @ a["w"].T + a["bias"], a["residual"], a["scale"], _ROWS, _COLUMNS),
    ),
    "batched_and_transposed": Case(
        {"x": "bmk", "w": "bkn", "bias": "n", "out": "bnm"},
        lambda a: pg.matmul(a["x"], a["w"], bias=a["bias"], transpose_out=True),
        lambda a: (a["x"] @ a["w"] + a["bias"]).mT,
    ),
    "pair_and_closure": Case(
        {"x": "mk", "w": "kn", "up": "kn", "bias": "N", "scale": "", "out": "mn"},
        lambda a: pg.matmul(
            a["x"],
            (a["w"], a["up"]),
            bias=a["bias"],
            epilogue=pg.Epilogue(lambda gate, up: swiglu(gate * a["scale"], up), gated="halves"),
        ),
        lambda a: swiglu((a["x"] @ a["w"] + a["bias"][:N]) * a["scale"], a["x"] @ a["up"] + a["bias"][N:]),
    ),
    "grouped": Case({"x": "mk", "w": "ekn", "out": "mn"}, grouped, routed),
    "grouped_bias_and_fill": Case(
        {"x": "mk", "w": "enk", "bias": "en", "fill": "nm", "out": "nm"},
        lambda a: grouped(a, bias=a["bias"], fill=a["fill"], transpose_rhs=True, transpose_out=True),
        lambda a: filled(a, routed(a, subscripts="mk,enk") + choices(a) @ a["bias"], a["fill"].T).T,
    ),
    "grouped_operands": Case(
        {"x": "mk", "w": "ekn", "residual": "mn", "scale": "e", "fill": "", "out": "mn"},
        lambda a: grouped(
            a, epilogue=pg.Epilogue(mixed, a["residual"], pg.per_expert(a["scale"]), pg.ROW, pg.COLUMN), fill=a["fill"]
        ),
        lambda a: filled(
            a, mixed(routed(a), a["residual"], choices(a) @ a["scale"][:, None], _ROWS, _COLUMNS), a["fill"]
        ),
    ),
    "interleaved": Case(
        {"x": "mk", "w": "ekN", "bias": "eN", "out": "mn"},
        lambda a: grouped(a, bias=a["bias"], epilogue=pg.swiglu("interleaved")),
        lambda a: swiglu(*jnp.unstack((routed(a) + choices(a) @ a["bias"]).reshape(M, N, 2), axis=2)),
    ),
    "halves": Case(
        {"x": "mk", "w": "ekN", "out": "mn"},
        functools.partial(grouped, epilogue=pg.swiglu()),
        lambda a: swiglu(*jnp.split(routed(a), 2, axis=1)),
    ),
    "planes": Case(
        {"x": "mpk", "w": "ekn", "fill": "mn", "out": "mn"},
        lambda a: grouped(a, plane_splits=SPLITS, fill=a["fill"]),
        lambda a: filled(a, jnp.einsum("me,mpk,ekn,np->mn", choices(a), a["x"], a["w"], _PLANE_OF_COLUMN), a["fill"]),
    ),
    "unfused": Case(
        {"x": "mk", "w": "ekn", "bias": "en", "table": "n", "out": "mn"},
        lambda a: grouped(a, bias=a["bias"], epilogue=lambda acc: jnp.sin(acc * a["table"])),
        lambda a: filled(a, jnp.sin((routed(a) + choices(a) @ a["bias"]) * a["table"])),
    ),
}


def loss(function):
    return lambda *args: jnp.sum(jnp.sin(function(*args) + 1))


def assert_trees_close(actual, expected, tolerance=2e-5):
    def check(path, ours, theirs):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), jax.tree_util.keystr(path)
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        bound = tolerance * max(np.abs(theirs).max(initial=0), 1e-3)
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=bound, equal_nan=False, err_msg=jax.tree_util.keystr(path)
        )

    jax.tree.map_with_path(check, actual, expected)


@jax.custom_vjp
def reversed_gradient(value):
    return value


reversed_gradient.defvjp(lambda value: (value, None), lambda _, cotangent: (-cotangent,))
