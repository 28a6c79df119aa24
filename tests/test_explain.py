"""How `explain`'s entries print."""

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import pallas_gemm as pg


def model(x, w, experts, sizes):
    hidden = pg.matmul(x, w, epilogue=lambda sums: sums * jnp.arange(64))
    return pg.grouped_matmul(hidden, experts, sizes, epilogue=pg.swiglu()).astype(jnp.float32).sum()


class TableTest(parameterized.TestCase):
    @parameterized.parameters("sm_90", "sm_100", "gfx942")
    def test_it_fits_100_columns_and_loses_nothing(self, device):
        shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((512, 64), (64, 64), (4, 64, 128))]
        with pg.testing.simulate(device):
            entries = pg.explain(jax.grad(model, (0, 2)), *shapes, jax.ShapeDtypeStruct((4,), jnp.int32))
        lines = str(entries).splitlines()
        self.assertLessEqual(max(map(len, lines)), 100)
        starts = [index for index, line in enumerate(lines) if index > 1 and not line.startswith(" ")]
        self.assertTrue(any(entry.unfused for entry in entries))
        for entry, start, end in zip(entries, starts, [*starts[1:], None], strict=True):
            text = " ".join(" ".join(lines[start:end]).split())
            self.assertStartsWith(text, f"{entry.backend} {entry.product}")
            for name, value in vars(entry.config).items() if entry.config else ():
                self.assertIn(f" {name}={value}", text)
            for name, reason in entry.rejected.items():
                self.assertIn(reason, text.split(f" {name}", 1)[1])
            if entry.unfused:
                self.assertIn(f"epilogue unfused: {entry.unfused}", text)
