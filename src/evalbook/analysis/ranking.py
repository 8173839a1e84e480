"""Ranks several experiments on one metric, and says which of them could be the best."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import InitVar, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from evalbook import words
from evalbook.analysis.differences import examples_needed, possible_loss, test_runs
from evalbook.analysis.display import Reported
from evalbook.analysis.doubts import echoes_in
from evalbook.analysis.groups import NO_VALUE, SliceName, names_of
from evalbook.analysis.lineup import Lineup
from evalbook.analysis.results import Floats, Indices, cost_is_known, grid_of
from evalbook.analysis.summary import latency_percentiles, within
from evalbook.arguments import require_margin
from evalbook.binding.fingerprints.changes import changed_parts, changed_user
from evalbook.errors import require_extra
from evalbook.records import ExperimentInfo
from evalbook.rows.experiments import Direction, Drop
from evalbook.stats.means import PairedTest, Values, mean_interval, paired_test
from evalbook.stats.tests import Interval, holm, normal_quantile
from evalbook.values import Json

if TYPE_CHECKING:
    import pandas


_UNSCORED_LEVEL = 0.01


@dataclass(frozen=True, slots=True)
class Effect:
    """One value of one parameter. For its first value, only the mean is set."""

    mean: float
    difference: float | None = None
    """From the parameter's first value, paired by example."""
    interval: Interval | None = None
    p_value: float | None = None
    """Adjusted for all the effects."""


def effects_in(lineup: Lineup, alpha: float) -> dict[str, dict[SliceName, Effect]]:
    """Empty unless every combination was run to the end, once."""
    params = [each.record.params for each in lineup.results]
    values: dict[str, list[SliceName]] = {}
    for name in dict.fromkeys(name for each in params for name in each):
        given = names_of([each.get(name) for each in params])
        if len(set(given)) > 1:
            values[name] = [NO_VALUE if each is None else each for each in given]
    combinations = math.prod(len(set(each)) for each in values.values())
    is_full = combinations == len(params) == len(set(zip(*values.values(), strict=True)))
    scored = lineup.take(np.flatnonzero(~np.isnan(lineup.means).any(axis=0)))
    if not (is_full and all(lineup.finished) and scored.means.size):
        return {}

    effects: dict[str, dict[SliceName, Effect]] = {name: {} for name in values}
    tests, rows = {}, range(len(params))
    for name, named in values.items():
        # Sorted by the other parameters, the variants of any two values correspond.
        others = [[str(each[row]) for each in values.values() if each is not named] for row in rows]
        order = sorted(rows, key=others.__getitem__)
        variants = {value: [row for row in order if named[row] == value] for value in named}
        for value, own in variants.items():
            if math.isnan(mean := _mean_of_variants(scored, own)):
                return {}
            effects[name][value] = Effect(mean)
            if value != named[0] and (test := _test_effect(scored, variants[named[0]], own, alpha)):
                tests[name, value] = test
    adjusted = holm([test.p_value for test in tests.values()])
    for ((name, value), test), p_value in zip(tests.items(), adjusted, strict=True):
        mean = effects[name][value].mean
        effects[name][value] = Effect(mean, test.difference, test.interval, p_value)
    return effects


def _mean_of_variants(lineup: Lineup, rows: list[int]) -> float:
    if lineup.summary:
        return lineup.summary.value(lineup.runs(rows)[0])
    return float(lineup.means[rows].mean())


