"""Moves a thread's neighbouring floats between global memory and float32 registers, 16 bytes at a time."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_gemm._backends.mosaic import ptx
from pallas_gemm._backends.mosaic.ops import rounding
from pallas_gemm._backends.mosaic.ptx import Int
from pallas_gemm._backends.mosaic.types import MemRef, Register


def load_words(memory: MemRef, element: Int, count: int, dtype: np.dtype, when: Int | None = None) -> list[Int]:
    """Those of `count` elements, or zeros unless `when`."""
    address = ptx.global_address(memory, element)
    return [word for at in range(0, count * dtype.itemsize, 16) for word in ptx.ld_global_v4(address + at, when)]


def widened(words: Sequence[Int], dtype: np.dtype) -> list[Register]:
    return [number for word in words for number in rounding.floats(word, dtype)]


def load(memory: MemRef, element: Int, count: int, dtype: np.dtype, when: Int | None = None) -> list[Register]:
    return widened(load_words(memory, element, count, dtype, when), dtype)


def load_one(memory: MemRef, element: Int, dtype: np.dtype, when: Int) -> Register:
    return widened([ptx.ld_global_unsigned(ptx.global_address(memory, element), 8 * dtype.itemsize, when)], dtype)[0]


def store(memory: MemRef, element: Int, numbers: Sequence[Register], dtype: np.dtype) -> None:
    if dtype == jnp.float32:
        words = [*map(Int.bits_of, numbers)]
    else:
        words = [Int(ptx.cvt_pair(ptx.type_name(dtype), *pair)) for pair in itertools.batched(numbers, 2)]
    for at in range(0, len(words), 4):
        ptx.st_global_v4(ptx.global_address(memory, element) + 4 * at, words[at : at + 4])
