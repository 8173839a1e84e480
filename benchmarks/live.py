"""Simulates how often verdicts and alarms on live traffic are false, and how soon a fall is seen.

    python benchmarks/live.py [tests] [verdicts] [findings] [alarms] [--trials 1000]

A session has one to five turns, whose scores are correlated, and 1% of the requests fail. Sessions
are drawn in memory, and go through the code that `compare` and `monitor` use.
"""

import argparse
import itertools
import statistics

import numpy as np

from evalbook.analysis.results import SUCCEEDED
from evalbook.analysis.traffic import Traffic, score_of
from evalbook.analysis.unpaired import compare_traffic
from evalbook.analysis.watching import MonitorState
from evalbook.rows.experiments import Code, EvaluatorRecord
from evalbook.rows.traces import Score, TraceOutline
from evalbook.stats.unpaired import Sample, unpaired_test

EVALUATORS = {"good": EvaluatorRecord(Code("good"))}
FAILING = 0.01
SIZES = [(50, 50), (500, 500), (5000, 5000), (50, 5000), (5000, 50), (200, 2000)]
DESIGNS = [
    *((sizes, 0.8, {}, None) for sizes in SIZES),
    ((50, 5000), 0.97, {}, None),
    ((5000, 50), 0.97, {"most_turns": 1}, None),
    *((sizes, 0.8, {"topics": 5}, "topic") for sizes in ((500, 500), (2000, 50))),
]
BLANK = TraceOutline("", "", "shop", None, 0, 0, 1, 0, 1, 1.0, 0, 0, 0, 0.0, None, 0, {}, {})
NUMBERS = itertools.count(1)


def drawn(rng, count, rate, *, most_turns=5, topics=0, weak_topic_rate=None):
    """Each session has a chance of its own, around `rate`, that a turn is good."""
    turns, topic = rng.integers(1, most_turns + 1, count), rng.integers(max(1, topics), size=count)
    rates = np.where((topic == 0) & (weak_topic_rate is not None), weak_topic_rate or 0, rate)
    failed = rng.binomial(turns, FAILING)
    good = rng.binomial(turns - failed, rng.beta(2 * rates, 2 * (1 - rates)))
    return turns, failed, good, topic


def sessions(*arguments, **options):
    for size, lost, passed, kind in np.transpose(drawn(*arguments, **options)).tolist():
        key = str(number := next(NUMBERS))
        score = Score("good", "1", "CODE", passed / max(1, size - lost), None, False, 1)
        yield BLANK._replace(
            id=key,
            session=key,
            start_time=number,
            end_time=number,
            traces=size,
            span_count=size,
            failed=lost,
            error="Timeout" if lost == size else None,
            attributes={"topic": kind},
            scores={} if lost == size else {"good": score},
        )


def traffic(*arguments, **options):
    return Traffic(list(sessions(*arguments, **options)), EVALUATORS, read=lambda ids: [])


def share(outcomes):
    outcomes = list(outcomes)
    return f"{sum(outcomes) / len(outcomes):.1%} of {len(outcomes):,}"


def tests(trials):
    """The test of one metric alone, which is quicker, and has all of alpha to itself."""
    for seed, (sizes, rate, options, _) in enumerate(DESIGNS):
        rng, found = np.random.default_rng(seed), []
        while len(found) < trials:
            sides = [drawn(rng, size, rate, **options) for size in sizes]
            old, new = (Sample(good / n, topic, np.arange(n.size)) for n, _, good, topic in sides)
            if {*old.strata.tolist()} == {*new.strata.tolist()}:
                found.append(unpaired_test(old, new, 0.05, 0.05))
        false = share(each.p_value <= 0.05 for each in found)
        missed = share(not each.interval[0] <= 0 <= each.interval[1] for each in found)
        print(f"{sizes} at {rate} {options or ''}: significant {false}, intervals miss {missed}")


def verdicts(trials):
    """Between equal releases."""
    for seed, (sizes, rate, options, by) in enumerate(DESIGNS):
        rng, false, missed = np.random.default_rng(seed), [], []
        for _ in range(trials // 2 if max(sizes) > 2000 else trials):
            found = compare_traffic(*(traffic(rng, n, rate, **options) for n in sizes), by=by)
            false.append(found.verdict in ("better", "worse"))
            low, high = found.metrics["good"].interval
            missed.append(not low <= 0 <= high)
        design = f"{sizes[0]:,} against {sizes[1]:,} at {rate} {options or ''}"
        print(f"{design}: false verdicts {share(false)}, intervals that miss {share(missed)}")


def findings(trials):
    rng = np.random.default_rng(0)
    for title, rate, weak in (("equal", 0.8, None), ("all fall", 0.6, None), ("one", 0.8, 0.4)):
        found = [
            compare_traffic(
                traffic(rng, 1000, 0.8, topics=10),
                traffic(rng, 500, rate, topics=10, weak_topic_rate=weak),
            ).explain("good")
            for _ in range(trials // 4)
        ]
        named = share(any("0" in e.description for e in each.findings[:1]) for each in found)
        print(f"Topics, {title}: a finding {share(bool(e.findings) for e in found)}; it {named}")


def watching(rng, **options):
    state, reference = MonitorState(), traffic(rng, 2000, 0.8, **options)
    state.adopt(dict.fromkeys(["good", SUCCEEDED], reference), {}, 0.05)
    return state


def until_change(state, stream):
    """How many sessions it takes for an alarm to open or close. Each is a look."""
    was_open = bool(state.open_alarm("good"))
    for count, session in enumerate(stream, 1):
        for name in state.metrics:
            score = score_of(session, name)
            if score is not None and (alarm := state.count(name, session, score)):
                state.alarms.append(alarm)
                return count
        if was_open and not state.open_alarm("good"):
            return count
    return None


def alarms(trials):
    rng = np.random.default_rng(0)
    for options in ({}, {"most_turns": 1}):
        print(f"Sessions of {'one turn' if options else 'one to five turns'}:")

        def then(state, count, rate, options=options):
            blocks = (sessions(rng, 500, rate, **options) for _ in range(count // 500))
            return until_change(state, itertools.chain.from_iterable(blocks))

        false = (bool(then(watching(rng, **options), 20_000, 0.8)) for _ in range(trials // 4))
        print(f"  A false alarm in 20,000 sessions: {share(false)}")
        for rate, quiet in itertools.product((0.6, 0.7), (0, 6000)):
            raised, early, closed = [], [], []
            while len(raised) < trials // 10:
                if not then(state := watching(rng, **options), quiet, 0.8):
                    raised.append(then(state, 20_000, rate) or 20_000)
                    early.append(bool(then(state, 1000, rate)))
                    closed += [] if early[-1] else [then(state, 20_000, 0.8) or 20_000]
            print(
                f"  A fall to {rate} after {quiet:,}: raised at a median of "
                f"{statistics.median(raised):,.0f}; closed within 1,000 more bad ones "
                f"{share(early)}; closed after a recovery at a median of "
                f"{statistics.median(closed):,.0f}, and within 1,000 "
                f"{share(each <= 1000 for each in closed)}"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tests, verdicts, findings, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.trials)
