"""A kernel writes every output that its problem lists, each with its own program, type and store."""

import dataclasses
import unittest

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.mosaic.skinny import kernel as skinny_kernel
from pallas_gemm._backends.mosaic.skinny.plan import Plan
from pallas_gemm._backends.mosaic.sm90 import kernel as hopper_kernel
from pallas_gemm._backends.mosaic.sm90.mainloops.plain import PlainMainloop
from pallas_gemm._backends.mosaic.sm100 import kernel as blackwell_kernel
from pallas_gemm._backends.mosaic.sm100 import mainloops as blackwell_mainloops
from pallas_gemm._backends.mosaic.sm100.plan import Plan as BlackwellPlan
from pallas_gemm._core.device import current_device
from pallas_gemm._core.problem import Arrays, Problem
from pallas_gemm._epilogue.program import Program
from pallas_gemm._epilogue.tracing import to_program
from pallas_gemm.configs import BlackwellConfig, HopperConfig, SkinnyConfig
from tests import oracle
from tests.harness import BF16, F32, ON_BLACKWELL, ON_GPU, ProductTest, also_emulated

_M, _N, _K = 200, 256, 72


class WithSavedGate(Problem):
    @property
    def outputs(self):
        [result] = Problem.outputs.func(self)
        gate = Program(result.program.input_dtypes, steps=(), output=0)
        return result, dataclasses.replace(result, program=gate, dtype=np.dtype(F32))


class OutputsTest(ProductTest):
    def check(self, run, x_shape):
        x, w = self.random(_M, _K), self.random(_N, _K)
        problem = WithSavedGate(
            batch=1,
            m=_M,
            n=_N,
            k=_K,
            experts=1,
            groups=None,
            precision=None,
            gating="halves",
            **dict.fromkeys(("x_dtype", "w_dtype", "out_dtype"), np.dtype(BF16)),
            transpose_rhs=True,
            transpose_out=False,
            program=to_program(jax.make_jaxpr(pg.swiglu().fn)(*jnp.ones((2, 1))).jaxpr, ()),
        )
        arrays, device = Arrays(x.reshape(x_shape), (w[None],), (), (), None, None), current_device()
        result, saved = jax.jit(lambda arrays: run(problem, arrays, device))(arrays)
        gate, up = np.hsplit(oracle.dense(x, w.T), 2)
        self.assert_close(result[0], oracle.swiglu(gate, up), BF16)
        self.assert_close(saved[0], gate, F32)


@also_emulated
class HopperOutputsTest(OutputsTest):
    backend = "hopper"

    @parameterized.named_parameters(
        ("staged", HopperConfig(tile_m=112, tile_n=128)),
        ("paced", HopperConfig(tile_m=16, tile_n=256, pingpong=False)),
    )
    def test_two(self, config):
        self.check(lambda problem, *args: hopper_kernel.run(PlainMainloop(problem, config), *args), (_M, 1, _K))


@also_emulated
@unittest.skipIf(ON_GPU and not ON_BLACKWELL, "another GPU adds nothing to a run on the CPU")
class BlackwellOutputsTest(OutputsTest):
    backend = "blackwell"

    def test_two(self):
        def run(problem, arrays, device):
            mainloop = blackwell_mainloops.PlainMainloop(problem, BlackwellConfig(tile_m=64, tile_n=256, pair=False))
            return blackwell_kernel.run(BlackwellPlan.of(mainloop), arrays, device)

        self.check(run, (_M, 1, _K))


@also_emulated
class SkinnyOutputsTest(OutputsTest):
    backend = "skinny"

    def test_two(self):
        config = SkinnyConfig(tile_n=128, tile_k=64)
        self.check(lambda problem, *args: skinny_kernel.run(Plan(problem, config), *args), (1, _M, _K))
