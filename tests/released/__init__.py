"""Files that commit 6f9c6cc wrote, and what they were made from. Never write them again with later code.

`orbax.zip` is `state()` with its `results`, saved by a `StandardCheckpointer`; only the commit marker, which held a
path, was emptied. `tuning.json` has, for each of `PRODUCTS` on three GPUs, a config of each backend that can run it.
Its times are placeholders that give an order.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_gemm as pg
from pallas_gemm import nn

FORMATS = ("fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")
X = np.cos(np.arange(3 * 32, dtype=np.float32)).reshape(3, 32)


def state():
    rngs, normal = nnx.Rngs(0), nnx.initializers.normal(0.3)
    layers = {format: nn.Linear(32, 2, bias_init=normal, rngs=rngs) for format in FORMATS}
    for format, layer in layers.items():
        layer.quantize(format)
    layers["moe"] = nn.MoE(32, 2, 2, 1, use_bias=True, rngs=rngs)
    layers["quantized_moe"] = nn.MoE(32, 32, 2, 2, rngs=rngs)
    layers["quantized_moe"].quantize("nvfp4")
    base = nn.Linear(32, 3, rngs=rngs)
    layers["lora"] = nn.MultiLoRA(32, 1, (2, 1), 2, base_module=base, scale=0.5, b_initializer=normal, rngs=rngs)
    arrays = {format: pg.quantize(normal(rngs(), (2, 2, 32)), format) for format in FORMATS}
    return nnx.Dict(layers), arrays


def results(layers, arrays):
    called = {name: layer(X, jnp.array([1, -1, 0])) if name == "lora" else layer(X) for name, layer in layers.items()}
    return {"called": called, "dequantized": {format: pg.dequantize(q) for format, q in arrays.items()}}


def _shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def _blockwise(x, w, sizes):
    x, w = pg.quantize(x, "fp8_1x128"), pg.quantize(w, "fp8_128x128")
    return pg.grouped_matmul(x, w, sizes, transpose_rhs=True, epilogue=pg.swiglu())


def _exact(x, w):
    return pg.matmul(x, w, precision="highest", transpose_out=True, epilogue=pg.Epilogue(jnp.add, w[0, 0]))


PRODUCTS = (
    (functools.partial(pg.matmul, transpose_rhs=True), _shaped(16, 1024), _shaped(512, 1024)),
    (_blockwise, _shaped(512, 256), _shaped(4, 512, 256), _shaped(4, dtype=jnp.int32)),
    (_exact, _shaped(2, 64, 7, dtype=jnp.float32), _shaped(2, 7, 128, dtype=jnp.float32)),
)
