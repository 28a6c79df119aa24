"""Checks of sharded layers, which need four devices: `python -m tests.nn_processes NAME AXIS_TYPE FOLDER`."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P

from pallas_gemm import nn
from tests.checkpoint_files import module, write_file
from tests.model_folders import LAYER, H, Model
from tests.moe_oracle import assert_near

X = np.random.default_rng(1).standard_normal((4, H), np.float32)
NORMAL = nnx.initializers.normal(0.3)
call = jax.jit(lambda layer, *args: layer(*args))


@jax.jit
def with_gradients(layer, *args):
    return nnx.value_and_grad(lambda layer: jnp.sin(layer(*args)).sum())(layer)


def shard_shape(variable):
    leaf = jax.tree.leaves(variable)[0]
    return leaf.sharding.shard_shape(leaf.shape)


def by_expert(layer, specs):
    def on_own_experts(state, x):
        return nnx.merge(nnx.graphdef(layer), state)(x, expert_axis="a")

    return jax.jit(jax.shard_map(on_own_experts, in_specs=(specs, P()), out_specs=P()))(nnx.state(layer), X)


def partitioned_experts(mesh, _):
    def build(init):
        options = {"use_bias": True, "shared_features": 8, "num_groups": 2, "top_groups": 1, "weight_inputs": True}
        return nn.MoE(H, 8, 4, 2, kernel_init=init, **options, rngs=nnx.Rngs(0))

    plain = build(NORMAL)
    expected = with_gradients(plain, X)
    for names, shard in ((("a",), (2, H, 16)), ((None, "b"), (4, H, 8)), (("a", "b", None), (2, H // 2, 16))):
        with jax.set_mesh(mesh):
            layer = build(nnx.with_partitioning(NORMAL, names))
            assert shard_shape(layer.w_in) == shard and shard_shape(layer.bias_in) == shard[::2]
            assert shard_shape(layer.shared.w_in) == shard[1:] and shard_shape(layer.router.kernel) == (H, 4)
            assert_near(with_gradients(layer, X), expected)
            if names == ("a",):
                assert_near(by_expert(layer, nnx.get_partition_spec(nnx.state(layer))), call(layer, X))


def partitioned_adapters(mesh, _):
    def build(a_init, b_init):
        options = {"scale": [1, 2, 3, 4], "a_initializer": a_init, "b_initializer": b_init}
        return nn.MultiLoRA(H, 4, (8, 8), 4, **options, rngs=nnx.Rngs(0))

    ids = np.array([3, -1, 0, 3])
    expected = with_gradients(build(NORMAL, NORMAL), X, ids)
    for names, shard in (((("b", None), (None, "b")), (4, 4, 8)), ((("a", None, None),) * 2, (2, 4, 16))):
        with jax.set_mesh(mesh):
            layer = build(*(nnx.with_partitioning(NORMAL, each) for each in names))
            assert shard_shape(layer.lora_b) == shard
            assert_near(with_gradients(layer, X, ids), expected)


def adapters_by_column(mesh, _):
    """Inside `shard_map`, few rows are not sorted."""
    base = nn.Linear(H, 16, use_bias=False, rngs=nnx.Rngs(0))
    layer = nn.MultiLoRA(H, 4, 16, 4, base_module=base, b_initializer=NORMAL, rngs=nnx.Rngs(0))
    specs = jax.tree.map(lambda leaf: P(*[None] * (leaf.ndim - 1), "b" if leaf.shape[-1] == 16 else None), layer)
    ids = np.array([3, -1, 0, 3])
    expected = with_gradients(layer, X, ids)
    with jax.set_mesh(mesh):
        sharded = jax.shard_map(nn.MultiLoRA.__call__, in_specs=(specs, P("a"), P("a")), out_specs=P("a", "b"))
        arguments = jax.device_put((layer, X, ids), (specs, P("a"), P("a")))
        assert_near(jax.jit(jax.value_and_grad(lambda *args: jnp.sin(sharded(*args)).sum()))(*arguments), expected)


def loaded(mesh, folder):
    for family, layout in (("deepseek_v3", None), ("gpt_oss", None), ("gpt_oss", "gpt-oss")):
        model = Model(family, layout)
        layer = nn.MoE.from_checkpoint(model.save(folder), LAYER, sharding=jax.NamedSharding(mesh, P("a")))
        for leaf in jax.tree.leaves(layer):
            assert len(leaf.sharding.device_set) == 4
        for variable in filter(lambda each: each is not None, (layer.w_in, layer.w_out, layer.bias_in)):
            assert shard_shape(variable)[0] == 4
        with jax.set_mesh(mesh):
            assert_near(call(layer, X), model(X))
            assert_near(by_expert(layer, jax.tree.map(lambda leaf: leaf.sharding.spec, nnx.state(layer))), model(X))
    for layout, shard in (("plain", (H, 4)), ("quark", (4, H // 2))):
        tensors, weight = module(np.random.default_rng(0), layout, "m", (8, H))
        with jax.set_mesh(mesh):
            path = write_file(folder, tensors | {"m.bias": X[0, :8]})
            layer = nn.Linear.from_checkpoint(path, "m", sharding=P("a"))
            assert (shard_shape(layer.kernel), shard_shape(layer.bias)) == (shard, (4,))
            assert_near(call(layer, X), X @ weight.T + X[0, :8])


if __name__ == "__main__":
    name, kind, folder = sys.argv[1:]
    check = {each.__name__: each for each in (partitioned_experts, partitioned_adapters, adapters_by_column, loaded)}[
        name
    ]
    check(jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType[kind],) * 2), pathlib.Path(folder))
