import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaConfig(Config):
    """A grouped product is a loop over blocks of `tile_m` rows. Dense products ignore it."""

    backend: ClassVar[str] = "xla"

    tile_m: int = 128
