"""Unbiased chances of passing in k attempts, from an example's passes among its runs."""

from math import comb


def chance_of_any(passes: int, runs: int, k: int) -> float:
    return 1 - comb(runs - passes, k) / comb(runs, k)


def chance_of_all(passes: int, runs: int, k: int) -> float:
    return comb(passes, k) / comb(runs, k)
