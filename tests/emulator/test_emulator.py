"""Checks the emulator against products that JAX lowers, since that lowering is tested on hardware."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests.harness import F32, emulator_for, shaped
from tests.oracle import wide

LINES, WIDTH, DEPTH = 128, 256, 256


def product(a, b, *scales, swizzle, transposed, from_tensor_memory):
    """`a` and `b` are led by the block. With `transposed`, K is their first axis after that."""
    blocks, bits = len(a), jnp.finfo(a.dtype).bits
    axis, tiling = "block" if blocks > 1 else None, (8, 8 * swizzle // bits)
    tiled = plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(swizzle)
    in_tensor_memory = functools.partial(plgpu.TMEM, collective=blocks > 1)

    def body(*refs):
        sources, (out, buffers, sums, left, held_scales, loaded, done, meeting) = refs[:-8], refs[-8:]
        block = lax.axis_index("block")
        for source, buffer in zip(sources, buffers, strict=True):
            plgpu.copy_gmem_to_smem(source.at[block], buffer, loaded)
        plgpu.barrier_wait(loaded)
        a, b = buffers[:2]
        a, b = (a.transpose((1, 0)), b) if transposed else (a, b.transpose((1, 0)))
        if from_tensor_memory:
            plgpu.async_store_tmem(left, plgpu.load(a, layout=plgpu.Layout.TCGEN05_TMEM_NATIVE, optimized=False))
            plgpu.commit_tmem()
        plgpu.barrier_arrive(meeting)
        plgpu.barrier_wait(meeting)

        @pl.when(block == 0)
        def _():
            for buffer, held in zip(buffers[2:], held_scales, strict=True):
                plgpu.async_copy_scales_to_tmem(buffer, held, collective_axis=axis)
            options = dict(zip(["a_scale", "b_scale"], held_scales, strict=False), accumulate=False)
            plgpu.tcgen05_mma(sums, left if from_tensor_memory else a, b, done, collective_axis=axis, **options)

        plgpu.barrier_wait(done)
        out[block] = plgpu.async_load_tmem(sums)

    return plgpu.kernel(
        body,
        out_type=shaped(blocks, LINES, WIDTH, dtype=F32),
        scratch_types=[
            [plgpu.SMEM(each.shape[1:], each.dtype, transforms=tiled) for each in (a, b)]
            + [plgpu.SMEM(each.shape[1:], each.dtype) for each in scales],
            in_tensor_memory((LINES, WIDTH), F32),
            in_tensor_memory((LINES, DEPTH), a.dtype, packed=True),
            [
                in_tensor_memory(
                    (128 * each.shape[1], 4 * each.shape[2]), each.dtype, layout=plgpu.TMEMLayout.SCALES_LAYOUT
                )
                for each in scales
            ],
            plgpu.Barrier(num_arrivals=2 + len(scales)),
            plgpu.Barrier(orders_tensor_core=True),
            plgpu.ClusterBarrier(collective_axes=("block",)),
        ],
        grid=(1,),
        grid_names=("cluster",),
        cluster=(blocks,),
        cluster_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(a, b, *scales)


def in_atoms(scales):
    """The layout that JAX documents for `async_copy_scales_smem_to_tmem`."""
    count, words = len(scales) // 128, scales.shape[1] // 4
    return scales.reshape(count, 4, 32, words, 4).transpose(0, 3, 2, 1, 4).reshape(count, words, 32, 16)


@pytest.mark.exhaustive(off_device=True)
class Tcgen05Test(parameterized.TestCase):
    @parameterized.parameters(
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "blocks": 2, "swizzle": 64},
        {"dtype": "float16", "swizzle": 32},
        {"dtype": "bfloat16", "transposed": True},
        {"dtype": "bfloat16", "transposed": True, "blocks": 2, "swizzle": 64},
        {"dtype": "bfloat16", "from_tensor_memory": True, "blocks": 2},
        {"dtype": "float8_e5m2"},
        {"dtype": "float8_e4m3fn", "scaling": ("float8_e8m0fnu", 32)},
        {"dtype": "float8_e4m3fn", "scaling": ("float8_e8m0fnu", 32), "blocks": 2},
        {"dtype": "float4_e2m1fn", "scaling": ("float8_e8m0fnu", 32)},
        {"dtype": "float4_e2m1fn", "scaling": ("float8_e4m3fn", 16), "blocks": 2},
    )
    def test_product(self, dtype, blocks=1, swizzle=128, transposed=False, from_tensor_memory=False, scaling=None):
        rng = np.random.default_rng(0)
        a, b = (rng.standard_normal((lines, DEPTH)).astype(jnp.dtype(dtype)) for lines in (blocks * LINES, WIDTH))
        arrays = [each.reshape(blocks, -1, DEPTH) for each in (a, b)]
        arrays, a, b = [each.mT.copy() if transposed else each for each in arrays], wide(a), wide(b)
        if scaling:
            scale_dtype, block_k = scaling
            of_a, of_b = (2.0 ** rng.integers(-3, 4, (len(each), DEPTH // block_k)) for each in (a, b))
            a, b = a * of_a.repeat(block_k, axis=1), b * of_b.repeat(block_k, axis=1)
            atoms = in_atoms(of_a)[:, None], np.stack([in_atoms(of_b)] * blocks)
            arrays += [each.astype(jnp.dtype(scale_dtype)) for each in atoms]
        options = {"swizzle": swizzle, "transposed": transposed, "from_tensor_memory": from_tensor_memory}
        with emulator_for("blackwell", lenient=True):
            result = np.asarray(product(*arrays, **options))
        np.testing.assert_allclose(result.reshape(-1, WIDTH), a @ b.T, rtol=1e-4, atol=1e-3)


def hopper_product(a, b, *, swizzle, transposed, from_registers):
    """With `transposed`, K is the first axis of both."""
    tiled = plgpu.TilingTransform((8, swizzle // a.dtype.itemsize)), plgpu.SwizzleTransform(swizzle)

    def body(a_source, b_source, out, a, b, loaded):
        plgpu.copy_gmem_to_smem(a_source, a, loaded)
        plgpu.copy_gmem_to_smem(b_source, b, loaded)
        plgpu.barrier_wait(loaded)
        left, right = (a.transpose((1, 0)), b) if transposed else (a, b.transpose((1, 0)))
        if from_registers:
            left = plgpu.load(a, layout=plgpu.Layout.WGMMA, optimized=False)

        def multiply(sums):
            plgpu.wgmma(sums, left, right)
            return sums[...]

        out[...] = pl.run_scoped(multiply, plgpu.ACC((LINES, 64), F32))

    return plgpu.kernel(
        body,
        out_type=shaped(LINES, 64, dtype=F32),
        scratch_types=[
            *(plgpu.SMEM(x.shape, x.dtype, transforms=tiled) for x in (a, b)),
            plgpu.Barrier(num_arrivals=2),
        ],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(a, b)


@pytest.mark.exhaustive(off_device=True)
class WgmmaTest(parameterized.TestCase):
    @parameterized.parameters(
        {"dtype": "float16", "swizzle": 32},
        {"dtype": "bfloat16", "swizzle": 64, "from_registers": True},
        {"dtype": "bfloat16", "swizzle": 64, "transposed": True},
        {"dtype": "bfloat16", "transposed": True},
        {"dtype": "float32"},
        {"dtype": "float8_e5m2", "swizzle": 64},
    )
    def test_product(self, dtype, swizzle=128, transposed=False, from_registers=False):
        rng = np.random.default_rng(0)
        a, b = (rng.integers(-4, 5, (lines, 128)) for lines in (LINES, 64))
        arrays = [(each.T if transposed else each).astype(jnp.dtype(dtype)) for each in (a, b)]
        with emulator_for("hopper"):
            result = hopper_product(*arrays, swizzle=swizzle, transposed=transposed, from_registers=from_registers)
            np.testing.assert_array_equal(result, a @ b.T)