def _test_effect(
    lineup: Lineup, first: list[int], rows: list[int], alpha: float
) -> PairedTest | None:
    if lineup.summary:
        return lineup.summary.test(*lineup.runs(first + rows), alpha, alpha / len(lineup.results))
    old, new = (lineup.means[each].mean(axis=0) for each in (first, rows))
    return paired_test(old, new, alpha, lineup.clusters)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One experiment's place in a ranking."""

    experiment: ExperimentInfo
    params: dict[str, Json]
    mean: float | None
    """Over its `n` examples. A failed run counts as the worst score."""
    interval: Interval | None
    rank: tuple[int, int]
    """The lowest and the highest that it could have. 1 is the best."""
    n: int
    failed: int
    cost: float | None
    """A run's mean, in dollars. `None` when a price is unknown or no model call was seen."""
    latency: float | None
    """The median, in seconds."""
    dropped_after: int | None = None
    """The examples after which a race dropped it."""
    beaten_by: str | None = None
    """The name of the variant that beat it, if that one is ranked too."""
    winners_mean: float | None = None
    """That variant's mean on the same examples."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Ranking(Reported):
    """Several experiments, side by side. Printed, it opens with what to pick.

    >>> tasks = {"upper": str.upper, "lower": str.lower}
    >>> letters = [{"input": letter} for letter in "abcdefgh"]
    >>> ranking = sweep(letters, tasks, [str.isupper], progress=False).ranking()
    >>> ranking.best.params, ranking.cheapest(0.02), len(ranking.to_pandas())
    ({'task': 'upper'}, None, 2)
    >>> ranking.to_dict()["paired"], ranking.to_markdown()[:17]
    (8, '**Pick task=upper')
    """

    metric: str
    direction: Direction
    entries: list[Entry]
    """The best mean first. Unfinished ones follow, and dropped ones come last."""
    contenders: list[Entry]
    """Those that could be the best."""
    best: Entry | None
    """The only contender, unless an experiment is unfinished or was scored unevenly."""
    effects: dict[str, dict[SliceName, Effect]]
    """By parameter and value, for a full grid."""
    by: str | None
    slices: dict[SliceName, "Ranking"]
    paired: int
    unpaired: int
    alpha: float
    examples_needed: int | None
    """About how many it would take to tell the first two contenders apart."""
    flattery: float | None
    """How far chance alone may lift the top mean of this many contenders."""
    warnings: list[str]
    lineup: InitVar[Lineup]

    def __post_init__(self, lineup: Lineup) -> None:
        self._lineup: Lineup
        object.__setattr__(self, "_lineup", lineup)

    def cheapest(self, margin: float) -> Entry | None:
        """The entry of lowest known cost that is shown to lose at most `margin` to every other."""
        require_margin(margin)
        lineup, rows = self._lineup, self._rows()
        drops = [lineup.results[row].record.drop for row in rows]
        unjudged = [
            repr(entry.experiment.name)
            for entry, drop in zip(self.entries, drops, strict=True)
            if drop and (drop.metric != self.metric or drop.margin < margin)
        ]
        if unjudged:
            logging.getLogger("evalbook").warning(
                f"The race dropped {words.listed(unjudged)} by another metric or a smaller margin, "
                "so cheapest cannot judge them. Finish them with resume=True, race=False."
            )
        rivals = [row for row in rows if lineup.finished[row]]
        if len(rivals) + sum(map(bool, drops)) < len(rows):
            return None
        # A two-sided interval at twice the level ends where the one-sided one does.
        level = 2 * self.alpha / max(2, len(rows) - 1)
        fair = set(rivals) - _unevenly_scored(lineup)
        priced = [
            (entry, row) for entry, row in zip(self.entries, rows, strict=True) if row in fair
        ]
        priced = [each for each in priced if each[0].cost is not None]
        for entry, row in sorted(priced, key=lambda each: each[0].cost or 0):
            losses = (_possible_loss(lineup, row, other, level) for other in rivals if other != row)
            if entry is self.best or all(loss <= margin for loss in losses):
                return entry
        return None

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each entry, with a column such as `params.model` for each parameter."""
        require_extra("pandas", "to_pandas()", "pandas")
        import pandas

        rows = (vars(each) | {"experiment": each.experiment.name} for each in self.entries)
        return pandas.json_normalize(list(rows), max_level=1)

    def _rows(self) -> list[int]:
        """Each entry's row in the lineup."""
        rows = {each.record.id: row for row, each in enumerate(self._lineup.results)}
        return [rows[entry.experiment.id] for entry in self.entries]


def rank_lineup(
    lineup: Lineup, infos: Sequence[ExperimentInfo], metric: str, by: str | None, alpha: float
) -> Ranking:
    ranking = _ranked(lineup, infos, metric, by, alpha)
    names = [repr(each.record.name) for each in lineup.results]
    echoes: dict[int, list[str]] = {}
    for row, first in echoes_in(lineup):
        echoes.setdefault(first, [names[first]]).append(names[row])
    ranking.warnings.extend(
        f"Nothing new was measured between {words.listed(alike)}: they have the same answers, "
        "replayed or reused. If they differ, the cache does not see how: run with cache=False "
        "(--no-cache)."
        for alike in echoes.values()
    )
    return ranking


