"""The view of a ranking."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.ranking import Entry, Ranking
from evalbook.analysis.results import LATENCY
from evalbook.report.blocks import Block, Headline, Line, Notes, Table
from evalbook.report.comparison_words import MAX_SLICE_ROWS, amount, change

_MAX_NAMED = 3


def view(ranking: Ranking, compact: bool, margin: float | None = None) -> Iterator[Block]:
    """With a `margin`, it also names the cheapest."""
    yield Headline(headline(ranking))
    yield _entry_table(ranking)
    yield dropped_table(ranking)
    if len(ranking.effects) > 1:  # With one parameter, the entries say the same.
        yield _effect_table(ranking)
    yield slice_table(ranking)
    yield Notes(notes(ranking))
    if margin is not None:
        yield Line(cheapest_line(ranking, margin))


def headline(ranking: Ranking) -> str:
    """What to pick, or why that cannot be told, in one sentence."""
    metric, examples = words.name(ranking.metric), words.count(ranking.paired, "example")
    contenders = [each for each in ranking.contenders if each.n]
    if not contenders:
        return f"Nothing can be ranked: no example has a score for {metric} in every experiment."
    first, mean = label(ranking, contenders[0]), amount(ranking.metric, contenders[0].mean)
    if ranking.best:
        judged = [
            each
            for each in ranking.entries
            if not each.dropped_after or each.winners_mean is not None
        ]
        among = f"{len(judged):,}"
        if len(judged) < len(ranking.entries):
            among += " that can be judged"
        return f"Pick {first}: on {examples} it is the best of {among}, with {metric} at {mean}."
    if len(contenders) == 1:
        return f"No best is named yet: {first} leads on {metric}, but see the warning below."
    question = (
        f"On {examples}, the data cannot tell which of {len(contenders):,} contenders is best"
    )
    if not (needed := ranking.examples_needed):
        return f"{question}, nor how many examples would."
    about = words.examples_needed(needed, ranking.paired)
    second = label(ranking, contenders[1])
    return f"{question}: telling {first} from {second} would take about {about}."


def notes(ranking: Ranking) -> list[str]:
    lines = [f"Warning: {warning}" for warning in ranking.warnings]
    if ranking.unpaired:
        left_out = words.count(ranking.unpaired, "example")
        lines.append(f"Left out: {left_out} that an experiment lacks, or has in another form.")
    if replayed := sum(int((e.runs.cached_calls > 0).sum()) for e in ranking._lineup.results):
        lines.append(
            f"Latency leaves out {words.count(replayed, 'run')} that had a call replayed. To "
            "measure it fairly, run with cache=False (--no-cache)."
        )
    if ranking.flattery:
        lines.append(
            f"The top mean of {len(ranking.contenders):,} contenders is flattered by chance, by up "
            f"to about {amount(ranking.metric, ranking.flattery)}, so expect less on new data."
        )
    if len(ranking.contenders) > 1 and any(each.cost is not None for each in ranking.entries):
        lines.append("To choose by cost, ask for the cheapest within a margin.")
    return lines


def cheapest_line(ranking: Ranking, margin: float) -> str:
    within = f"shown to lose at most {amount(ranking.metric, margin)} to every other"
    if entry := ranking.cheapest(margin):
        cost = words.dollars(entry.cost)
        return f"The cheapest that is {within} is {label(ranking, entry)}, at {cost} a run."
    return f"No experiment of known cost is {within}."


def label(ranking: Ranking, entry: Entry) -> str:
    """Within one sweep, a variant goes without the sweep's name."""
    return _label(ranking, entry.experiment.name, entry.experiment.id)


def costs(entries: list[Entry]) -> list[str]:
    column = [each.cost for each in entries]
    return ["–" if each is None else words.dollars(each, column) for each in column]


def sweep_name(ranking: Ranking) -> str | None:
    """If all the entries are of one sweep."""
    first, *others = (each.record.sweep for each in ranking._lineup.results)
    return first.name if first and all(each and each.id == first.id for each in others) else None


def _entry_table(ranking: Ranking) -> Table:
    """Without those that were dropped."""
    entries = [each for each in ranking.entries if not each.dropped_after]
    columns = {
        ">rank": [_rank(each) for each in entries],
        "experiment": [label(ranking, each) for each in entries],
        f">{words.directed(ranking.metric, ranking.direction)}": [
            amount(ranking.metric, each.mean) for each in entries
        ],
        f">{words.confidence(ranking.alpha)} interval": [
            interval(ranking.metric, each.interval) for each in entries
        ],
        ">n": [f"{each.n:,}" for each in entries],
        ">failed": [f"{each.failed:,}" for each in entries],
        ">cost a run": costs(entries),
        ">median latency": [amount(LATENCY, each.latency) for each in entries],
    }
    if not any(each.failed for each in entries):
        del columns[">failed"]
    if all(each.cost is None for each in entries):
        del columns[">cost a run"]
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def dropped_table(ranking: Ranking) -> Table:
    rows = [
        (
            label(ranking, each),
            words.count(each.dropped_after, "example"),
            amount(ranking.metric, None if each.winners_mean is None else each.mean),
            _label(ranking, each.beaten_by) if each.beaten_by else "–",
            amount(ranking.metric, each.winners_mean),
        )
        for each in ranking.entries
        if each.dropped_after
    ]
    return Table(("dropped", ">after", ">its mean", "beaten by", ">whose mean was"), rows)


def _effect_table(ranking: Ranking) -> Table:
    rows = [
        (
            words.name(name),
            words.brief(value, 40),
            amount(ranking.metric, effect.mean),
            change(ranking.metric, effect.difference),
            interval(ranking.metric, effect.interval),
            words.p_value(effect.p_value),
        )
        for name, effects in ranking.effects.items()
        for value, effect in effects.items()
    ]
    return Table(("parameter", "value", ">mean", ">from the first", ">interval", ">adj. p"), rows)


def slice_table(ranking: Ranking) -> Table:
    """The largest slices."""
    largest = sorted(ranking.slices.items(), key=lambda each: -each[1].paired)[:MAX_SLICE_ROWS]
    rows = []
    for value, part in largest:
        named = [
            f"{label(ranking, each)} {amount(ranking.metric, each.mean)}"
            for each in part.contenders[:_MAX_NAMED]
        ]
        if more := len(part.contenders) - len(named):
            named.append(f"and {more:,} more")
        rows.append((words.name(value), f"{part.paired:,}", "; ".join(named)))
    if hidden := len(ranking.slices) - len(largest):
        rows.append((f"and {words.count(hidden, 'smaller slice')}", "", ""))
    return Table((f"by {words.name(ranking.by)}", ">n", "contenders"), rows)


def _label(ranking: Ranking, name: str, id: str = "") -> str:
    records = [each.record for each in ranking._lineup.results]
    suffix = f" ({id})" if id and sum(each.name == name for each in records) > 1 else ""
    if sweep := sweep_name(ranking):
        name = name.removeprefix(f"{sweep}/")
    return words.name(name) + suffix


def _rank(entry: Entry) -> str:
    return "–".join(map(str, dict.fromkeys(entry.rank)))


def interval(metric: str, ends: tuple[float, float] | None) -> str:
    return f"[{amount(metric, ends[0])}, {amount(metric, ends[1])}]" if ends else "–"
