"""Measures how often findings and summary metrics are right, and how long a search takes.

python benchmarks/findings.py --gsm8k example_model_solutions.jsonl [--trials 1000]
python benchmarks/findings.py --gsm8k example_model_solutions.jsonl --time 100000

The simulations call the search and the test that a comparison calls, on scores that are not stored.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import evalbook as eb
from evalbook.analysis.slices import Catalogue
from evalbook.rows.datasets import ExampleRow
from evalbook.stats.resampling import Answers, swap_test
from evalbook.stats.search import low_slices

ALPHA = 0.05
WORDS = ("%", "minutes", "miles", "pounds")


class Questions:
    """Texts with a score each, and the slices that they make."""

    def __init__(self, texts, scores):
        self.texts, self.scores = texts, np.array(scores, float)
        rows = (ExampleRow.of(eb.Example(id=str(at), input=text)) for at, text in enumerate(texts))
        self.catalogue = Catalogue(rows, len(texts))
        self.candidates = self.catalogue.candidates()

    def holding(self, word):
        found = next(each for each in self.catalogue.slices if each.phrase == word)
        return found.members

    def search(self, values, clusters=None, signs=True):
        found = low_slices(values, self.candidates, clusters, ALPHA, signs=signs)
        return (self.catalogue.slices[each.slice] for each in found)


def read_gsm8k(path):
    rows = list(map(json.loads, Path(path).read_text("utf-8").splitlines()))
    scores = [row["175b_verification"]["is_correct"] for row in rows]
    return Questions([row["question"] for row in rows], scores)


def flipped(scores, rng, rate=0.1):
    return np.where(rng.random(scores.shape) < rate, 1 - scores, scores)


def planted(questions, words, rng):
    """The differences when 10% of scores flip, and half of each word's examples fail."""
    new = flipped(questions.scores, rng)
    for word in words:
        members = questions.holding(word)
        new[rng.permutation(members)[: members.size // 2]] = 0
    return new - questions.scores


def is_first(questions, word, rng):
    first = next(questions.search(planted(questions, [word], rng)), None)
    return first is not None and first.phrase == word


def two_words(questions, words, rng):
    """Whether both are found, and whether no other phrase is.

    A range of lengths may be, and rightly: flips cost more where more answers were right.
    """
    found = [each.phrase for each in questions.search(planted(questions, words, rng))]
    return set(words) <= set(found), set(found) <= {*words, None}


def null_trials(questions):
    """Ways to draw scores in which no slice is worse. Each says whether there was a finding."""
    scores, count = questions.scores, len(questions.texts)
    originals = count // 4
    copies = [f"{text} ({n})" for text in questions.texts[:originals] for n in range(4)]
    clustered, clusters = Questions(copies, []), np.repeat(np.arange(originals), 4)
    noise = np.full(count, 0.05)
    noise[questions.holding("%")] = 0.5

    def equal(rng, base=scores, rate=0.1):
        return flipped(base, rng, rate) - flipped(base, rng, rate)

    def in_clusters(rng):
        shared = equal(rng, scores[:originals])[clusters]
        own = equal(rng, scores[:originals][clusters])
        return clustered.search(np.where(rng.random(shared.size) < 0.9, shared, own), clusters)

    searches = {
        "equal systems": lambda rng: questions.search(equal(rng)),
        "with 4 repetitions": lambda rng: questions.search(
            equal(rng, np.tile(scores, (4, 1))).mean(axis=0)
        ),
        "clusters of 4 near-identical examples": in_clusters,
        "one slice is noisier": lambda rng: questions.search(equal(rng, rate=noise)),
        "one experiment, scores shuffled": lambda rng: questions.search(
            rng.permutation(scores), signs=False
        ),
    }
    return {
        name: lambda rng, search=search: next(search(rng), None) is not None
        for name, search in searches.items()
    }


def f1_is_called(rng, loses_class, count=1000):
    """Between two classifiers of three classes, the rarest of which has 5% of the examples."""
    truth = rng.choice(3, count, p=[0.5, 0.45, 0.05])
    old, new = (
        np.where(rng.random(count) < 0.75, truth, rng.choice(3, count, p=[0.5, 0.45, 0.05]))
        for _ in range(2)
    )
    if loses_class:
        new = np.where(new == 2, 0, new)
    pairs = zip(np.tile(truth, 2).tolist(), np.append(old, new).tolist(), strict=True)
    f1, runs = partial(Answers(list(pairs), None).score, name="f1"), np.arange(count)
    p_value = swap_test(f1, runs, runs + count, runs, int((old != new).sum()), ALPHA)
    return p_value <= ALPHA and (not loses_class or f1(runs + count) < f1(runs))


def rate(trial, trials):
    return np.mean([trial(np.random.default_rng(seed + 1)) for seed in range(trials)], axis=0)


def simulate(questions, trials):
    def report(name, share, count):
        print(f"{name:60} {share:6.1%} of {count:,}", flush=True)

    some = max(1, trials // 5)
    print(f"{len(questions.texts):,} questions make {len(questions.catalogue.slices):,} slices")
    for word in WORDS:
        name = f"{word!r} ({questions.holding(word).size}) is the first finding"
        report(name, rate(partial(is_first, questions, word), some), some)
    both, alone = rate(partial(two_words, questions, WORDS[:2]), some)
    report("'%' and 'minutes' are both found", both, some)
    report("No other phrase is found beside them", alone, some)
    for name, trial in null_trials(questions).items():
        report(f"A false finding: {name}", rate(trial, trials), trials)
    equal, lossy = (partial(f1_is_called, loses_class=each) for each in (False, True))
    report("Macro-F1 is called between equal classifiers", rate(equal, trials), trials)
    report("Macro-F1 is worse when a class of 5% is lost", rate(lossy, some), some)


def store_pair(questions, count, path):
    """Two experiments on the questions, repeated and numbered, with a regression on "%"."""
    picks = np.arange(count) % len(questions.texts)
    old = questions.scores[picks]
    rng, is_planted = np.random.default_rng(1), np.isin(picks, questions.holding("%"))
    new = np.where(is_planted & (rng.random(count) < 0.5), 0, flipped(old, rng))
    rows = (
        {"id": str(at), "input": f"{questions.texts[pick]} ({at})", "topic": f"topic {at % 10}"}
        for at, pick in enumerate(picks)
    )
    dataset = eb.create_dataset(
        "questions", rows, input_keys=["input"], metadata_keys=["topic"], client=path
    )
    for name, scores in (("old", old.tolist()), ("new", new.tolist())):
        eb.run_experiment(
            dataset,
            lambda example, scores=scores: scores[int(example.id)],
            {"correct": lambda output: output},
            experiment_name=name,
            progress=False,
        )


def time_stored(path):
    comparison = eb.compare("old", "new", client=path)
    for name, action in (("explain", comparison.explain), ("print", partial(str, comparison))):
        started = time.perf_counter()
        action()
        print(f"{name:8} {comparison.paired:,} examples: {time.perf_counter() - started:.2f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gsm8k", help="GSM8K's example_model_solutions.jsonl")
    parser.add_argument("--trials", type=int, default=1000, help="a fifth as many where planted")
    parser.add_argument("--time", type=int, metavar="EXAMPLES", help="time a search instead")
    parser.add_argument("--store", help="time the experiments `old` and `new` of this store")
    arguments = parser.parse_args()
    if arguments.store:
        time_stored(arguments.store)
    elif not arguments.gsm8k:
        parser.error("give --gsm8k")
    elif arguments.time:
        with tempfile.TemporaryDirectory() as folder:
            store_pair(
                read_gsm8k(arguments.gsm8k), arguments.time, path := Path(folder, "store.db")
            )
            # A process of its own, so that the memory is the search's.
            subprocess.run([sys.executable, __file__, "--store", path], check=True)
    else:
        simulate(read_gsm8k(arguments.gsm8k), arguments.trials)


if __name__ == "__main__":
    main()
