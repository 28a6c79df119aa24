"""A weight gradient that gathers its factors' rows, on each backend that can."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core.device import current_device
from pallas_gemm._primitives.gathered_gradient import gathered_or
from pallas_gemm._primitives.weight_gradient import Factors, OuterSum
from pallas_gemm.configs import GradientConfig
from tests import oracle
from tests.gradient_oracle import assert_sums, rounded, spread
from tests.harness import BF16, F16, F32, ProductTest, on_every_backend, shaped

_TOKENS, _ROWS, _EXPERTS = 50, 315, 4
_ROUTING = {"offsets": [3, 10, 10, 150, 155, 160, 288, 300, 310], "ids": [2, 1, 0, 4, 3, 2, 0, 1], "active": 7}


@on_every_backend
class GatheredGradient(ProductTest):
    backends = ("xla", "hopper", "blackwell")

    def check(self, gathers, widths=(24, 72), dtype=BF16, recipe=None, **config):
        """Rows of no group point at a token of NaN, and so does one of expert 3. Two live rows point out of bounds."""
        owner = oracle.row_experts(_ROWS, _EXPERTS, **_ROUTING)
        tokens = np.where(owner < 0, 7, self.rng.integers(8, _TOKENS, _ROWS)).astype(np.int32)
        tokens[[20, 200, 157]] = -3, 2**31 - 1, 7
        sources = [
            spread(self.rng, _TOKENS if its else _ROWS, n, dtype) for its, n in zip(gathers, widths, strict=True)
        ]
        for source, its in zip(sources, gathers, strict=True):
            source[7 if its else owner < 0] = np.nan
        settings = {"device": current_device(), "backend": self.backend, "precision": None, "recipe": recipe}
        settings |= {"gradient_config": GradientConfig(**config) if config else None, "out_dtype": np.dtype(F32)}
        operation = OuterSum(**settings, experts=_EXPERTS, kept=())

        def gradient(left, right, tokens, groups):
            rows = tuple(tokens if its else None for its in gathers)
            return gathered_or(operation, Factors(left, right, groups), rows, lambda: jnp.zeros((_EXPERTS, *widths)))

        args = *sources, tokens, pg.Groups.from_offsets(*map(np.int32, _ROUTING.values()))
        [entry] = pg.explain(gradient, *args)
        self.assertEqual((entry.backend, "gathered" in entry.product), (self.backend, True))
        factors = [
            each[tokens.clip(0, _TOKENS - 1)] if its else each for each, its in zip(sources, gathers, strict=True)
        ]
        factors = [rounded(each, _ROUTING["offsets"]) if recipe else each for each in factors]
        assert_sums(np.asarray(jax.jit(gradient)(*args)), *factors, owner, _EXPERTS, 3e-3 if recipe else 1e-5)

    def test_left(self):
        self.check((True, False))

    @parameterized.parameters(
        ((False, True), (200, 136), BF16), ((True, False), (200, 136), F16), ((True, True), (13, 77), F16)
    )
    @pytest.mark.exhaustive
    def test_other_factors_and_sizes(self, gathers, widths, dtype):
        self.check(gathers, widths, dtype)

    @pytest.mark.exhaustive
    def test_split_rows(self):
        self.check((False, True), splits=3)

    @pytest.mark.exhaustive
    def test_fp8(self):
        self.check((True, False), recipe="fp8")


class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sm_90", None, None, True),
        ("sm_90", "triton", None, False),
        ("sm_90", None, "fp8", True),
        ("sm_100", None, None, True),
        ("gfx942", None, None, False),
    )
    def test_which_backends_gather(self, arch, backend, recipe, gathers):
        def gradient(x, dy, tokens, sizes):
            settings = {"device": current_device(), "backend": backend, "precision": None, "recipe": recipe}
            operation = OuterSum(**settings, out_dtype=np.dtype(F32), experts=_EXPERTS, kept=())
            factors = Factors(x, dy, pg.Groups.from_sizes(sizes))
            return gathered_or(operation, factors, (tokens, None), lambda: jnp.zeros((_EXPERTS, 64, 32)))

        indices = shaped(_ROWS, dtype=jnp.int32), shaped(_EXPERTS, dtype=jnp.int32)
        with pg.testing.simulate(arch):
            self.assertLen(pg.explain(gradient, shaped(_TOKENS, 64), shaped(_ROWS, 32), *indices), int(gathers))
