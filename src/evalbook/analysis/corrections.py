"""Which labels correct which metric of a comparison, and which runs to label next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from evalbook.analysis.differences import Difference
from evalbook.analysis.doubts import Doubt
from evalbook.analysis.labelled import LabelledPairs, LabelledRuns, why_unpaired, why_unreadable
from evalbook.analysis.pairing import PairedScores, Pairing
from evalbook.analysis.results import Indices, Results, load_results
from evalbook.errors import UsageError, suggest
from evalbook.records import Run
from evalbook.rows.results import IN_A_PAIR, RunKey
from evalbook.store.paging import chunks, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery

LabelNames: TypeAlias = Mapping[str, str] | Literal[False] | None
"""For each metric, the name of its labels. By default `METRIC_human`, and `False` ignores all."""


def labels_name(metric: str, names: LabelNames) -> str | None:
    return None if names is False else (names or {}).get(metric, f"{metric}_human")


def require_label_names(names: object, *sides: Results) -> None:
    if names is None or names is False:
        return
    if not isinstance(names, Mapping):
        raise UsageError(
            "labels gives each metric the name of its labels, as in {'correct': 'review'}, or is "
            f"False to ignore all. It cannot be {names!r}."
        )
    known = dict.fromkeys(name for side in sides for name in side.metrics)
    for name in (*names.keys(), *names.values()):
        if name not in known:
            raise UsageError(f"labels names {name!r}, which is no metric. {suggest(name, known)}")


class Corrector:
    """All that a comparison does with labels."""

    def __init__(
        self,
        sides: tuple[Results, Results],
        pairing: Pairing,
        scores: Mapping[str, PairedScores],
        names: LabelNames,
        *,
        stopped_early: bool,
    ) -> None:
        self._sides, self._pairing, self._names = sides, pairing, names
        self._worst = {
            metric: each.worst
            for metric, each in scores.items()
            if all(is_correctable(side, metric) for side in sides)
        }
        self._labelled = {
            metric: self._pairs_of(metric, sides)
            for metric in self._worst
            if any(labels_name(metric, names) in side.metrics for side in sides)
        }
        stop = "the candidate stopped early, on the evaluator's scores" if stopped_early else None
        self._obstacles = {
            metric: why for metric, each in self._labelled.items() if (why := stop or each.obstacle)
        }

    @property
    def can_check(self) -> bool:
        """Whether a round of labels could correct any metric."""
        return bool(self._worst) and not why_unpaired(self._sides)

    @property
    def judged_by_models(self) -> list[str]:
        grids = self._sides[1].metrics
        return [each for each in self._worst if grids[each].evaluator.kind == "LLM"]

    def unchecked(self, found: Mapping[str, Difference]) -> list[str]:
        """The metrics that a model judged, and on which people have labelled no pair."""
        judged = self.judged_by_models if self._names is not False and self.can_check else []
        return [each for each in judged if not found[each].labels and each not in self._obstacles]

    def corrected(
        self, found: Mapping[str, Difference], pairs: Indices, alpha: float, level: float
    ) -> dict[str, Difference]:
        usable = self._labelled.keys() - self._obstacles.keys()
        return {
            name: self._labelled[name].corrected(each, pairs, alpha, level)
            if name in usable
            else each
            for name, each in found.items()
        }

    def doubts(self) -> Iterator[Doubt]:
        """The candidate's labels may show a loss, so being unreadable must not pass a check."""
        for metric, pairs in self._labelled.items():
            if pairs.name in self._sides[1].metrics and why_unreadable(pairs.name, pairs.sides):
                yield Doubt(f"{pairs.name} can be read", self._warning(metric))

    def warnings(self) -> Iterator[str]:
        doubted = {each.message for each in self.doubts()}
        return (each for each in map(self._warning, self._obstacles) if each not in doubted)

    def _warning(self, metric: str) -> str:
        name = self._labelled[metric].name
        return f"The labels {name!r} cannot correct {metric!r}: {self._obstacles[metric]}."

    def labelled_pairs(self, metric: str) -> LabelledPairs | None:
        return self._labelled.get(metric)

    def _pairs_of(self, metric: str, sides: Sequence[Results]) -> LabelledPairs:
        name = labels_name(metric, self._names or None) or ""
        runs = LabelledRuns.load(sides, metric, name, self._worst[metric])
        return LabelledPairs(name, runs, self._pairing)

    def to_label(
        self, metric: str | None, pairs: Indices, count: int
    ) -> list[tuple[RunKey, RunKey]]:
        """It reads the labels anew, since some may have been added."""
        chosen = (
            next(iter([*self.judged_by_models, *self._worst]), "") if metric is None else metric
        )
        if chosen not in self._worst:
            raise UsageError(
                f"Labels correct an evaluator's scores on both sides, and {chosen!r} has none. "
                f"{suggest(str(chosen), self._worst)}"
                if chosen
                else "No evaluator has scored both sides, so there is nothing to label."
            )
        now = tuple(load_results(side.store, side.record) for side in self._sides)
        return self._pairs_of(chosen, now).to_label(pairs, count)

    def runs(self, keys: list[tuple[RunKey, RunKey]]) -> list[tuple[Run, Run]]:
        found: dict[RunKey, Run] = {}
        for at, side in enumerate(self._sides):
            for ordinals in chunks({pair[at].ordinal for pair in keys}):
                for page in run_pages(side.store, RunQuery(side.record.id, ordinals)):
                    for row, evaluations in with_evaluations(side.store, page):
                        found[row.key] = side.handle_on(row.to_record(evaluations))
        for run in found.values():
            object.__setattr__(run, IN_A_PAIR, True)  # For `add_evaluation` to store.
        return [(found[old], found[new]) for old, new in keys]


def is_correctable(results: Results, metric: str) -> bool:
    grid = results.metrics.get(metric)
    return bool(grid and grid.has_scores and not grid.by_people)
