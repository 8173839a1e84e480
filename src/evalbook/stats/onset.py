"""Where a fall in a series may have begun."""

import numpy as np

from evalbook.stats.means import Values

_PLAUSIBLE = 6.0
"""How much worse than the best a fit may be: the 95% point of chi-squared, with 2 degrees."""


def earliest_onset(gains: Values, errors: Values, latest: int) -> int:
    """The first index, up to `latest`, at which a step or a steady slide could have begun.

    Each start is fitted as a level that then falls, at once or over a number of points.
    """
    weights, places = errors**-2.0, np.arange(gains.size)
    shares = weights / weights.sum()
    centred, explained = gains - shares @ gains, np.zeros(latest + 1)
    for length in np.unique(np.geomspace(1, gains.size, 12).round()):
        falls = np.clip((places - np.arange(latest + 1)[:, None] + 1) / length, 0, 1)
        falls -= (falls @ shares)[:, None]
        along, spread = np.minimum(falls @ (weights * centred), 0), np.square(falls) @ weights
        explained = np.maximum(explained, along**2 / np.maximum(spread, 1e-12))
    return int(np.argmax(explained >= explained.max() - _PLAUSIBLE))