def _ranked(
    lineup: Lineup, infos: Sequence[ExperimentInfo], metric: str, by: str | None, alpha: float
) -> Ranking:
    drops = [each.record.drop for each in lineup.results]
    winners = _winners(lineup, metric)
    ranks = _rank_ranges(lineup, winners, alpha)
    entries = [_entry(lineup, row, info, ranks[row], alpha) for row, info in enumerate(infos)]
    for row, drop in enumerate(drops):
        if drop:
            winner = infos[winners[row]].name if row in winners else None
            entries[row] = _dropped(entries[row], drop, drop.metric == metric, winner)

    def standing(row: int) -> tuple[object, ...]:
        mean, drop = entries[row].mean, drops[row]
        if drop:
            return 2, -drop.after
        return not lineup.finished[row], math.inf if mean is None else -lineup.sign * mean

    order = sorted(range(len(infos)), key=standing)
    contenders = [row for row in order if ranks[row][0] == 1 and not drops[row]]
    unfinished = [row for row in order if not lineup.finished[row] and not drops[row]]
    uneven = _unevenly_scored(lineup)
    is_clear = len(contenders) == 1 and not unfinished and contenders[0] not in uneven
    tests = (_test(lineup, contenders[0], other, alpha) for other in contenders[1:])
    among = [test for test in tests if test and test.standard_error]
    # Each slice is a further chance to name a false best, so they share alpha.
    share = alpha / max(1, len(lineup.slices))
    kept = [row for row, drop in enumerate(drops) if not drop]
    survivors = lineup.only(kept)
    return Ranking(
        metric=metric,
        direction=lineup.settings.direction,
        entries=[entries[row] for row in order],
        contenders=[entries[row] for row in contenders],
        best=entries[contenders[0]] if is_clear and entries[contenders[0]].n else None,
        effects=effects_in(lineup, alpha),
        by=by,
        slices={
            name: _ranked(
                survivors.take(columns), [infos[row] for row in kept], metric, None, share
            )
            for name, columns in lineup.slices.items()
            if kept
        },
        paired=lineup.means.shape[1],
        unpaired=lineup.unpaired,
        alpha=alpha,
        examples_needed=(
            examples_needed(among[0], lineup.means.shape[1], alpha / (len(infos) - 1))
            if among
            else None
        ),
        flattery=_flattery(among),
        warnings=list(_warnings(lineup, metric, unfinished, uneven, winners)),
        lineup=lineup,
    )


def _winners(lineup: Lineup, metric: str) -> dict[int, int]:
    """Who beat each variant that was dropped on this metric, where both are in the lineup."""
    rows = {each.record.id: row for row, each in enumerate(lineup.results)}
    drops = {row: each.record.drop for row, each in enumerate(lineup.results)}
    return {
        row: rows[drop.beaten_by]
        for row, drop in drops.items()
        if drop and drop.metric == metric and drop.beaten_by in rows
    }


def _rank_ranges(lineup: Lineup, winners: dict[int, int], alpha: float) -> list[tuple[int, int]]:
    count = len(lineup.results)
    tested = [row for row, each in enumerate(lineup.results) if not each.record.drop]
    signs = np.zeros((count, count), int)
    leads = _leads(lineup.only(tested), alpha, count - len(tested))
    signs[np.ix_(tested, tested)] = leads
    for row in winners:  # It is below the one that beat it, and below all that are above that one.
        chain = [row]
        while chain[-1] in winners and winners[chain[-1]] not in chain:
            chain.append(winners[chain[-1]])
        above = signs[:, chain[-1]] > 0 if chain[-1] in tested else np.zeros(count, bool)
        above[chain[1:]] = True
        signs[above, row], signs[row, above] = 1, -1
    lowest, highest = 1 + (signs < 0).sum(axis=1), count - (signs > 0).sum(axis=1)
    return list(zip(lowest.tolist(), highest.tolist(), strict=True))


def _leads(lineup: Lineup, alpha: float, untested: int) -> Indices:
    """1 where a row's experiment is significantly better than the column's, and -1 where worse.

    Each row is a Holm family of its own, which `untested` further experiments make larger.
    """
    count = len(lineup.results)
    leads, (p_values, least) = np.zeros((count, count)), np.ones((2, count, count))
    for row, other in itertools.combinations(range(count), 2):
        if lineup.summary:
            level = alpha / (count + untested - 1)
            test = lineup.summary.test(*lineup.runs([other, row]), None, level)
        else:
            test = _test(lineup, row, other, alpha)
        if test:
            both = [row, other], [other, row]
            leads[both] = lineup.sign * test.lead, -lineup.sign * test.lead
            p_values[both], least[both] = test.p_value, test.least_p
    rows = (holm_signs(leads[at], p_values[at], least[at], alpha, untested) for at in range(count))
    return np.array(list(rows), int).reshape(count, count)


def _estimate(lineup: Lineup, row: int, alpha: float) -> tuple[float | None, Interval | None]:
    known = ~np.isnan(lineup.means[row])
    if not known.any():
        return None, None
    if lineup.summary:
        runs, clusters = lineup.runs([row])
        if math.isnan(value := lineup.summary.value(runs)):
            return None, None
        return value, lineup.summary.interval(runs, clusters, alpha)
    means: Floats = lineup.means[row][known]
    clusters = None if lineup.clusters is None else lineup.clusters[known]
    return float(means.mean()), mean_interval(means, alpha, clusters)


