"""Products that gather their rows or write several results, on the backends that have such a kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_gemm import _dispatch
from pallas_gemm._compat import jax_tracing
from pallas_gemm._compat.remat import Dot
from pallas_gemm._core import Arrays, Device, Problem
from pallas_gemm._core.problem import OperandKind, Result
from pallas_gemm._epilogue.tracing import programs_of
from pallas_gemm._primitives import across_blocks, unfused
from pallas_gemm._primitives.operation import Launch
from pallas_gemm._primitives.product import Product, for_backends
from pallas_gemm._primitives.shortcut import is_on_one_device, take_shortcut


class Gather(NamedTuple):
    """Where the rows of a grouped product's `x` were copied from. If the kernel gathers, XLA drops that copy."""

    source: Any  # Shaped like `x`, but for the number of rows.
    rows: jax.Array


@dataclasses.dataclass(frozen=True)
class Extended:
    product: Product
    problem: Problem
    choice: _dispatch.Choice = dataclasses.field(hash=False)

    @property
    def device(self) -> Device:
        return self.product.device

    def launches(self) -> list[Launch]:
        return [Launch(self.problem, self.choice)]

    def as_dot(self, arrays: Arrays) -> Dot:
        return self.product.as_dot(arrays)

    def run(self, arrays: Arrays) -> list[Any]:
        folding, backend = self.product.folding(arrays), _dispatch.load_backend(self.choice.backend)
        folded = for_backends(self.product, arrays, folding)[1]._replace(rows=arrays.rows)
        results = backend.run_extended(self.problem, folded, self.choice.config, self.device)
        rows = arrays.x.shape[-3] if arrays.rows is None else len(arrays.rows)
        return jax.tree.map(lambda each: folding.unfolded(each, rows, each.shape[-1]), results)


type Fused = Callable[[Callable[[], list[Any]]], list[Any]]  # It takes the general way to the same results.


def may_fuse(product: Product) -> bool:
    return _dispatch.may_extend(product.device, product.backend)


def kind_of_side(side: jax.Array) -> OperandKind:
    return "array" if side.shape[-3] == 1 else "per_expert"


def fused(product: Product, arrays: Arrays, results: Sequence[Result], gather: Gather | None = None) -> Fused | None:
    """One launch for `results`, or None if the backend has no such kernel. With no `results`, it must gather."""
    if not may_fuse(product) or not is_on_one_device(arrays):
        return None
    if product.transpose_out or product.plane_splits or any(each.size == 0 for each in jax.tree.leaves(arrays)):
        return None
    if product.why_unfused(arrays) or (arrays.fill is not None and arrays.fill.size > 1):
        return None
    product = product.for_running()
    problem = _problem(product, arrays)
    ways = [(dataclasses.replace(problem, results=tuple(results)), arrays)] if results else []
    forward_rows = problem.m if problem.w_dtype.itemsize == 2 and not product.derived else 0
    if gather is not None and _dispatch.wants_to_gather(problem.n, product.backend, product.recipe, forward_rows):
        gathering = dataclasses.replace(problem, results=tuple(results), source_rows=len(gather.source))
        ways.insert(0, (gathering, arrays._replace(x=gather.source, rows=gather.rows)))
    plain = across_blocks.without(problem)
    for wanted, inputs in ways:
        if choice := _dispatch.choose_extended(
            wanted, plain, product.device, product.backend_for(plain), product.config
        ):
            return functools.partial(take_shortcut, Extended(product, wanted, choice), inputs)
    return None


def gathering_or(of_copy: Callable[[], jax.Array], product: Product, arrays: Arrays, gather: Gather) -> jax.Array:
    gathering = fused(product, arrays, [], gather)
    return gathering(lambda: [of_copy()])[0] if gathering else of_copy()


def _problem(product: Product, arrays: Arrays) -> Problem:
    found = []
    leaves, tree = jax.tree.flatten(arrays)

    def describe(*leaves: jax.Array) -> None:
        found.append(for_backends(product, jax.tree.unflatten(tree, leaves), product.folding(arrays))[0])

    jax_tracing.trace_unchecked(describe, list(map(jax.typeof, leaves)))
    return found[0]


def _with_bias_as_operands(product: Product, arrays: Arrays) -> tuple[Product, Arrays]:
    """The same product, whose program sees the sums before the bias. Its first operands are the gate's and the up's."""
    if not arrays.bias:
        return product, arrays
    biases = [each.astype(jnp.float32) for each in unfused.gate_and_up(arrays.bias, product.gating)]
    types = [jax.ShapeDtypeStruct((), each) for each in product.program.input_dtypes]
    of_sums, of_operands = types[: len(biases)], types[len(biases) :]

    def program(sums: list[jax.Array], biases: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
        return [product.program(*map(jnp.add, sums, biases), *operands)]

    [biased] = programs_of(program, of_sums, of_sums, of_operands)
    kinds = tuple(map(kind_of_side, biases)) + product.operand_kinds
    product = dataclasses.replace(product, program=biased, operand_kinds=kinds)
    return product, arrays._replace(bias=(), operands=(*biases, *arrays.operands))


def keeping_sums(product: Product, arrays: Arrays, dtype: np.dtype, gather: Gather | None = None) -> Fused | None:
    """It gives the product's result, and then its sums before the bias as `dtype`, with gate and up apart."""
    if not may_fuse(product):
        return None
    product, arrays = _with_bias_as_operands(product, arrays)
    inputs = [dataclasses.replace(product.program, steps=(), output=each) for each in range(2 if product.gating else 1)]
    results = [Result((product.program,), product.out_dtype), *(Result((each,), dtype) for each in inputs)]
    return fused(product, arrays, results, gather)
