"""Simulates how well a few labels correct a verdict, on the 66 pairs of systems of NQ301.

    python benchmarks/labels.py answers.jsonl [--trials 20]

NQ301 is by Kamalloo, Dziri, Clarke and Rafiei (arXiv 2305.06984), and by the people who labelled
its answers. Each line of the file has `systems`, and each of those `output`, `exact_match`, `gpt4`
and `people`. It joins OpenQA-eval's outputs, `NQ301_human.tsv` and `NQ301_gpt-4.tsv` by question
and answer, without case, punctuation or articles, and has null where there is no verdict.
Labels are revealed in memory, to the code that `compare` and `to_label` use.
"""

import argparse
import itertools
import json
import runpy
from collections import Counter
from pathlib import Path

import numpy as np

from evalbook.analysis.comparison import compare_results
from evalbook.analysis.labelled import LabelledPairs, LabelledRuns
from evalbook.analysis.pairing import Pairing
from evalbook.stats.tests import sign_test

results_of = runpy.run_path(str(Path(__file__).with_name("verdicts.py")))["results_of"]


def pairs_of_systems(path, evaluator):
    """For each, the evaluator's and people's scores by side, and where the outputs are equal."""
    rows = [json.loads(line)["systems"] for line in Path(path).read_text("utf-8").splitlines()]
    for names in itertools.combinations(rows[0], 2):
        pairs = [[row[name] for name in names] for row in rows]
        pairs = [p for p in pairs if all(None not in (e[evaluator], e["people"]) for e in p)]
        scores, people = (
            np.array([[each[key] for each in pair] for pair in pairs], float).T
            for key in (evaluator, "people")
        )
        yield scores, people, np.array([old["output"] == new["output"] for old, new in pairs])


def verdict_on(scores):
    wins, losses = ((sign * (scores[1] - scores[0]) > 0).sum() for sign in (1, -1))
    return (
        "inconclusive" if sign_test(wins, losses) > 0.05 else "better" if wins > losses else "worse"
    )


def corrected(scores, people, are_equal, choose):
    """The metric's difference, once the places that `choose` picks from the sample are labelled."""
    sides = [results_of(name, side[None, :, None]) for name, side in zip("ab", scores, strict=True)]
    pairs = np.arange(are_equal.size)
    pairing = Pairing(pairs, pairs)

    def with_labels(places):
        is_labelled = np.isin(pairs, places)
        given = (np.where(is_labelled, each, np.nan)[:, None] for each in people)
        runs = [LabelledRuns(*each, "m0", 0) for each in zip(sides, given, strict=True)]
        return LabelledPairs("people", runs, pairing, are_equal[:, None])

    found = compare_results(*sides, pairing, labels=False).metrics["m0"]
    places = choose(with_labels([]).sample(pairs))
    return with_labels(places).corrected(found, pairs, 0.05, 0.025)


def a_round(size, rng):
    return lambda sample: sample.next_to_label(
        size, rng.integers(2**63, size=sample.is_labelled.size)
    )


def mostly_losses(scores, are_equal, size, rng):
    """Where the evaluator found a loss, and a few others."""
    is_lost = scores[1] < scores[0]
    lost, others = (rng.permutation(np.flatnonzero(~are_equal & e)) for e in (is_lost, ~is_lost))
    lost = lost[: size - 8]
    return lambda sample: np.concatenate([lost, others[: max(8, 30 - lost.size)]])


def measure(path, evaluator, trials):
    rng, counts = np.random.default_rng(0), Counter()

    def count(name, happened):
        counts[name, bool(happened)] += 1

    for (scores, people, are_equal), _ in itertools.product(
        pairs_of_systems(path, evaluator), range(trials)
    ):
        truth, is_clear = verdict_on(people), verdict_on(people) != "inconclusive"
        opposite = {"better": "worse", "worse": "better"}.get(truth)
        count("the evaluator alone is opposite", verdict_on(scores) == opposite)
        found = corrected(scores, people, are_equal, a_round(60, rng))
        count("opposite, with 60 pairs", found.verdict == opposite)
        count("of which the labels themselves", found.labels.verdict == opposite)
        if is_clear:
            count("people's verdict found, with 60 pairs", found.verdict == truth)
            alone = people[:, rng.permutation(are_equal.size)[:60]]
            count("by 60 random pairs alone", verdict_on(alone) == truth)
        # New examples each time, since the interval is for all that they stand for.
        drawn = rng.integers(are_equal.size, size=are_equal.size)
        sample = scores[:, drawn], people[:, drawn], are_equal[drawn]
        for size in (30, 60, 120):
            ways = {"a round": a_round(size, rng), "losses": mostly_losses(*sample[::2], size, rng)}
            for way, choose in ways.items():
                low, high = corrected(*sample, choose).labels.interval
                count(f"covers, {size} pairs, {way}", low <= np.diff(people, axis=0).mean() <= high)
        swaps = rng.random(are_equal.size) < 0.5
        swapped = (np.where(swaps, each[::-1], each) for each in (scores, people))
        found = corrected(*swapped, are_equal, a_round(60, rng))
        count("false verdicts, sides swapped", found.verdict != "inconclusive")
    names = dict.fromkeys(name for name, _ in counts)
    return {name: counts[name, True] / (counts[name, True] + counts[name, False]) for name in names}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("answers")
    parser.add_argument("--trials", type=int, default=20)
    arguments = parser.parse_args()
    columns = [
        measure(arguments.answers, each, arguments.trials) for each in ("exact_match", "gpt4")
    ]
    print(f"{'':40} exact match  GPT-4")
    for name in columns[0]:
        print(f"{name:40} {columns[0][name]:11.1%} {columns[1][name]:6.1%}")


if __name__ == "__main__":
    main()
