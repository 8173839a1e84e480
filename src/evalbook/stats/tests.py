"""Intervals, significance tests and chances, in closed form."""

import math
from collections.abc import Callable, Sequence
from math import comb
from statistics import NormalDist
from typing import TypeAlias

Interval: TypeAlias = tuple[float, float]

_HALVINGS = 40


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


def student(mean: float, standard_error: float, freedom: float, alpha: float = 0.05) -> Interval:
    from scipy.special import stdtrit

    reach = float(stdtrit(freedom, 1 - alpha / 2)) * standard_error
    return mean - reach, mean + reach


def tango(gains: int, losses: int, n: int, alpha: float = 0.05) -> Interval:
    """Tango's score interval for the difference of two proportions among the same `n` examples."""
    z, observed = normal_quantile(1 - alpha / 2), (gains - losses) / n

    def is_plausible(difference: float) -> bool:
        spread = difference * (1 - difference)
        b = (2 * n - gains + losses) * difference - gains - losses
        loss_rate = (math.sqrt(max(0, b**2 + 8 * n * losses * spread)) - b) / (4 * n)
        return (gains - losses - n * difference) ** 2 <= z**2 * n * (2 * loss_rate + spread)

    return edge(is_plausible, observed, -1), edge(is_plausible, observed, 1)


def edge(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """The point between the two at which a condition stops holding."""
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return float(outside)


def sign_test(improved: int, regressed: int) -> float:
    """The exact two-sided p-value of so uneven a split. On 0/1 scores this is McNemar's test."""
    if improved == regressed:
        return 1.0
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(improved, regressed), improved + regressed, 0.5)))


def t_test(mean: float, standard_error: float, freedom: float) -> float:
    """The two-sided p-value of a mean against 0."""
    from scipy.special import stdtr

    return 2 * float(stdtr(freedom, -abs(mean) / standard_error))


def z_test(value: float, standard_error: float) -> float:
    """The two-sided p-value of a normal value against 0."""
    return math.erfc(abs(value) / standard_error / math.sqrt(2)) if standard_error else 1.0


def least_p(differing: int) -> float:
    """The p-value if all that differ go one way. So few can give no stronger evidence."""
    return min(1.0, 2.0 ** (1 - differing))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted


def chance_of_any(passes: int, runs: int, k: int) -> float:
    return 1 - comb(runs - passes, k) / comb(runs, k)


def chance_of_all(passes: int, runs: int, k: int) -> float:
    return comb(passes, k) / comb(runs, k)
