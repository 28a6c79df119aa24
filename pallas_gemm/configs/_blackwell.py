import dataclasses
from typing import ClassVar

from pallas_gemm.configs._base import Config


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlackwellConfig(Config):
    backend: ClassVar[str] = "blackwell"
