"""Seeded draws of extended products: operands, groups, gathered rows, results and configs, in any combination."""

import itertools

import jax
import numpy as np
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._core.device import Device, current_device
from pallas_gemm._dispatch import load_backend
from tests import oracle
from tests.extended_products import (
    ExtendedTest,
    backward_product,
    described,
    first_product,
    needs_blackwell_or_no_gpu,
    numbers,
    result,
)
from tests.harness import BF16, F16, F32, ON_GPU, also_emulated, shaped, stored
from tests.quantized_oracle import KINDS, fitting_k
from tests.random_products import PAIRS, PAIRS_WITHOUT_FFI, group_pattern, size

_PAIRS = [*PAIRS[:6], *(pair for pair in PAIRS[6:] + PAIRS_WITHOUT_FFI if "float8_e4m3fn" not in map(str, pair))]


def _product(*inputs):
    return inputs[0] * inputs[-1] + inputs[-2]


def _difference(*inputs):
    return inputs[-3] - inputs[-2]


class RandomExtendedTest(ExtendedTest):
    def draw_results(self, inputs, n):
        """Each comes with its functions. All take the sums, a whole operand, and one with a number for each row."""
        rng, results = self.rng, []
        for at in range(rng.integers(1, 4)):
            functions = [(_product, _difference)[each] for each in rng.integers(0, 2, rng.integers(1, 3))]
            kind, options = rng.choice(["plain", "plain", "summed", "quantized"]), {}
            if kind == "summed" and at:
                functions, options = functions[:1], {"is_summed": True}
            elif kind == "quantized" and n % 16 == 0:
                functions, options = functions[: 1 if n % 128 else 2], {"format": "fp8_1x128"}
            results.append((result(inputs, *functions, dtype=rng.choice([BF16, BF16, F16, F32]), **options), functions))
        return results

    def check(self, seed):
        rng = self.rng = np.random.default_rng([seed, *self.backend.encode()])
        kinds, most = _PAIRS[rng.integers(len(_PAIRS))], 1200 if ON_GPU else 260
        transpose_rhs = bool(rng.random() < 0.7)
        is_across = not transpose_rhs and kinds[1] in KINDS
        gating = None if is_across else rng.choice([None, "halves", "interleaved"])
        m, n, k = size(rng, most), size(rng, most), fitting_k(size(rng, most), *kinds)
        n = fitting_k(n + -n % rng.choice([1, 16, 16, 64]), *kinds[1:] * is_across)
        lines, tokens = n * (2 if gating else 1), size(rng, most) if rng.random() < 0.6 else None
        self.M, (self.OFFSETS, self.IDS, _) = m, group_pattern(rng, m, int(rng.integers(1, 9)), self.EXPERTS)
        self.OWNER = oracle.row_experts(m, self.EXPERTS, offsets=self.OFFSETS, ids=self.IDS)
        x = self.operand(kinds[0], tokens or m, k)
        w = self.operand(kinds[1], self.EXPERTS, *((lines, k) if transpose_rhs else (k, lines)))
        rows = tokens and rng.integers(-2, tokens + 2, m, np.int32)
        operands = self.random(m, n, dtype=rng.choice([BF16, F32])), self.random(m, 1, dtype=F32)
        operands = tuple(np.clip(each, -1, 1).astype(each.dtype) for each in operands)  # They scale the sums' errors.
        results, functions = zip(*self.draw_results(4 if gating else 3, n), strict=True)
        options = {"rows": rows, "operands": operands, "operand_kinds": ("array",) * 2, "results": results}
        options |= {"gating": gating and str(gating), "transpose_rhs": transpose_rhs}
        problem, _ = described(x, w, pg.Groups(None, self.OFFSETS, self.IDS, None), **options)
        configs = load_backend(self.backend).candidate_configs(problem, current_device())
        config = configs[rng.integers(len(configs))]
        with self.subTest(f"{problem} {gating} {tokens=} {transpose_rhs=} {config}"):
            actual = self.grouped(config, x, w, **options)
            sums = self.sums(numbers(x)[rows.clip(0, tokens - 1) if tokens else slice(None)], w, transpose_rhs)
            parts = {None: [sums], "halves": [sums[:, :n], sums[:, n:]], "interleaved": [sums[:, ::2], sums[:, 1::2]]}
            for its, array, each in zip(results, actual, functions, strict=True):
                values = [function(*parts[gating], *map(oracle.wide, operands)) for function in each]
                self.assert_result(its, array, oracle.filled(np.hstack(values), self.OWNER, 0))

    def assert_result(self, its, array, values):
        """The bound leaves room for the rounding of FP8 and of decoded operands, and none for a misplaced element."""
        scale = np.sqrt(np.mean(values**2, axis=1, keepdims=True)) + 1e-3
        if its.is_summed:
            values, scale = values.sum(1, keepdims=True), scale * np.sqrt(values.shape[1])
        bound = np.abs(values) * (0.07 if its.format else 0.01) + 0.02 * np.maximum(scale, scale.mean())
        np.testing.assert_array_less(np.abs(numbers(array) - values), bound)


@also_emulated
class HopperRandomExtendedTest(RandomExtendedTest):
    backend = "hopper"

    @parameterized.parameters(range(24))
    def test_seed(self, seed):
        self.check(seed)


@also_emulated
@needs_blackwell_or_no_gpu
class BlackwellRandomExtendedTest(RandomExtendedTest):
    backend = "blackwell"

    @parameterized.parameters(range(24))
    def test_seed(self, seed):
        self.check(seed)


class DefaultConfigTest(parameterized.TestCase):
    @parameterized.parameters(("hopper", "sm_90"), ("blackwell", "sm_100"))
    def test_every_product_of_training_has_one_that_works(self, name, arch):
        backend, device = load_backend(name), Device("cuda", arch, 132)
        kinds = [(None, None), ("fp8_1x128", "fp8_128x128"), (None, "mxfp4")]
        products = [backward_product(), {"gating": "halves", "results": first_product(F32, "fp8_1x128")}]
        for (of_x, of_w), options, rows in itertools.product(kinds, products, (24, 65536)):
            arrays = stored(of_x, 512, 2048), stored(of_w, 8, 1536, 2048), shaped(8, dtype=np.int32), shaped(rows)
            problems = []

            def describe(x, w, sizes, rows, options=options, problems=problems):
                problems.append(described(x, w, pg.Groups(sizes, None, None, None), rows, **options)[0])

            jax.eval_shape(describe, *arrays)
            [problem] = problems
            self.assertIsNone(backend.why_not_extended(problem, device))
            self.assertIsNone(backend.config_fault(problem, backend.default_config(problem, device), device), problem)
