"""Times `pg.moe` beside PyTorch and vLLM, where those are installed, and reads its memory.

python -m benchmarks.moe [models] [others] [few] [training]
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks import block_peers, peers
from benchmarks.blocks import Block, Inputs, in_float32, make_inputs, ours
from benchmarks.results import Result, report
from pallas_gemm._core.table import format_table
from pallas_gemm.cli import _cases, _timing
from pallas_gemm.cli._measure import OURS, Contestant, with_progress

_FP8: dict[str, Any] = {"w_format": "fp8_128x128", "x_format": "fp8_1x128"}
MODELS = (
    Block(128, 8, 4096, 2048, 768),
    Block(128, 8, 32, 2048, 768),
    Block(8, 2, 4096, 4096, 14336),
    Block(128, 8, 4096, 2048, 768, **_FP8),
    Block(32, 8, 2048, 7168, 2048, **_FP8),
)
OTHERS = (
    Block(128, 8, 40960, 2048, 768),
    Block(64, 6, 300, 2048, 1408),
    Block(512, 10, 2000, 2048, 512),
    Block(32, 4, 16, 2880, 2880, w_format="mxfp4"),
)
FEW = (
    *(Block(128, 8, tokens, 2048, 768) for tokens in (1, 4)),
    Block(512, 10, 1, 2048, 512),
    Block(8, 2, 1, 4096, 14336),
    *(Block(128, 8, tokens, 2048, 768, **_FP8) for tokens in (8, 16)),
    Block(64, 8, 1, 7168, 2048, **_FP8),
    Block(32, 4, 1, 2880, 2880, w_format="mxfp4"),
    Block(128, 8, 1, 2048, 768, w_format="int4_1x128"),
)
TRAINING = (
    Block(128, 8, 16384, 2048, 768, backward=True),
    Block(128, 8, 24576, 1536, 256, backward=True),
    Block(8, 2, 8192, 4096, 14336, backward=True),
    *(Block(32, 8, 8192, 7168, 2048, backward=True, recipe=recipe) for recipe in (None, "fp8")),
)

# Rounding the hidden rows to FP8 magnifies the last bit of the first product, and a peer in bfloat16 leaves it out.
_FP8_ERROR_LIMITS = 0.03, 0.1
_RECIPE_ERROR_LIMITS = 0.12, _cases.ERROR_LIMIT  # The answer rounds nothing, and three products in a row use FP8.


class Outcome(NamedTuple):
    result: Result
    megabytes: dict[str, float]  # Temporary ones, or in training those that are kept between the passes.


def _forward(block: Block, inputs: Inputs, ids: jax.Array) -> tuple[Contestant, int]:
    compiled = jax.jit(functools.partial(ours, block)).lower(inputs, ids).compile()
    analysis: Any = compiled.memory_analysis()
    return Contestant(lambda: compiled(inputs, ids).block_until_ready()), analysis.temp_size_in_bytes


def _training(block: Block, inputs: Inputs, ids: jax.Array) -> tuple[Contestant, int]:
    """The passes are two programs, since a model's other layers lie between them. The cotangent is `x`."""
    function = jax.jit(functools.partial(ours, block))

    def forward() -> Callable[[jax.Array], Any]:
        return jax.vjp(lambda inputs: function(inputs, ids), inputs)[1]

    def sizes_by_address(tree: Any) -> dict[int, int]:
        return {leaf.unsafe_buffer_pointer(): leaf.nbytes for leaf in jax.tree.leaves(tree)}

    arguments = sizes_by_address((inputs, ids))
    kept = sum(size for address, size in sizes_by_address(forward()).items() if address not in arguments)
    return Contestant(lambda: jax.block_until_ready(forward()(inputs.x))[0].x), kept


def _answer(block: Block, inputs: Inputs, ids: jax.Array) -> jax.Array:
    """Of a training step it is the gradient of `x`, which goes through both products."""
    if not block.backward:
        return in_float32(block, inputs, ids)
    x = inputs.x.astype("float32")
    return jax.vjp(lambda x: in_float32(block, inputs._replace(x=x), ids), x)[1](x)[0]


def measure(block: Block) -> Outcome:
    inputs, ids = make_inputs(block)
    contestant, memory = (_training if block.backward else _forward)(block, inputs, ids)
    contestants, megabytes = {OURS: contestant}, {OURS: memory / 1e6}
    for library, build in (("PyTorch", block_peers.pytorch), ("vLLM", block_peers.vllm)):
        if peer := peers.entered(library, build, block, inputs, ids):
            contestants[library] = peer
    if block.backward and "PyTorch" in contestants:
        megabytes["PyTorch"] = block_peers.kept_by_pytorch(block, inputs, ids) / 1e6
    answer = _cases._quickly_compiled(functools.partial(_answer, block))(inputs, ids)
    errors = {name: _cases.error(each.to_jax(each.call()), answer) for name, each in contestants.items()}
    times = _timing.microseconds({name: each.call for name, each in contestants.items()})
    limits = _RECIPE_ERROR_LIMITS if block.recipe else _FP8_ERROR_LIMITS if block.x_format else (_cases.ERROR_LIMIT,)
    return Outcome(Result.checked(block.family, block.shape, times, errors, *limits), megabytes)


def _memory_table(outcomes: list[Outcome], is_training: bool) -> str:
    rows = [
        [result.family, result.shape, ", ".join(f"{name} {size:.1f}" for name, size in megabytes.items())]
        for result, megabytes in outcomes
    ]
    return format_table(["Family", "Shape", "MB kept between the passes" if is_training else "Temporary MB"], rows)


def main() -> int:
    suites = {"models": MODELS, "others": OTHERS, "few": FEW, "training": TRAINING}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=list(suites), help="default: all")
    arguments = parser.parse_args()
    if not _timing.on_gpu():
        parser.error("this needs a GPU")
    is_right = True
    for name in arguments.suites or suites:
        outcomes = [measure(block) for block in with_progress(suites[name])]
        print(report([each.result for each in outcomes]), _memory_table(outcomes, name == "training"), sep="\n")
        is_right &= all(each.result.is_right for each in outcomes)
    print(peers.title())
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
