"""Significance tests for paired scores, and the correction for making several."""


def sign_test(improved: int, regressed: int) -> float:
    """The exact two-sided p-value of so uneven a split. On 0/1 scores this is McNemar's test."""
    if improved == regressed:
        return 1.0
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(improved, regressed), improved + regressed, 0.5)))
