"""What dispatch knows about the device, real or simulated."""

import dataclasses
import functools
import re
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str  # As JAX names it when lowering: "cpu", "cuda", "rocm" or "tpu".
    arch: str  # Such as "sm_90" or "gfx942"; the platform where there is no finer name.
    cores: int = 1
    simulated: bool = False
    name: str = ""  # Such as "NVIDIA H200".

    @property
    def capability(self) -> int:
        """90 for "sm_90", and 0 where it is not known to be an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_")) if self.arch.startswith("sm_") else 0

    @property
    def has_tensor_memory(self) -> bool:
        return self.capability in (100, 103)

    @property
    def shared_bytes(self) -> int:
        """What one block may have, on an AMD GPU or an NVIDIA GPU from SM80 on."""
        if self.platform == "rocm":
            return {"gfx950": 160, "gfx1250": 320}.get(self.arch, 64) * 1024
        if self.capability in (80, 87):
            return 163 * 1024
        return (99 if self.capability in (86, 88, 89) or self.capability >= 120 else 227) * 1024

    @property
    def warp_threads(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32


SIMULATED_DEVICES = {
    "sm_80": Device("cuda", "sm_80", cores=108, simulated=True),  # A100
    "sm_89": Device("cuda", "sm_89", cores=142, simulated=True),  # L40
    "sm_90": Device("cuda", "sm_90", cores=132, simulated=True),  # H100
    "sm_100": Device("cuda", "sm_100", cores=148, simulated=True),  # B200
    "sm_120": Device("cuda", "sm_120", cores=188, simulated=True),  # RTX PRO 6000
    "gfx942": Device("rocm", "gfx942", cores=304, simulated=True),  # MI300X
    "gfx950": Device("rocm", "gfx950", cores=256, simulated=True),  # MI355X
}

# A user context is part of jit's cache key, so one function can run inside and outside a simulation.
simulated_arch = jax.make_user_context(None)


@functools.cache
def describe(device: Any) -> Device:
    """Other makers' GPUs have a `compute_capability` too, which does not mean what NVIDIA's does."""
    capability, name = str(getattr(device, "compute_capability", "")), device.device_kind
    runtime = str(getattr(getattr(device, "client", None), "platform_version", "")).lower()
    if capability.startswith("gfx"):
        return Device("rocm", capability.split(":")[0], device.core_count, name=name)
    is_cuda = device.platform in ("gpu", "cuda") and not re.search("oneapi|sycl|rocm", runtime)
    if is_cuda and (version := re.fullmatch(r"(\d+)\.(\d)[a-z]?", capability)):
        return Device("cuda", f"sm_{version[1]}{version[2]}", device.core_count, name=name)
    return Device(device.platform, device.platform, name=name)


def current_device() -> Device:
    """The device that a computation traced now is meant for."""
    if simulated_arch.value is not None:
        return SIMULATED_DEVICES[simulated_arch.value]
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    return describe(default)
