"""Simulates every promise over a grid of untidy designs, and names the worst cells.

    python benchmarks/promises.py [--trials 100] [--again 1500]

The worst of many cells looks worse than it is, so those are measured again on new draws.
"""

import argparse
import itertools
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from evalbook.analysis.comparison import compare_results
from evalbook.analysis.gate import Limits, examine
from evalbook.analysis.lineup import line_up
from evalbook.analysis.pairing import Pairing
from evalbook.analysis.ranking import rank_lineup
from evalbook.engine.racing import RaceCounter
from evalbook.stats.betting import Race

results_of = runpy.run_path(str(Path(__file__).with_name("verdicts.py")))["results_of"]

STALL = 30
# The bounds, the true mean, and the score of a run that goes wholly wrong.
SCORES = {"0/1": ((0, 1), 0.93, 0), "graded": ((1, 5), 5 - 0.07 * 1.9, 1), "heavy": (None, 0, 0)}


class Cell(NamedTuple):
    score: str = "0/1"
    size: int = 100
    repetitions: tuple[int, int] = (1, 1)
    clusters: str = "none"
    trouble: str = "none"


GRID = [
    Cell(*each)
    for each in itertools.product(
        SCORES,
        (20, 100, 1000),
        ((1, 1), (3, 3), (1, 5), (5, 1)),
        ("none", "five", "unequal"),
        ("none", "baseline fails", "candidate fails", "both fail", "candidate skips"),
    )
]


