"""Ratios of paired measurements, with their confidence intervals."""

from __future__ import annotations

import math
import statistics
from typing import NamedTuple, Sequence

# Student's t at 97.5%, from 1 degree of freedom on.
T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


def ratio(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """The geometric mean of each round's ratio, and its 95% interval. Needs two rounds."""
    logs = [math.log(one / other) for one, other in zip(above, below)]
    mean = statistics.fmean(logs)
    margin = T[min(len(logs) - 2, len(T) - 1)] * statistics.stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))
