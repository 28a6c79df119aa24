"""The schedule alone, over many more groups and blocks than the interpreter has time for."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.ops.lanes import VectorLanes
from pallas_gemm._core.problem import Problem
from pallas_gemm._core.schedule import Schedule, Tile
from tests import oracle

CLUSTERS, ROWS, COLUMNS, EXPERTS, GROUPS = 7, 900, 300, 6, 70


def make_schedule(*, groups, m=ROWS, **options):
    dtypes = dict.fromkeys(["x_dtype", "w_dtype", "out_dtype"], np.dtype(jnp.bfloat16))
    sizes = {"batch": 1, "m": m, "n": COLUMNS, "k": 8, "experts": EXPERTS, "groups": groups}
    problem = Problem(**sizes, **dtypes, precision=None, transpose_rhs=False, transpose_out=False, plane_splits=(37,))
    defaults = {"cluster_m": 1, "cluster_n": 1, "sort_groups": False, "panel_m": 3}
    return Schedule(
        problem=problem,
        tile_m=48,
        tile_n=64,
        row_step=16,
        column_alignment=8,
        fills=True,
        **defaults | options,
    )


@jax.jit(static_argnums=0)
def tiles_of_each_block(schedule, groups):
    def walk(cluster, rank):
        def record(tile, log):
            return log[0] + 1, log[1].at[log[0]].set(jnp.stack([*tile, schedule.height_index(tile)]))

        log = jnp.int32(0), jnp.zeros((schedule.most_tiles, len(Tile._fields) + 1), jnp.int32)
        return schedule.walk(
            record, log, cluster=cluster, clusters=CLUSTERS, rank=rank, groups=groups, lanes=VectorLanes()
        )

    return jax.vmap(walk)(*np.indices((CLUSTERS, schedule.cluster_m * schedule.cluster_n), np.int32).reshape(2, -1))


class ScheduleTest(parameterized.TestCase):
    def assert_each_element_has_one_tile(self, schedule, groups, owner):
        counts, logs = jax.device_get(tiles_of_each_block(schedule, groups))
        self.assertLessEqual(np.ptp(counts), 1)
        visits = np.zeros((len(owner), COLUMNS), int)
        for *fields, height_index in np.concatenate([log[:count] for count, log in zip(counts, logs, strict=True)]):
            tile = Tile(*fields)
            rows = slice(tile.row, tile.row + tile.rows)
            columns = slice(max(tile.column, tile.column_start), min(tile.column + 64, tile.column_end))
            visits[rows, columns] += 1
            self.assertTrue((owner[rows] == tile.expert).all())
            self.assertTrue(tile.rows or schedule.cluster_m > 1, "an expert with no rows would be read")
            self.assertEqual(tile.plane, tile.column_start >= 37)
            self.assertEqual(tile.column % 8, 0)
            self.assertBetween(schedule.heights[height_index], tile.rows, max(tile.rows + 15, 16))
        np.testing.assert_array_equal(visits, 1)

    @parameterized.product(
        [{"cluster_m": m, "cluster_n": n} for m, n in [(1, 1), (2, 1), (1, 2)]],
        sort_groups=[False, True],
        from_sizes=[False, True],
    )
    def test_groups(self, from_sizes, **options):
        schedule, rng = make_schedule(groups=GROUPS, **options), np.random.default_rng(0)
        for _ in range(12):
            sizes = (rng.lognormal(1, 1.8, GROUPS) * (rng.random(GROUPS) < 0.8)).astype(np.int32) - rng.integers(2)
            ids, active = rng.integers(-1, EXPERTS + 1, GROUPS, np.int32), np.int32(rng.integers(GROUPS + 1))
            offsets = np.cumsum([rng.integers(-5, 50), *sizes], dtype=np.int32)
            if from_sizes:
                groups, where = pg.Groups(sizes.astype(np.int32), None, ids, None), {"sizes": sizes}
            else:
                groups, where = pg.Groups(None, offsets, ids, active), {"offsets": offsets, "active": active}
            self.assert_each_element_has_one_tile(schedule, groups, oracle.row_experts(ROWS, EXPERTS, ids=ids, **where))

    @parameterized.product(m=[1, 49, 97, 900], cluster_m=[1, 2])
    def test_dense(self, m, cluster_m):
        self.assert_each_element_has_one_tile(make_schedule(groups=None, m=m, cluster_m=cluster_m), None, np.zeros(m))
