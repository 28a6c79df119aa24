"""The CUDA kernels on random problems and configs: on an NVIDIA GPU, and elsewhere in ffi_emulator.cc."""

import contextlib
import functools
import pathlib
import subprocess
import tempfile
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from pallas_gemm._backends.ffi import build_for
from pallas_gemm._backends.native import compilers, library
from pallas_gemm.configs import FfiConfig
from tests import oracle
from tests.contract import test_dense, test_epilogue, test_grouped, test_quantized
from tests.contract.test_large import ONE_AT_A_TIME, _zeros_around
from tests.harness import BF16, F16, F32, ON_GPU, ProductTest
from tests.oracle import wide


@functools.cache
def _emulator():
    source = pathlib.Path(__file__).with_name("ffi_emulator.cc")
    checks = ["-O0", "-fno-strict-aliasing", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    [[*command, _]] = compilers.commands(build_for("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        built = pathlib.Path(folder, "emulator.so")
        subprocess.run([*command, *checks, f"-I{compilers.SOURCES}", source, "-o", built], check=True)
        opened = library._opened(built)
    return library._registered("emulator", opened, "cpu"), opened.count_strip_launches


def _lora(acc, scale, base):
    return base + scale * acc


@pytest.mark.xdist_group("ffi kernel")
class OnKernel:
    backend = "ffi"
    __test__ = True

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        if not ON_GPU:
            jax.clear_caches()  # They may hold programs that call the CPU handler.
            cls.addClassCleanup(jax.clear_caches)
            cls.enterClassContext(mock.patch.object(library, "load", return_value=_emulator()[0]))


class RandomTest(OnKernel, ProductTest):
    @contextlib.contextmanager
    def on_strips(self, expected=True):
        """Only the emulator can tell which kernel ran."""
        launches = (lambda: 0) if ON_GPU else _emulator()[1]
        before = launches()
        yield
        self.assertTrue(ON_GPU or (launches() > before) == expected)

    @parameterized.parameters(*range(96 if ON_GPU else 24))
    def test_strips(self, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        k, dtype, transpose_rhs = 1 + seed % 8, (BF16, F16, F32)[seed % 3], pick(False, True)
        m, n, count = int(rng.integers(1, 150)), pick(8, 64, 256, 328), pick(1, 5, 40)
        splits = tuple(sorted(8 * rng.integers(0, n // 8 + 1, pick(0, 2))))
        offsets, ids = np.sort(rng.integers(0, m + 1, count + 1)), rng.integers(-1, 3, count)
        owner = oracle.row_experts(m, 3, offsets=offsets, ids=ids)
        x, w = self.random(m, len(splits) + 1, k, dtype=dtype), self.random(3, k, n, dtype=dtype)
        bias, scales = pick(None, self.random(3, n, dtype=pick(BF16, F32))), self.random(3, dtype=pick(BF16, F32))
        base = self.random(pick(m, m, 1), n, dtype=dtype)
        fill = pick(2.5, self.random(m, n, dtype=dtype), self.random(m, n, dtype=F32))
        acc = oracle.grouped(x, w, owner, splits) + (0 if bias is None else wide(bias)[owner])
        epilogue, expected = pick(
            (None, acc),
            (lambda acc: acc * 0.75, acc * 0.75),
            (pg.Epilogue(jnp.add, base), acc + wide(base)),
            (pg.Epilogue(_lora, scales[0], base), _lora(acc, wide(scales[0]), wide(base))),
            (pg.Epilogue(_lora, pg.per_expert(scales), base), _lora(acc, wide(scales)[owner, None], wide(base))),
        )
        config = pick(None, FfiConfig(tile_m=pick(3, 16, 50, 128), warps=pick(1, 2, 3)))
        with self.on_strips():
            result = self.grouped_matmul(
                x if splits else x[:, 0],
                w.mT if transpose_rhs else w,
                pg.Groups.from_offsets(offsets, ids),
                **{"bias": bias, "epilogue": epilogue, "fill": fill, "plane_splits": splits},
                **{"transpose_rhs": transpose_rhs, "config": config},
            )
            self.assert_close(result, oracle.filled(expected, owner, fill), dtype)

    @parameterized.parameters(
        ((2, 1, 1), (2, 21, 40), BF16, True),
        ((21, 1), (2, 21, 40), BF16, False),
        ((40,), (2, 21, 40), BF16, False),
        ((), (2, 21, 1), BF16, False),
        ((), (21, 40), F32, False),
    )
    def test_batch_with_operands_of_every_shape(self, scale_shape, base_shape, base_dtype, on_strips):
        x, w = self.random(2, 21, 5), self.random(2, 5, 40)
        scale, base = self.random(*scale_shape or (1,)), self.random(*base_shape, dtype=base_dtype)
        with self.on_strips(on_strips):
            result = self.matmul(x, w, epilogue=pg.Epilogue(_lora, scale, base))
            self.assert_close(result, _lora(oracle.dense(x, w), wide(scale), wide(base)))

    @parameterized.parameters(*range(120 if ON_GPU else 24))
    def test_grouped(self, seed):
        rng = np.random.default_rng(seed)

        def pick(*choices):
            return choices[rng.integers(len(choices))]

        m, n, k = int(rng.integers(1, 150)), pick(1, 37, 64, 136, 263), pick(1, 4, 7, 9, 36, 70)
        config = FfiConfig(tile_m=pick(3, 16, 50, 128), tile_k=pick(5, 16, 20), warps=pick(1, 2, 3))
        transpose_rhs, transpose_out, has_epilogue = pick(False, True), pick(False, False, True), pick(False, True)
        splits = tuple(sorted(rng.integers(0, n + 1, pick(0, 0, 2))))
        dtype, out_dtype, count = pick(BF16, F16, F32), pick(BF16, F16, F32), pick(1, 5, 31, 32, 70)
        offsets, ids = np.sort(rng.integers(0, m + 1, count + 1)), rng.integers(-1, 3, count)
        if pick(False, True):
            offsets -= offsets[0]
            groups = pg.Groups.from_sizes(np.diff(offsets), ids)
        else:
            groups = pg.Groups.from_offsets(offsets, ids)
        x, w = self.random(m, len(splits) + 1, k, dtype=dtype), self.random(3, k, n, dtype=dtype)
        bias, base = self.random(3, n, dtype=dtype), self.random(m, n, dtype=pick(BF16, F16, F32))
        scale = self.random(*pick((m, 1), (1, n)), dtype=F32)
        result = self.grouped_matmul(
            x if splits else x[:, 0],
            w.mT if transpose_rhs else w,
            groups,
            bias=bias,
            epilogue=pg.Epilogue(lambda acc, s, b: jnp.abs(acc) * s + acc + b, scale, base) if has_epilogue else None,
            fill=base.T if transpose_out else base,
            plane_splits=splits,
            out_dtype=out_dtype,
            transpose_rhs=transpose_rhs,
            transpose_out=transpose_out,
            config=config,
        )
        owner = oracle.row_experts(m, 3, offsets=offsets, ids=ids)
        acc = oracle.grouped(x, w, owner, splits) + wide(bias)[owner]
        expected = oracle.filled(np.abs(acc) * wide(scale) + acc + wide(base) if has_epilogue else acc, owner, base)
        self.assert_close(result.T if transpose_out else result, expected, out_dtype)

    @parameterized.product(
        [{"k": 7, "split": 64}, {"k": 7, "split": 61}, {"k": 50, "split": 61}], form=["sizes", "offsets"]
    )
    def test_hostile_groups(self, form, k, split):
        """Under compute-sanitizer, this also shows that no value makes the kernel leave its arrays."""
        m, n, count = 45, 136, 70
        x, w, bias, base = self.random(m, 2, k), self.random(3, k, n), self.random(3, n), self.random(m, n)

        @jax.jit
        def product(x, w, bias, base, *values):  # As arguments, each array has an allocation of its own.
            groups = pg.Groups.from_offsets(*values) if form == "offsets" else pg.Groups.from_sizes(*values[:2])
            options = {"bias": bias, "epilogue": pg.Epilogue(jnp.add, base), "fill": base, "plane_splits": (split,)}
            return self.grouped_matmul(x, w, groups, config=FfiConfig(tile_m=20, warps=1), **options)

        def spoiled(values, extremes):
            return np.where(self.rng.random(len(values)) < 0.03, self.rng.choice(extremes, len(values)), values)

        for _ in range(40 if ON_GPU else 6):
            sizes, active = self.rng.integers(-2, 5, count + 1), self.rng.choice([-(2**31), 33, 69, 2**31 - 1])
            ids = spoiled(self.rng.integers(-1, 4, count), [-(2**31), 2**31 - 1])
            if form == "sizes":
                given = {"sizes": spoiled(sizes[1:], [-1000, m + 1, 2**31 - 1])}
            else:
                given = {"offsets": spoiled(sizes.cumsum(), [-(2**31), m + 1, 2**31 - 1]), "active": active}
            owner = oracle.row_experts(m, 3, ids=ids, **given)
            expected = oracle.grouped(x, w, owner, (split,)) + wide(bias)[owner] + wide(base)
            result = product(x, w, bias, base, np.int32(given[form]), np.int32(ids), np.int32(active))
            self.assert_close(result, oracle.filled(expected, owner, base))

    @parameterized.parameters(7, 50)
    def test_epilogue_that_fills_shared_memory(self, k):
        def crowded(xp, gate, up):
            terms = [xp.abs(gate - index) + up for index in range(9)]
            total = sum(terms)
            return sum(xp.maximum(term, total / 8) for term in terms) + gate

        x, w = self.random(20, k), self.random(k, 48)
        result = self.matmul(x, w, epilogue=pg.Epilogue(functools.partial(crowded, jnp), gated="halves"))
        self.assert_close(result, crowded(np, *np.hsplit(oracle.dense(x, w), 2)))

    @parameterized.product(k=[7, 50], layout=["halves", "interleaved"])
    def test_gated_batch(self, k, layout):
        x, w, bias = self.random(2, 45, k), self.random(2, k, 272), self.random(272)
        acc = oracle.dense(x, w) + wide(bias)
        gate, up = np.split(acc, 2, axis=-1) if layout == "halves" else (acc[..., ::2], acc[..., 1::2])
        result = self.matmul(x, w, bias=bias, epilogue=pg.swiglu(layout), config=FfiConfig(tile_m=40, warps=2))
        self.assert_close(result, oracle.swiglu(gate, up))


@unittest.skipUnless(ON_GPU, "needs an NVIDIA GPU")
class OnGpuTest(ProductTest):
    backend = "ffi"

    @parameterized.parameters(False, True)  # One for each kernel.
    @ONE_AT_A_TIME
    def test_result_and_operand_past_2_to_the_32(self, transpose_out):
        m, n = 2**22 + 200, 1024
        last, w, base = self.random(100, 7), self.random(2, 7, n), self.random(100, n)
        x, added = (_zeros_around(part, (m, part.shape[1]), (m - 100, 0)) for part in (last, base))
        epilogue = pg.Epilogue(jnp.add, added)
        result = self.grouped_matmul(x, w, [m - 60, 60], epilogue=epilogue, transpose_out=transpose_out)
        tail = result[:, -100:].T if transpose_out else result[-100:]
        self.assert_close(tail, oracle.grouped(last, w, [0] * 40 + [1] * 60) + wide(base))

    @parameterized.parameters((1028, 2047), (300_000, 7))
    @ONE_AT_A_TIME
    def test_weights_past_2_to_the_32(self, experts, k):
        x, last = self.random(40, k), self.random(2, k, 2048)
        w = _zeros_around(last, (experts, k, 2048), (experts - 2, 0, 0))
        result = self.grouped_matmul(x, w, pg.Groups.from_sizes([23, 17], [experts - 1, experts - 2]))
        self.assert_close(result, oracle.grouped(x, last, [1] * 23 + [0] * 17))

    def test_replayed_from_a_cuda_graph(self):
        """An old jax shows the graph only in its profile, and a new one only in its dump."""
        is_old = jax.__version_info__ < (0, 12, 1)

        def twice(x, w, wide_w, sizes):
            return self.grouped_matmul(self.grouped_matmul(x, w, sizes, out_dtype=F32), wide_w, sizes)

        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        options = {"xla_gpu_enable_command_buffer": "CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
        product, w = jax.jit(twice, compiler_options=options | {"xla_dump_to": str(folder)}), self.random(2, 8, 8)
        with jax.profiler.trace(folder) if is_old else contextlib.nullcontext():
            for sizes in ([9, 31], [40, 0], [3, 4], [20, 20]):
                x, owner = self.random(40, 8), oracle.row_experts(40, 2, sizes=sizes)
                expected = oracle.grouped(oracle.grouped(x, w, owner), w, owner)
                self.assert_close(product(x, w, w.astype(F32), np.int32(sizes)), expected)
        if not is_old:
            [thunks] = folder.glob("*twice.thunk_sequence_after_thunk_passes.txt")
            self.assertRegex(thunks.read_text(), r"kCommandBuffer.*(\n +.*kCustomCall.*){2}")
            return
        [path] = folder.glob("**/*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
        events = [event for plane in planes for line in plane.lines for event in line.events]
        for kernel in ("tile_kernel", "strip_kernel"):
            self.assertTrue(any(dict(event.stats).get("cuda_graph_id") for event in events if kernel in event.name))


# On a GPU, test_ffi.py runs the contract on the kernel.
@pytest.mark.exhaustive
@unittest.skipIf(ON_GPU, "the kernel itself runs here")
class Emulated(OnKernel):
    __test__ = False


class EmulatedDenseTest(Emulated, test_dense.Dense):
    __test__ = True


class EmulatedGroupedTest(Emulated, test_grouped.Grouped):
    __test__ = True


class EmulatedEpilogueTest(Emulated, test_epilogue.Epilogue):
    __test__ = True


class EmulatedQuantizedTest(Emulated, test_quantized.Quantized):
    __test__ = True
