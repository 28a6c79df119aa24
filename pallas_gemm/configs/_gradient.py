import dataclasses

from pallas_gemm.configs._base import Config

MOST_SPLITS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientConfig(Config):
    """As a product's `config`, it says how the gradient of the weights runs. A field that is None follows the rules.

    Attributes:
      kernel: A backend's config. Its `tile_m` runs along the rows of one expert's matrix as it is stored, and its
        `tile_n` along the columns.
      splits: The rows of all experts are cut into so many equal shares, and no block sums more than one. Partial
        sums pass through memory in float32, and are added in a fixed order.
      forward: The config of the product itself.
    """

    kernel: Config | None = None
    splits: int | None = None
    forward: Config | None = None

    def __post_init__(self) -> None:
        for field in ("kernel", "forward"):
            config = getattr(self, field)
            if config is not None and (not isinstance(config, Config) or type(config) in (Config, GradientConfig)):
                raise TypeError(f"{field}: got {config!r}, expected None or a backend's config")
        if self.splits is not None and not (type(self.splits) is int and 0 < self.splits <= MOST_SPLITS):
            raise ValueError(f"splits: got {self.splits!r}, expected None, or 1 to {MOST_SPLITS}")

    @property
    def backend(self) -> str | None:  # type: ignore[override]
        """The one that it names for the product."""
        config = self.forward or self.kernel
        return config.backend if config else None
