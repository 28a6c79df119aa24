"""Seeded draws of shapes, groups, formats, epilogues and configs, each with its answer from the oracle."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_gemm as pg
from pallas_gemm import _dispatch
from pallas_gemm._api.explain import launches_in
from pallas_gemm._core.device import current_device
from tests import oracle
from tests.contract.test_quantized import BLOCKWISE, E4M3
from tests.quantized_oracle import KINDS, fitting_k

_PLAIN_PAIRS = [("bfloat16",) * 2, ("float16",) * 2]
PAIRS = [
    *_PLAIN_PAIRS * 3,
    ("float32", "float32"),
    (E4M3, E4M3),
    BLOCKWISE,
    BLOCKWISE,
    *(("bfloat16", format) for format in ("mxfp4", "mxfp8", "nvfp4", "fp8_128x128")),
    *((format, format) for format in ("mxfp4", "mxfp8", "nvfp4")),
]
PAIRS_WITHOUT_FFI = [
    *(("bfloat16", kind) for kind in KINDS if kind.startswith("int") or kind == "fp8_1xK"),
    *((x, w) for x in ("fp8_1x128", "fp8_1xK") for w in ("fp8_1x128", "fp8_1xK")),
    ("int8_1xK", "int4_1x32+zeros"),
]
EPILOGUES = {  # The argument for a residual, and the same in NumPy.
    "none": (lambda _: None, lambda acc, _: acc),
    "relu": (lambda _: jax.nn.relu, lambda acc, _: np.maximum(acc, 0)),
    "residual": (lambda added: pg.Epilogue(lambda acc, added: acc + added, added), lambda acc, added: acc + added),
    "halves": (
        lambda _: pg.Epilogue(lambda gate, up: gate - 2 * up, gated="halves"),
        lambda acc, _: np.hsplit(acc, 2)[0] - 2 * np.hsplit(acc, 2)[1],
    ),
    "interleaved": (
        lambda _: pg.Epilogue(lambda gate, up: gate - 2 * up, gated="interleaved"),
        lambda acc, _: acc[:, ::2] - 2 * acc[:, 1::2],
    ),
}


def size(rng, most):
    """Often next to a multiple of a tile's size."""
    near_an_edge = rng.choice([8, 16, 64, 128]) * rng.integers(1, 4) + rng.integers(-1, 2)
    return int(min(near_an_edge if rng.random() < 0.5 else np.exp(rng.uniform(0, np.log(most))), most))


def group_pattern(rng, m, count, experts):
    """Offsets, ids and the active count: even, lopsided or mostly empty groups, and sometimes rubbish."""
    shares = rng.dirichlet(np.full(count + 2, rng.choice([0.03, 0.3, 10])))
    offsets = np.cumsum(rng.multinomial(m, shares))[:-1]
    ids = rng.integers(0, rng.integers(1, experts + 1), count)
    for values in (offsets, ids):
        spoiled = rng.random(len(values)) < rng.choice([0, 0, 0.05, 0.3])
        values[spoiled] = rng.choice([-(2**31), -1, 0, experts, m - 1, m + 1, 2**31 - 1], spoiled.sum())
    active = count if rng.random() < 0.7 else rng.integers(-1, count + 2)
    return np.int32(offsets), np.int32(ids), np.int32(active)


@dataclasses.dataclass(frozen=True)
class Draw:
    kinds: tuple
    m: int
    n: int
    k: int
    groups: int  # 0 for a dense product.
    epilogue: str
    has_bias: bool
    transpose_rhs: bool
    transpose_out: bool

    @classmethod
    def of(cls, rng, most, backend):
        is_skinny = backend == "skinny"
        pairs = _PLAIN_PAIRS if is_skinny else PAIRS if backend == "ffi" else PAIRS + PAIRS_WITHOUT_FFI
        kinds, epilogue = pairs[rng.integers(len(pairs))], str(rng.choice(list(EPILOGUES)))
        is_plain = "float" in kinds[1]
        return cls(
            kinds,
            m=size(rng, most),
            n=size(rng, most) * (2 if epilogue in ("halves", "interleaved") else 1),
            k=fitting_k(size(rng, most), *kinds),
            groups=0 if is_skinny or rng.random() < 0.3 else size(rng, 40),
            epilogue=epilogue,
            has_bias=rng.random() < 0.5,
            transpose_rhs=not is_plain or rng.random() < 0.5,
            transpose_out=rng.random() < 0.25,
        )

    def product(self, x, w, pattern, bias, added, **options):
        options |= {"transpose_rhs": self.transpose_rhs, "transpose_out": self.transpose_out}
        options |= {"bias": bias, "epilogue": EPILOGUES[self.epilogue][0](added)}
        if not self.groups:
            return pg.matmul(x, w[0], **options)
        return pg.grouped_matmul(x, w, pg.Groups.from_offsets(*pattern), fill=3, **options)

    def answer(self, x, w, pattern, bias, added):
        """`x` and `w` are numbers, and `w` is `[E, K, N]`."""
        offsets, ids, active = pattern if self.groups else ([0, self.m], [0], 1)
        owner = oracle.row_experts(self.m, len(w), offsets=offsets, ids=ids, active=active)
        acc = oracle.grouped(x, w, owner) + (oracle.wide(bias) if self.has_bias else 0)
        result = oracle.filled(EPILOGUES[self.epilogue][1](acc, oracle.wide(added)), owner, 3)
        return result.T if self.transpose_out else result


def some_config(rng, backend, product, *args):
    [launch] = launches_in(jax.make_jaxpr(functools.partial(product, backend=backend))(*args).jaxpr)
    configs = [
        launch.choice.config,
        *_dispatch.load_backend(backend).candidate_configs(launch.problem, current_device()),
    ]
    return configs[rng.integers(len(configs))]
