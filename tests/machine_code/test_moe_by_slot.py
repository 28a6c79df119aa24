import functools
import re
import unittest

import jax
import jax.numpy as jnp
from absl.testing import parameterized

import pallas_gemm as pg
from tests.absent_gpu import CAN_COMPILE, compile_for, devices, process_for
from tests.harness import F32, shaped, stored

moe = functools.partial(pg.moe, transpose_rhs=True)


def arguments(experts, top_k, tokens, hidden, width, kind=None):
    weights = stored(kind, experts, 2 * width, hidden), stored(kind, experts, hidden, width)
    return shaped(tokens, hidden), *weights, shaped(tokens, top_k, dtype=jnp.int32), shaped(tokens, top_k, dtype=F32)


def build(capability, tokens, kind, quantize):
    def block(bias, *args):
        return moe(*args, bias_out=bias, quantize=quantize)

    return compile_for(capability, block, shaped(128, 2048), *arguments(128, 8, tokens, 2048, 768, kind))


@unittest.skipUnless(CAN_COMPILE, "needs the `compile` dependency group")
class MachineCodeTest(parameterized.TestCase):
    @parameterized.parameters((90, 1, None, None), (100, 8, "fp8_128x128", "fp8_1x128"), (100, 2, "mxfp4", None))
    def test_two_launches_and_nothing_else(self, capability, *block):
        compiled = process_for(capability).submit(build, capability, *block).result()
        self.assertIn(f"sm_{capability}a", compiled.report)
        self.assertEqual((compiled.launches, compiled.spilled_bytes), (["custom-call"] * 2, 0))
        self.assertIsNone(re.search(r"\s(atom|red)\.", compiled.ptx))

    @parameterized.parameters(
        ((128, 8, 4, 2048, 768), True),
        ((128, 8, 16, 2048, 768), False),
        ((128, 8, 8, 2048, 768, "fp8_128x128"), True),
        ((128, 8, 32, 2048, 768, "fp8_128x128"), False),
        ((8, 2, 1, 4096, 14336), True),
        ((8, 2, 2, 4096, 14336), False),
        ((8, 2, 200, 64, 64), False),
    )
    def test_crossover(self, sizes, by_slot):
        with jax.default_device(devices(90, 1)[0]):
            products = [entry.product for entry in pg.explain(moe, *arguments(*sizes))]
        self.assertEqual(["slot" in product for product in products], [by_slot] * 2)

    def test_sorts_where_many_ctas_would_round_one_row(self):
        with jax.default_device(devices(90, 1)[0]):
            for sizes, by_slot in (((128, 8, 1, 2048, 768), False), ((8, 2, 1, 1024, 256), True)):
                [entry, _] = pg.explain(functools.partial(moe, quantize="mxfp8"), *arguments(*sizes))
                self.assertEqual("slot" in entry.product, by_slot)

    def test_gives_way_on_several_devices_and_other_platforms(self):
        gpus, args = devices(90, 2), arguments(4, 2, 2, 128, 128)
        mesh = jax.sharding.Mesh(gpus, "tokens")
        by_token, whole = jax.NamedSharding(mesh, jax.P("tokens")), jax.NamedSharding(mesh, jax.P())
        with jax.default_device(gpus[0]):
            traced = jax.jit(moe).trace(*args)
            self.assertIn("by_slot", traced.lower(lowering_platforms=("cuda",)).as_text())
            self.assertNotIn("mosaic", traced.lower(lowering_platforms=("cpu",)).as_text())
            sharded = jax.jit(moe, in_shardings=(by_token, whole, whole, by_token, by_token))
            self.assertNotIn("by_slot", sharded.lower(*args).as_text())
