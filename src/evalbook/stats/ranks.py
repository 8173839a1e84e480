"""Ranges of ranks for several systems, from the paired tests between every two of them."""

import numpy as np
from numpy.typing import NDArray

from evalbook.stats.intervals import normal_quantile
from evalbook.stats.means import Values
from evalbook.stats.tests import holm


def holm_signs(
    leads: Values, p_values: Values, least: Values, alpha: float, untested: int
) -> NDArray[np.intp]:
    """The sign of each of one system's leads that is significant, and else 0."""
    signs, able = np.zeros(leads.size, int), np.flatnonzero(least <= alpha)
    adjusted = np.array(holm([*p_values[able].tolist(), *[1.0] * untested]))[: able.size]
    signs[able] = np.sign(leads[able]) * (adjusted <= alpha)
    return signs


def expected_highest(count: int) -> float:
    """Of this many standard normal draws, by Blom's approximation."""
    return normal_quantile((count - 0.375) / (count + 0.25))
