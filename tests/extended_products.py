"""Products that only a backend's `run_extended` takes: their descriptions, and a test class that runs them."""

import dataclasses
import functools
import unittest

import jax
import jax.numpy as jnp
import numpy as np

import pallas_gemm as pg
from pallas_gemm._core import Arrays, Problem, Result
from pallas_gemm._core.device import current_device
from pallas_gemm._dispatch import load_backend
from pallas_gemm._epilogue.tracing import to_program
from pallas_gemm._formats import FORMATS
from pallas_gemm._formats.qarray import format_of, map_leaves, values_of
from tests import oracle, quantized_oracle
from tests.harness import BF16, F32, ON_BLACKWELL, ON_GPU, ProductTest

needs_blackwell_or_no_gpu = unittest.skipIf(ON_GPU and not ON_BLACKWELL, "another GPU adds nothing to a run on the CPU")


def program(function, inputs):
    """`inputs` is their types, or the count of them if all are float32."""
    dtypes = [F32] * inputs if isinstance(inputs, int) else inputs
    return to_program(jax.make_jaxpr(function)(*(np.ones(1, dtype) for dtype in dtypes)).jaxpr, ())


def result(inputs, *functions, dtype=BF16, is_summed=False, format=None):
    programs = tuple(program(function, inputs) for function in functions)
    return Result(programs, np.dtype(dtype), is_summed, format and FORMATS[format])


def first_product(dtype=BF16, format=None):
    """The results of an MoE block's gated product under `grad`."""
    return result(2, lambda gate, up: gate, lambda gate, up: up, dtype=dtype), result(2, pg.swiglu().fn, format=format)


def backward_terms(sigmoid, cotangent, gate, up, weight):
    """The gradients of gate and up, the weighted activation, and the terms of the weight's gradient."""
    silu, weighted = gate * sigmoid(gate), cotangent * weight
    of_gate = weighted * up * (sigmoid(gate) + silu * (1 - sigmoid(gate)))
    return of_gate, weighted * silu, weight * silu * up, cotangent * silu * up


def backward_product():
    """Its operands are gate, up, and the routing weights."""
    terms = [lambda *inputs, at=at: backward_terms(jax.nn.sigmoid, *inputs)[at] for at in range(4)]
    results = result(4, *terms[:2]), result(4, terms[2]), result(4, terms[3], dtype=F32, is_summed=True)
    return {"results": results, "operand_kinds": ("array",) * 3}


def described(x, w, groups=None, rows=None, operands=(), bias=(), fill=None, **fields):
    """`x` is `[m, k]`, `w` has three axes, and the side arrays have two. It takes shapes as well as arrays."""
    fields = {"transpose_rhs": True, "out_dtype": np.dtype(BF16), **fields}
    problem = Problem(
        batch=1,
        m=(x if rows is None else rows).shape[0],
        n=w.shape[1 if fields["transpose_rhs"] else 2],
        k=x.shape[1],
        experts=len(w),
        groups=groups and len(groups.sizes if groups.offsets is None else groups.expert_ids),
        x_dtype=np.dtype(values_of(x).dtype),
        w_dtype=np.dtype(values_of(w).dtype),
        x_format=format_of(x),
        w_format=format_of(w),
        w_has_zeros=getattr(w, "zeros", None) is not None,
        has_bias=bool(bias),
        source_rows=None if rows is None else len(x),
        **fields,
    )
    x = map_leaves(x, lambda values: values[:, None], lambda _, leaf: leaf[:, None])
    operands, bias = jax.tree.map(lambda array: array[None], (operands, bias))
    return problem, Arrays(x, (w,), bias, operands, groups, None if fill is None else jnp.full((1, 1, 1), fill), rows)


def run(backend, config, device, *args, **options):
    """It checks what dispatch would. `config` may be a dict of changes to the default one."""
    (problem, arrays), backend = described(*args, **options), load_backend(backend)
    assert backend.why_not_extended(problem, device) is None
    if config is None or isinstance(config, dict):
        config = dataclasses.replace(backend.default_config(problem, device), **config or {})
    assert backend.config_fault(problem, config, device) is None, backend.config_fault(problem, config, device)
    return backend.run_extended(problem, arrays, config, device)


def numbers(operand):
    return quantized_oracle.dequantized(operand) if isinstance(operand, pg.QArray) else oracle.wide(operand)


def poisoned(operand, is_used):
    """NaN along the first axis, wherever nothing should be read."""
    if isinstance(operand, pg.QArray):
        return dataclasses.replace(operand, scales=poisoned(operand.scales, is_used))
    return np.where(np.expand_dims(is_used, (*range(1, operand.ndim),)), operand, np.array(np.nan, operand.dtype))


class ExtendedTest(ProductTest):
    M, EXPERTS = 150, 4
    # Rows before, between and after the groups have no expert, and expert 1 has no rows.
    OFFSETS, IDS = np.int32([3, 4, 4, 93, 99, 141]), np.int32([2, 1, 0, -1, 3])
    OWNER = oracle.row_experts(M, EXPERTS, offsets=OFFSETS, ids=IDS)

    def operand(self, kind, *shape):
        """`kind` is a type, or a format."""
        if kind in quantized_oracle.KINDS:
            return quantized_oracle.random_qarray(self.rng, shape, kind)
        return self.random(*shape, dtype=jnp.dtype(kind), scale=0.5)

    def run_extended(self, config, x, w, **options):
        """The results come without their batch axis."""
        arrays = {name: options.pop(name) for name in ("groups", "rows", "operands", "bias") if name in options}
        product = functools.partial(run, self.backend, config, current_device(), **options)
        results = jax.jit(product)(x, w, **arrays)
        return jax.tree.map(lambda array: np.asarray(array)[0], results)

    def grouped(self, config, x, w, *, rows=None, operands=(), **options):
        """Runs the class's groups, with NaN in all that they leave unused. Rows without an expert are filled with 0."""
        has_expert = self.OWNER >= 0
        is_read = has_expert if rows is None else np.isin(np.arange(len(x)), rows.clip(0, len(x) - 1)[has_expert])
        x, w = poisoned(x, is_read), poisoned(w, np.isin(np.arange(self.EXPERTS), self.OWNER))
        operands = tuple(poisoned(each, has_expert) if np.shape(each)[:1] == (self.M,) else each for each in operands)
        groups = pg.Groups(None, self.OFFSETS, self.IDS, None)
        return self.run_extended(config, x, w, groups=groups, rows=rows, operands=operands, fill=0.0, **options)

    def sums(self, x, w, transpose_rhs=True):
        return oracle.grouped(numbers(x), numbers(w).mT if transpose_rhs else numbers(w), self.OWNER)

    def assert_filled(self, actual, expected, dtype=None, slack=0.0):
        """`slack` is a share of the typical magnitude, for sums that are not exact."""
        expected = oracle.filled(expected, self.OWNER, 0)
        if not slack:
            self.assert_close(actual, expected, dtype)
            return
        self.assertEqual(actual.dtype, dtype or actual.dtype)
        np.testing.assert_allclose(oracle.wide(actual), expected, rtol=2.0**-7, atol=slack * expected.std())
