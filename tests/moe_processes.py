"""Checks of sharded MoE blocks that need processes of their own: `python -m tests.moe_processes NAME [ARGUMENTS]`."""

import functools
import pathlib
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType

import pallas_gemm as pg
from pallas_gemm._checkpoint.tensors import Tensor
from tests.eight_devices import collectives
from tests.moe_oracle import assert_near, by_loops, densely, inputs, pulled_back

_AUTO, _EXPLICIT = AxisType.Auto, AxisType.Explicit
_KINDS = {"auto": (_AUTO, _AUTO), "explicit": (_EXPLICIT, _EXPLICIT), "mixed": (_EXPLICIT, _AUTO)}
SHARED = {"lead": (12,), "experts": 4}  # The block that two processes share.


def on_local_experts(axis, x, w_in, w_out, ids, weights, **options):
    return lax.psum(pg.moe(x, w_in, w_out, ids - lax.axis_index(axis) * len(w_in), weights, **options), axis)


def _check(kind, block, specs, args, reference=densely):
    """The result and the gradients are right, and shards are only ever summed."""
    mesh = jax.make_mesh((2, 4), ("a", "b"), _KINDS[kind])
    expected = jax.jit(functools.partial(pulled_back, reference))(args)
    with jax.set_mesh(mesh):
        args = jax.device_put(args, specs)
        compiled = jax.jit(functools.partial(pulled_back, block)).lower(args).compile()
        assert_near(compiled(args), expected)
    moves = re.findall(r".* (?:all-gather|all-to-all|collective-permute)(?:-start)?\(.*", compiled.as_text())
    assert not moves, moves


def tokens(kind):
    for lead, spec in (((16,), P(("a", "b"))), ((2, 8), P("a", "b"))):
        _check(kind, pg.moe, (spec, P(), P(), spec, spec), inputs(lead))


def tokens_and_width(kind):
    x, w_in, *rest = inputs((16,))
    specs = P("a"), (P(None, None, "b"),) * 2, P(None, "b"), P("a"), P("a")

    def joined(x, pair, *rest):
        return densely(x, jnp.concatenate(pair, axis=-1), *rest)

    _check(kind, pg.moe, specs, (x, tuple(np.split(w_in, 2, axis=-1)), *rest), joined)


def experts(kind):
    specs = P("a"), P("b"), P("b"), P("a"), P("a")
    block = jax.shard_map(functools.partial(on_local_experts, "b"), in_specs=specs, out_specs=P("a"))
    _check(kind, block, specs, inputs((10,), experts=8))


def quantized(kind):
    """With the layers, and with quantized weights and activations."""
    from flax import nnx

    from pallas_gemm import nn

    layer, x = nn.MoE(32, 32, 8, 2, activation_format="mxfp8", rngs=nnx.Rngs(0)), inputs((16,))[0]
    layer.quantize("nvfp4")
    adapters = nn.MultiLoRA(
        32, 4, (8, 8), 3, scale=[1, 2, 0.5], b_initializer=nnx.initializers.normal(), rngs=nnx.Rngs(0)
    )
    ids = np.arange(16) % 4 - 1
    specs = jax.tree.map(lambda leaf: P("b") if leaf.ndim == 3 else P(), layer)

    def with_gradient(function, x, *args):
        return jax.jit(jax.value_and_grad(lambda x, *args: jnp.sin(function(x, *args)).sum()))(x, *args)

    def plainly(x, layer, adapters):
        return adapters(layer(x), ids)

    def by_expert(x, layer, adapters):
        sharded = jax.shard_map(lambda x, own: own(x, expert_axis="b"), in_specs=(P("a"), specs), out_specs=P("a"))
        return adapters(sharded(x, layer), ids)

    expected = with_gradient(plainly, x, layer, adapters)
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), _KINDS[kind])):
        x, adapters = jax.device_put((x, adapters), (P("a"), P()))
        assert_near(with_gradient(plainly, x, jax.device_put(layer, P()), adapters), expected)
        assert_near(with_gradient(by_expert, x, jax.device_put(layer, specs), adapters), expected)


def all_to_all(kind):
    """The manual's example of expert parallelism, with tokens and experts on all devices."""
    manual = (pathlib.Path(__file__).parents[1] / "docs/transformations.md").read_text()
    [example] = (block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "all_to_all" in block)
    exec(example, names := {"jax": jax, "jnp": jnp, "pg": pg})
    args = inputs((16,), experts=8)
    expected = jax.device_get(jax.jit(functools.partial(pulled_back, densely))(args))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("experts",), _KINDS[kind][:1])):
        args = jax.device_put(args, P("experts"))
        compiled = jax.jit(functools.partial(pulled_back, names["expert_parallel"])).lower(args).compile()
        actual = compiled(args)
    assert {name for name, _ in collectives(compiled)} == {"all-to-all"}
    for array, whole in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        shards = array.addressable_shards
        assert {len(shard.data) for shard in shards} == {len(whole) // jax.device_count()}
        assert_near(np.stack([shard.data for shard in shards]), np.stack([whole[shard.index] for shard in shards]))


def one_of_two(folder, address, rank):
    """Loads half of the experts from `folder`, and prints the tensors that it read. Then exchanges tokens."""
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    mesh = jax.make_mesh((2,), ("experts",))
    by_expert = jax.NamedSharding(mesh, P("experts"))
    with mock.patch.object(Tensor, "_fill", autospec=True, side_effect=Tensor._fill) as fill:
        w_in = pg.load_weight(folder, ["e.{}.gate", "e.{}.up"], sharding=by_expert)
        w_out = pg.load_weight(folder, "e.{}.down", sharding=by_expert)
    x, *whole, ids, weights = inputs(**SHARED)
    block = functools.partial(on_local_experts, "experts", transpose_rhs=True)
    specs = P(), by_expert.spec, by_expert.spec, P(), P()
    with jax.set_mesh(mesh):
        result = jax.jit(jax.shard_map(block, in_specs=specs, out_specs=P()))(x, w_in, w_out, ids, weights)
    assert_near(result, by_loops(x, *whole, ids, weights))
    print("read", *sorted({call.args[0].name for call in fill.call_args_list}))
    all_to_all("explicit")
    print("exchanged among", jax.process_count())
    jax.distributed.shutdown()


if __name__ == "__main__":
    checks = tokens, tokens_and_width, experts, quantized, all_to_all, one_of_two
    {check.__name__: check for check in checks}[sys.argv[1]](*sys.argv[2:])