def _entry(
    lineup: Lineup, row: int, info: ExperimentInfo, rank: tuple[int, int], alpha: float
) -> Entry:
    runs = lineup.results[row].runs.take(lineup.ordinals[row][lineup.ordinals[row] >= 0])
    mean, interval = _estimate(lineup, row, alpha)
    if lineup.settings.bounds or not lineup.summary:
        interval = within(interval, lineup.settings.bounds, lineup.scores[row])
    return Entry(
        experiment=info,
        params=info.params,
        mean=mean,
        interval=interval,
        rank=rank,
        n=0 if mean is None else int((~np.isnan(lineup.means[row])).sum()),
        failed=int(runs.failed.sum()),
        cost=float(runs.cost[runs.present].mean()) if cost_is_known(runs) else None,
        latency=latency_percentiles(runs)[0],
    )


def _dropped(entry: Entry, drop: Drop, is_races_view: bool, winner: str | None) -> Entry:
    """A stop leaves a biased mean, so it has no interval."""
    entry = replace(entry, interval=None, dropped_after=drop.after, beaten_by=winner)
    if not is_races_view:
        return entry
    return replace(entry, mean=drop.mean, winners_mean=drop.winners_mean, n=drop.after)


def _test(lineup: Lineup, row: int, other: int, alpha: float) -> PairedTest | None:
    """The evidence on the scores of `row` less those of `other`."""
    if lineup.summary:
        return lineup.summary.test(*lineup.runs([other, row]), alpha, None)
    both = ~np.isnan(lineup.means[row] + lineup.means[other])
    if not both.any():
        return None
    old, new = lineup.scores[other][both], lineup.scores[row][both]
    clusters = None if lineup.clusters is None else lineup.clusters[both]
    return test_runs(lineup.paired(other, row), old, new, clusters, alpha)


def _test_unscored(lineup: Lineup, row: int, other: int) -> PairedTest | None:
    own, theirs = lineup.unscored[[row, other]]
    both = ~np.isnan(own + theirs)
    return paired_test(theirs[both], own[both], _UNSCORED_LEVEL) if both.any() else None


def _possible_loss(lineup: Lineup, row: int, other: int, level: float) -> float:
    if lineup.summary:
        runs, _ = lineup.runs([other, row])
        loss = lineup.summary.possible_loss(runs, level, _test(lineup, row, other, level))
    else:
        pairs = np.arange(lineup.means.shape[1])
        loss = possible_loss(lineup.paired(other, row), pairs, lineup.clusters, level)
    return math.inf if loss is None else loss


def _unevenly_scored(lineup: Lineup) -> set[int]:
    """Those that lack clearly more scores than another, so that the rest are no fair sample."""
    rows = [row for row, is_finished in enumerate(lineup.finished) if is_finished]
    lacking = {row: float(np.nansum(lineup.unscored[row])) for row in rows}
    fullest = min(rows, key=lacking.__getitem__, default=0)
    tests = {
        row: _test_unscored(lineup, row, fullest) for row in rows if lacking[row] > lacking[fullest]
    }
    return {row for row, test in tests.items() if test and test.p_value < _UNSCORED_LEVEL}


def _flattery(tests: list[PairedTest]) -> float | None:
    if not tests:
        return None
    # Half of a difference's variance is each side's own.
    noise = math.sqrt(sum(test.standard_error**2 for test in tests) / len(tests) / 2)
    return expected_highest(len(tests) + 1) * noise


def _warnings(
    lineup: Lineup, metric: str, unfinished: list[int], uneven: set[int], winners: dict[int, int]
) -> Iterator[str]:
    records = [each.record for each in lineup.results]
    failing = [row for row in unfinished if records[row].stop_reason == "failing"]
    unjudged = [row for row, each in enumerate(records) if each.drop and row not in winners]
    grids = {row: grid_of(each, metric) for row, each in enumerate(lineup.results)}
    codes = {row: grid.evaluator.code for row, grid in grids.items() if grid}
    first = min(codes, default=0)
    has_scores = [not np.isnan(means).all() for means in lineup.means]
    blank = [
        row for row in grids if any(has_scores) and lineup.finished[row] and not has_scores[row]
    ]
    for rows, message in (
        (failing, "Stopped, since every run failed: {}. A resume tries again."),
        (sorted({*unfinished} - {*failing}), "Unfinished, so no best is named: {}."),
        (unjudged, "Dropped by a race, and too short to judge here: {}."),
        (blank, "No score on this metric, so any rank is possible: {}."),
        (
            sorted(uneven - {*blank}),
            "Clearly more examples are unscored, so the rest are no fair sample: {}.",
        ),
        (
            [row for row, code in codes.items() if changed_parts(codes[first], code)],
            "Scored by other code than the first experiment, which may explain a gap: {}.",
        ),
        (
            [row for row, each in enumerate(records) if changed_user(records[0].task, each.task)],
            "Met another simulated user than the first experiment, which may explain a gap: {}.",
        ),
    ):
        if rows:
            yield message.format(words.listed(repr(records[row].name) for row in rows))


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
