"""Programmatic dependent launch: a kernel starts while the one before it on the stream is finishing.

The interpreter runs one kernel at a time, so there these do nothing.
"""

import dataclasses

from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_gemm._backends.mosaic.ops.launch import interpreting
from pallas_gemm._compat import mosaic_lowering


@dataclasses.dataclass(frozen=True)
class DependentLaunch:
    level: str

    def start(self) -> None:
        """Every thread calls this before it reads or writes global memory."""
        if self.level == "off" or interpreting():
            return
        if self.level == "release_at_end_without_waiting":
            mosaic_lowering.allow_early_launch()
        else:
            plgpu.griddepcontrol_wait()
        # After the wait, so that the next kernel can overlap this one but never the one before.
        if self.level == "release_at_start":
            plgpu.griddepcontrol_launch_dependents()

    def end(self) -> None:
        """Every thread calls this when its mainloop is over."""
        if self.level.startswith("release_at_end") and not interpreting():
            plgpu.griddepcontrol_launch_dependents()
