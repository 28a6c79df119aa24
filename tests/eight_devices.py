"""What the tests on 8 simulated devices share. Those need a process of their own."""

import re

import jax
import numpy as np
from jax.sharding import AxisType

HAS_DEVICES = (jax.config.jax_platforms, jax.config.jax_num_cpu_devices) == ("cpu", 8)
AXIS_TYPES = {
    "auto": (AxisType.Auto,) * 2,
    "explicit": (AxisType.Explicit,) * 2,
    "mixed": (AxisType.Explicit, AxisType.Auto),
}
MOVES = {"all-gather", "all-to-all", "collective-permute"}


def mesh_of(kind, shape=(2, 4)):
    return jax.make_mesh(shape, ("a", "b"), AXIS_TYPES[kind], devices=jax.devices()[: np.prod(shape)])


def placed(mesh, tree, specs):
    return jax.tree.map(lambda spec, part: jax.device_put(part, jax.NamedSharding(mesh, spec)), specs, tree)


def collectives(compiled):
    """Each one's name, and the shape of each of its results."""
    names = "|".join((*MOVES, "all-reduce", "reduce-scatter"))
    return [
        (name, tuple(map(int, re.findall(r"\d+", shape))))
        for types, name in re.findall(rf" = (.*) ({names})(?:-start)?\(", compiled.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", types)
    ]


def run(function, *args):
    """The result, and the names of the collectives that it took."""
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), {name for name, _ in collectives(compiled)}
