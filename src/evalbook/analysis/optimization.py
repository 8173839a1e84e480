"""What a search for better prompts found, and whether examples that it never saw bear it out."""

from dataclasses import dataclass, fields

from evalbook.analysis.comparison import Comparison
from evalbook.analysis.differences import Verdict
from evalbook.analysis.display import Reported
from evalbook.rows.experiments import Candidate, Direction, ExperimentRecord
from evalbook.values import Json


@dataclass(frozen=True, repr=False)
class Optimization(Reported):
    """The best parameters that a search found. Printed, it opens with the held-out verdict."""

    id: str
    """Also that of the experiment which stands for it: the best, on the held-out examples."""
    name: str
    verdict: Verdict
    params: dict[str, Json]
    """The best that the search found, whatever the verdict."""
    comparison: Comparison | None
    """The original against the best, on the held-out examples. `None` if nothing was found."""
    candidates: list[Candidate]
    """Those that the search kept, the original first: `params`, `parent`, `score` and `runs`."""
    best: int
    """A place in `candidates`."""
    metric: str | None
    direction: Direction
    model: str
    held_out: int
    scored_on: int
    """How many examples a candidate's `score` is over."""
    use: int | None
    """From 1, which use of these held-out examples it was. `None` if they were not used."""
    replies: int
    unsound: int
    """The writer's replies that were rejected without a run."""
    runs: int
    cost: float | None
    """Paid for the search, the writer and the test together. `None` if a price is unknown."""
    ending: str | None
    """Why the search went no further. `None` if it has not ended."""
    projection: str | None = None
    """What a dry run expects of the real one."""

    @classmethod
    def of(cls, record: ExperimentRecord, comparison: Comparison | None) -> "Optimization":
        search = record.search
        assert search
        found_nothing = search.ending and not search.best
        untested: Verdict = "inconclusive" if found_nothing else "incomplete"
        return cls(
            id=record.id,
            name=record.name,
            verdict=comparison.verdict if comparison else untested,
            params=search.candidates[search.best].params if search.candidates else search.original,
            comparison=comparison,
            candidates=search.candidates,
            best=search.best,
            metric=search.metric,
            direction=search.direction,
            model=search.model,
            held_out=record.example_count,
            scored_on=len(search.scoring),
            use=search.use,
            replies=search.replies,
            unsound=search.unsound,
            runs=search.runs,
            cost=search.cost,
            ending=search.ending,
        )

    def _fields(self) -> object:
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        return found | {"comparison": self.comparison and self.comparison.to_dict()}


def level_of(use: int, alpha: float) -> float:
    """For one use of held-out examples. Half of each level is for gains, and those sum to alpha."""
    return 2 * alpha / (use * (use + 1))