def clusters_of(cell):
    """For each example, its cluster's first. Unequal ones hold a half, a tenth and two each."""
    at = np.arange(cell.size)
    if cell.clusters == "unequal":
        half, more = cell.size // 2, cell.size * 6 // 10
        return np.select([at < half, at < more], [0, half], at // 2 * 2)
    return at - at % (cell.size // 5) if cell.clusters == "five" else at


def drawn(cell, rng, repetitions, hardness):
    """One system's scores. It has good and bad days on whole clusters."""
    shape = cell.size, repetitions
    luck = rng.uniform(0, 2, cell.size)[clusters_of(cell), None] if cell.clusters != "none" else 1
    if cell.score == "heavy":
        usual = (0.5 + hardness) * (0.5 + luck) * rng.lognormal(0, 0.5, shape)
        return usual + STALL * (rng.random(shape) < 0.02)
    missed = rng.random(shape) < 0.07 * hardness * luck
    return (
        1.0 - missed if cell.score == "0/1" else 5.0 - missed * rng.choice([1] * 7 + [4] * 3, shape)
    )


def systems(cell, rng, count, losing=0.0):
    """Baselines and then a candidate, which wholly loses a share of the clusters."""
    hardness = rng.uniform(0, 2, (cell.size, 1))
    found = []
    for at in range(count):
        role = "candidate" if at == count - 1 else "baseline"
        scores = drawn(cell, rng, cell.repetitions[role == "candidate"], hardness)
        fails = cell.trouble in (f"{role} fails", "both fail")
        failed = rng.random(scores.shape) < 0.03 * fails
        lost = (rng.random(cell.size) < losing * (role == "candidate"))[clusters_of(cell)]
        scores[lost] = scores[lost] + STALL if cell.score == "heavy" else SCORES[cell.score][2]
        if cell.trouble == f"{role} skips":  # What it lost is what goes unscored.
            scores[lost if losing else rng.random(cell.size) < 0.04] = np.nan
        found.append(as_results(cell, str(at), scores, failed, cost=count - at))
    return found


def as_results(cell, name, scores, failed, cost):
    results = results_of(name, np.where(failed, np.nan, scores)[None])
    grid, direction = results.metrics["m0"], "minimize" if cell.score == "heavy" else "maximize"
    evaluator = replace(grid.evaluator, bounds=SCORES[cell.score][0], direction=direction)
    scored = ~np.isnan(grid.score)
    grid = replace(
        grid, evaluator=evaluator, scored=scored, failed=failed, skipped=~scored & ~failed
    )
    ones = np.ones(scores.shape)
    runs = replace(results.runs, failed=failed, model_calls=ones, cost=cost * ones)
    return replace(results, runs=runs, metrics={"m0": grid})


def compared(cell, old, new):
    pairs = np.arange(cell.size)
    clusters = None if cell.clusters == "none" else clusters_of(cell)
    return compare_results(old, new, Pairing(pairs, pairs, clusters=clusters))


def ranked(cell, results):
    clusters = None if cell.clusters == "none" else clusters_of(cell)
    lineup = replace(line_up(results, "m0", None, False), clusters=clusters)
    infos = [SimpleNamespace(id=each.record.id, name="", params={}) for each in results]
    return rank_lineup(lineup, infos, "m0", None, 0.05)


def losing_a_margin(cell, rng):
    """A candidate that loses just the margin, in so few clusters that often none is seen."""
    sizes = np.unique(clusters_of(cell), return_counts=True)[1]
    share = min(0.6, 5 * np.square(sizes / cell.size).sum())
    _, mean, worst = SCORES[cell.score]
    margin = share * (STALL if cell.score == "heavy" else mean - worst)
    return systems(cell, rng, 2, share), margin * (0.97 if "fail" in cell.trouble else 1)


def false_verdict(cell, rng):
    """A side that fails alone is truly the worse one, so only the opposite verdict is false."""
    true = {"baseline fails": "better", "candidate fails": "worse"}.get(cell.trouble)
    verdict = compared(cell, *systems(cell, rng, 2)).verdict
    return verdict in ("better", "worse") and verdict != true


def false_margin(cell, rng):
    (old, new), margin = losing_a_margin(cell, rng)
    limits = Limits(minimum={}, maximum={}, margin={"m0": margin}, max_errors=10**6, strict=True)
    return not examine(new, limits, compared(cell, old, new)).reasons


def false_cheapest(cell, rng):
    results, margin = losing_a_margin(cell, rng)
    cheapest = ranked(cell, results).cheapest(margin)
    return bool(cheapest and cheapest.experiment.id == "1")


def false_rank(cell, rng):
    return all(each.experiment.id != "2" for each in ranked(cell, systems(cell, rng, 3)).contenders)


def false_drop(cell, rng):
    grids = [each.metrics["m0"] for each in systems(cell, rng, 3)]
    clusters, (low, high) = clusters_of(cell), SCORES[cell.score][0]
    order = [
        np.flatnonzero(clusters == each).tolist() for each in rng.permutation(np.unique(clusters))
    ]
    counter = RaceCounter(Race(3, 0, 0.05), order, cell.repetitions[0])
    counter.merit[:] = [(each.score - low) / (high - low) for each in grids]
    counter.failed[:], counter.known[:] = [each.failed for each in grids], True
    counter.advance()
    return 2 in counter.beaten


def is_raceable(cell):
    return cell.score != "heavy" and len(set(cell.repetitions)) == 1


# Each promise, and the cells in which breaking it would be an error.
PROMISES = {
    "verdict": (false_verdict, lambda cell: True),
    "margin": (false_margin, lambda cell: cell.score != "heavy"),
    "margin on heavy tails, which is not promised": (
        false_margin,
        lambda cell: cell.score == "heavy",
    ),
    "cheapest": (
        false_cheapest,
        lambda cell: cell.score != "heavy" and cell.trouble != "baseline fails",
    ),
    "rank": (false_rank, lambda cell: cell.trouble != "candidate fails"),
    "race": (false_drop, is_raceable),
}


def rate(promise, cell, trials, seed=0):
    rng = np.random.default_rng([seed, GRID.index(cell)])
    return sum(PROMISES[promise][0](cell, rng) for _ in range(trials)) / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("promises", nargs="*", default=PROMISES)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--again", type=int, default=1500)
    arguments = parser.parse_args()
    for promise in arguments.promises:
        cells = list(filter(PROMISES[promise][1], GRID))
        rates = {cell: rate(promise, cell, arguments.trials) for cell in cells}
        print(f"{promise}: {np.mean([*rates.values()]):.1%} over {len(cells)} cells", flush=True)
        for cell in sorted(cells, key=rates.get, reverse=True)[:6]:
            again = rate(promise, cell, arguments.again, seed=1)
            print(f"  {again:6.2%} (at first {rates[cell]:.1%})  {tuple(cell)}", flush=True)


if __name__ == "__main__":
    main()
