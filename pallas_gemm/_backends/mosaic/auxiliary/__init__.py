"""The kernels that are not GEMMs: quantizing, routing and adding up."""

from collections.abc import Callable

import jax

from pallas_gemm._backends.mosaic.ops import launch
from pallas_gemm._compat.mosaic_lowering import native
from pallas_gemm._core import Ref


def launch_ptx(
    emit: Callable[..., None],
    name: str,
    inputs: list[jax.Array],
    out: list[jax.ShapeDtypeStruct],
    scratch: list[Ref],
    ctas: int,
    warpgroups: int,
) -> list[jax.Array]:
    """Runs a kernel that is all PTX, and so has no twin: `emit(lowering, *inputs, *out, *scratch, cta)`."""

    def body(inputs: list[Ref], out: list[Ref], scratch: list[Ref]) -> None:
        native(emit, *inputs, *out, *scratch, jax.lax.axis_index(launch.CLUSTER_AXIS), writes=(*out, *scratch))

    return launch.launch(
        body,
        inputs,
        out=out,
        scratch=lambda: scratch,
        clusters=ctas,
        cluster_size=1,
        threads=warpgroups,
        name=f"pallas_gemm_{name}",
        simulated=False,
    )
