import dataclasses
from typing import ClassVar


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The base of all configs."""

    backend: ClassVar[str]
