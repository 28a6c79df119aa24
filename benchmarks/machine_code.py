"""Shows whether a change leaves the machine code of a broad sample of kernels as it was. It needs no GPU.

python -m benchmarks.machine_code before                   # on the old commit
python -m benchmarks.machine_code after --against before   # on the new one
"""

import argparse
import collections
import functools
import pathlib
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_gemm as pg
from pallas_gemm.configs import HopperConfig, SkinnyConfig
from tests.absent_gpu import compile_for

type Sample = tuple[Callable[..., Any], tuple[Any, ...]]


def _array(kind: str, *shape: int) -> Any:
    """The shapes of an array of a type, or in a format."""
    if hasattr(jnp, kind):
        return jax.ShapeDtypeStruct(shape, kind)
    return jax.eval_shape(lambda array: pg.quantize(array, kind), _array("bfloat16", *shape))


def _product(*shape: int, x: str = "bfloat16", w: str = "bfloat16", bias: bool = False, **options: Any) -> Sample:
    """The shape is M, N, K, after the number of experts if there are groups."""
    *experts, m, n, k = shape
    options.setdefault("transpose_rhs", True)
    operands = _array(x, m, k), _array(w, *experts, *((n, k) if options["transpose_rhs"] else (k, n)))
    groups = [_array("int32", *experts)] if experts else []
    multiply = functools.partial(pg.grouped_matmul if experts else pg.matmul, **options)
    return lambda bias, *args: multiply(*args, bias=bias), (_array("float32", n) if bias else None, *operands, *groups)


def _weight_gradient(*shape: int) -> Sample:
    multiply, args = _product(*shape, transpose_rhs=False)

    def gradient(cotangent: jax.Array, bias: None, x: jax.Array, w: jax.Array, *groups: jax.Array) -> jax.Array:
        return jax.vjp(lambda w: multiply(bias, x, w, *groups), w)[1](cotangent)[0]

    return gradient, (_array("bfloat16", *shape[-3:-1]), *args)


def samples(capability: int) -> dict[str, Sample]:
    fp8: dict[str, Any] = {"x": "fp8_1x128", "w": "fp8_128x128"}
    halves, interleaved = pg.swiglu(), pg.swiglu("interleaved")
    large = functools.partial(_product, backend="hopper" if capability == 90 else "blackwell")
    skinny = functools.partial(_product, backend="skinny")
    x, ids, weights = _array("bfloat16", 64, 256), _array("int32", 64, 2), _array("float32", 64, 2)
    block = x, _array("bfloat16", 8, 256, 256), _array("bfloat16", 8, 128, 256), ids, weights
    on_both: dict[str, Sample] = {
        "plain_dense": large(4096, 4096, 4096),
        "plain_dense_long": large(8192, 8192, 8192, transpose_rhs=False),
        "plain_dense_narrow": large(512, 256, 7168, bias=True),
        "plain_dense_mid": large(128, 5120, 2048),
        "plain_dense_unaligned": large(200, 203, 512, transpose_out=True, epilogue=pg.Epilogue(jnp.add, pg.ROW)),
        "plain_tf32": large(512, 512, 512, x="float32", w="float32", transpose_rhs=False),
        "plain_grouped": large(128, 32768, 1536, 2048, epilogue=halves, bias=True),
        "plain_grouped_long": large(8, 8192, 14336, 4096, transpose_rhs=False),
        "plain_grouped_decode": large(128, 256, 1536, 2048, epilogue=interleaved, fill=None),
        "fp8_dense": large(4096, 4096, 7168, **fp8),
        "fp8_dense_decode": large(64, 7168, 16384, **fp8),
        "fp8_grouped": large(32, 16384, 4096, 7168, epilogue=halves, **fp8),
        "fp8_unscaled": large(512, 512, 512, x="float8_e4m3fn", w="float8_e5m2"),
        "decoding_mxfp4_decode": large(128, 256, 5760, 2880, w="mxfp4", epilogue=interleaved, bias=True),
        "decoding_mxfp4_prefill": large(32, 16384, 5760, 2880, w="mxfp4"),
        "decoding_nvfp4": large(64, 4096, 4096, w="nvfp4", epilogue=halves),
        "decoding_mxfp8": large(48, 1024, 1024, x="float16", w="mxfp8"),
        "decoding_fp8_split": large(1, 4096, 4096, w="fp8_128x128"),
        "decoding_unscaled": large(64, 512, 512, w="float8_e4m3fn", transpose_rhs=False),
        "block_scaled_mxfp8": large(512, 512, 512, x="mxfp8", w="mxfp8"),
        "block_scaled_nvfp4": large(4, 512, 512, 512, x="nvfp4", w="nvfp4"),
        "gradient_grouped": _weight_gradient(128, 32768, 1536, 2048),
        "gradient_dense": _weight_gradient(4096, 4096, 4096),
        "skinny_ring": skinny(8, 4096, 4096),
        "skinny_ring_split": skinny(32, 4096, 14336, epilogue=halves, bias=True),
        "skinny_ring_interleaved": skinny(16, 2112, 7168, epilogue=interleaved, transpose_rhs=False),
        "skinny_ring_unswapped": skinny(32, 512, 2048, config=SkinnyConfig(swap=False, split_k=2)),
        "skinny_dot": skinny(1, 14336, 4096),
        "skinny_short": skinny(16, 4096, 128, epilogue=halves),
        "routing": (lambda *args: pg.moe(*args, backend="hopper" if capability == 90 else "blackwell"), block),
        "by_slot": (pg.moe, block),
    }
    on_hopper = {
        "plain_unswapped": large(512, 7168, 7168, bias=True, config=HopperConfig(tile_m=128, tile_n=112, swap=False)),
        "quantize": (lambda x: pg.quantize(x, "fp8_1x128"), (x,)),
    }
    return on_both | (on_hopper if capability == 90 else {})


def _instructions(sample: Sample, capability: int) -> list[str]:
    """Kernel after kernel, without addresses."""
    function, args = sample
    kernels = compile_for(capability, function, *args).sass.split(".text.")
    lines = [line for each in sorted(re.findall(r"\*/ +(.*?) *$", each, re.M) for each in kernels) for line in each]
    if not lines:
        raise RuntimeError("the compiler dumped no machine code")
    return lines


def _mnemonic(instruction: str) -> str:
    return next(word for word in instruction.split() if not word.startswith("@"))


def _difference(before: list[str], after: list[str]) -> str:
    if before == after:
        return "same"
    old, new = (collections.Counter(map(_mnemonic, lines)) for lines in (before, after))
    changes = [f"{new[name] - old[name]:+} {name}" for name in sorted(old | new) if old[name] != new[name]]
    return f"DIFFERS, from {len(before)} instructions: {', '.join(changes) or 'the same ones, rearranged'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=pathlib.Path, help="gets each kernel's instructions")
    parser.add_argument("--against", type=pathlib.Path, help="an earlier run's folder")
    parser.add_argument("--capability", type=int, choices=(90, 100), default=90)
    parser.add_argument("-k", default="", help="a regular expression that picks samples by name")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, sample in samples(options.capability).items():
        if re.search(options.k, name):
            file, lines = f"sm{options.capability}_{name}.sass", _instructions(sample, options.capability)
            (options.folder / file).write_text("\n".join(lines))
            verdict = options.against and _difference((options.against / file).read_text().splitlines(), lines)
            print(f"{name}: {len(lines)} instructions", verdict or "", flush=True)


if __name__ == "__main__":
    main()
