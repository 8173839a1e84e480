"""Confidence intervals for means and for paired differences."""

import math
from statistics import NormalDist

Interval = tuple[float, float]


def normal_quantile(probability: float) -> float:
    return NormalDist().inv_cdf(probability)


def wilson(successes: float, n: int, alpha: float = 0.05) -> Interval:
    """The score interval for a proportion, which holds up near 0 and 1 and in small samples."""
    z = normal_quantile(1 - alpha / 2)
    share = successes / n
    centre = share + z**2 / (2 * n)
    reach = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    scale = 1 + z**2 / n
    low = 0.0 if successes == 0 else (centre - reach) / scale
    high = 1.0 if successes == n else (centre + reach) / scale
    return low, high
