"""The one-file reports and the notebook's display, read through the store protocol alone."""

from collections.abc import Callable, Iterable

from evalbook.analysis.changes import Stored
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.display import Reported
from evalbook.analysis.explanation import EXAMPLES_SHOWN, Explanation
from evalbook.analysis.gists import Column
from evalbook.analysis.optimization import Optimization
from evalbook.analysis.ranking import Ranking
from evalbook.analysis.results import load_results
from evalbook.analysis.summary import Summary, summarise
from evalbook.report.blocks import Block, Headline, Line
from evalbook.report.explanation import search
from evalbook.report.html import comparison, experiment, optimization, ranking
from evalbook.report.html.comparison import Listing, Place
from evalbook.report.html.environment import environment, inline_style_policy, stylesheet
from evalbook.report.html.explanation import Explained, explained
from evalbook.report.html.values import embedding, without_embedded

MAX_BYTES = 4_000_000
"""Without the attachments, which have room of their own."""

_ATTACHMENT_BYTES = {"report": 15_000_000, "notebook": 1_000_000}
_MAX_ENTRIES = 200
_MAX_CASES = 20
_INPUTS_COMPARED = 20
_MAX_ERRORS_READ = 1000
_VALUE_CHARACTERS = 3000
_NOTEBOOK_ENTRIES = 3
_NOTEBOOK_CHARACTERS = 600


def render(result: Reported, blocks: Iterable[Block], frame: str) -> str:
    """A result with plots or diffs has a template of its own, and any other shows its blocks."""
    match result, frame:
        case Comparison() as found, "report":
            return _comparison_report(found)
        case Comparison() as found, _:
            return _comparison_in_notebook(found)
        case Ranking() as ranked, _:
            return _ranking(ranked, blocks, frame)
        case Optimization() as searched, _:
            return _optimization(searched, frame)
        case Summary() as summary, _:
            return _render("summary", frame, **experiment.overview(summary))
    blocks = list(blocks)
    headline = next(each for each in blocks if isinstance(each, Headline))
    return _render("blocks", frame, blocks=blocks, headline=headline)


def experiment_report(stored: Stored, explanation: Explanation) -> str:
    store, record = stored
    results = load_results(store, record)
    context = experiment.overview(summarise(results)) | {
        "record": record,
        "explained": _explained(explanation),
        "distributions": experiment.distributions(results),
        "errors": experiment.sample_errors(store, results, _MAX_ERRORS_READ),
        "errors_read": _MAX_ERRORS_READ,
        "limit": _VALUE_CHARACTERS,
    }

    first = experiment.weakest_runs(store, results, _INPUTS_COMPARED)
    context["asked"] = Column((each.example.input for each in first), 160)

    def report(count: int) -> str:
        entries = experiment.weakest_runs(store, results, count)
        return _render("experiment", "report", entries=entries, shown=count, **context)

    return _within_size(report, min(_MAX_ENTRIES, int(results.runs.present.sum())))


def _ranking(found: Ranking, blocks: Iterable[Block], frame: str) -> str:
    answers = [each.text for each in blocks if isinstance(each, Line)]
    context = ranking.overview(found) | {"answers": answers}

    def report(count: int) -> str:
        scores = ranking.score_table(found, 0, count, only_disagreements=True)
        return _render("ranking", frame, scores=scores, **context)

    if frame == "report":
        return _within_size(report, _MAX_ENTRIES)
    return _render("ranking", frame, scores=None, **context)


def _optimization(found: Optimization, frame: str) -> str:
    context = optimization.overview(found)

    def report(limit: int) -> str:
        return _render("optimization", frame, limit=limit, **context)

    return _within_size(report, optimization.MOST_CHARACTERS)


def _comparison_report(found: Comparison) -> str:
    """The worst regressions, then those of every other metric, then the improvements."""
    places = comparison.worst_places(found)
    places += (Place(name) for name, each in found.metrics.items() if each.regressed)
    places += (Place(name, improved=True) for name, each in found.metrics.items() if each.improved)
    places = list(dict.fromkeys(places))
    context = comparison.overview(found) | {"explained": _explained(search(found, "full"))}

    def report(count: int) -> str:
        lists = _listings(found, places, count, _VALUE_CHARACTERS)
        return _render("comparison", "report", lists=lists, limit=_VALUE_CHARACTERS, **context)

    return _within_size(report, max(1, _MAX_ENTRIES // max(2, len(places))))


def _comparison_in_notebook(found: Comparison) -> str:
    limit = _NOTEBOOK_CHARACTERS
    lists = _listings(found, comparison.worst_places(found), _NOTEBOOK_ENTRIES, limit)
    shown = _explained(search(found, "quick"), EXAMPLES_SHOWN)
    context = comparison.overview(found) | {"explained": shown}
    return _render("comparison", "notebook", lists=lists, limit=limit, **context)


def _explained(found: Explanation | None, count: int = _MAX_CASES) -> Explained | None:
    return explained(found, count) if found and (found.searched or found.symptoms) else None


def _listings(found: Comparison, places: list[Place], count: int, limit: int) -> list[Listing]:
    return [comparison.listing(found, place, 0, count, limit) for place in places]


def _render(subject: str, frame: str, **context: object) -> str:
    template = environment().get_template(f"{subject}.html")
    policy = f"{inline_style_policy()}; form-action 'none'"
    with embedding(_ATTACHMENT_BYTES[frame]):
        return template.render(context, frame=f"{frame}.html", style=stylesheet(), policy=policy)


def _within_size(report: Callable[[int], str], count: int) -> str:
    """Escapes and marks can swell a text many times over, so only the result tells its size."""
    while len(without_embedded(document := report(count)).encode()) > MAX_BYTES and count:
        count //= 2
    return document
