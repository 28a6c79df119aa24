"""What a run has measured, and the ratios that follow from it."""

import dataclasses
import statistics
import sys
from collections.abc import Mapping, Sequence

from pallas_gemm._core.table import format_table
from pallas_gemm.cli._measure import OURS

HEADER = ["Family", "Shape", "Ours", "Fastest other", "Ratio"]


@dataclasses.dataclass(frozen=True)
class Result:
    family: str
    shape: str
    microseconds: dict[str, float]  # Of the contestants that ran, and were right.

    @classmethod
    def checked(
        cls,
        family: str,
        shape: str,
        times: Mapping[str, float],
        errors: Mapping[str, float],
        limit: float,
        peer_limit: float | None = None,
    ) -> "Result":
        """A wrong contestant is reported, and loses its time."""
        right = {}
        for name, time in times.items():
            if errors[name] <= (limit if name == OURS else peer_limit or limit):
                right[name] = round(time, 1)
            else:
                print(f"wrong result: {name} is off by {errors[name]:.1e} on {family} {shape}", file=sys.stderr)
        return cls(family, shape, right)

    @property
    def is_right(self) -> bool:
        return OURS in self.microseconds

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.microseconds if name != OURS]
        return min(peers, key=self.microseconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours, or None unless both were measured."""
        if self.fastest_peer is None or not self.is_right:
            return None
        return self.microseconds[self.fastest_peer] / self.microseconds[OURS]

    def cells(self) -> list[str]:
        """Its row under `HEADER`."""
        ours = f"{self.microseconds[OURS]:g}" if self.is_right else "wrong"
        peer = f"{self.fastest_peer} {self.microseconds[self.fastest_peer]:g}" if self.fastest_peer else "none ran"
        return [self.family, self.shape, ours, peer, "-" if self.ratio is None else f"{self.ratio:.2f}"]


def mean_ratios(results: Sequence[Result]) -> dict[str, float]:
    """Each family's geometric mean, over the rows that have a ratio."""
    ratios: dict[str, list[float]] = {}
    for result in results:
        if result.ratio is not None:
            ratios.setdefault(result.family, []).append(result.ratio)
    return {family: statistics.geometric_mean(values) for family, values in ratios.items()}


def report(results: Sequence[Result]) -> str:
    rows = []
    for result in results:
        slower = [name for name in result.microseconds if name not in (OURS, result.fastest_peer)]
        rows.append([*result.cells(), ", ".join(f"{name} {result.microseconds[name]:g}" for name in slower)])
    means = [f"{family}: a mean ratio of {mean:.2f}" for family, mean in mean_ratios(results).items()]
    return "\n".join([format_table([*HEADER, "The rest"], rows), *means])
