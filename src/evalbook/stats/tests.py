"""Significance tests for paired scores, and the correction for making several."""

import math
from collections.abc import Sequence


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
