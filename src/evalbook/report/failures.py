"""Failures as a list to read, with room for each value."""

from collections.abc import Iterator, Sequence

from evalbook import words
from evalbook.analysis.failures import Failure
from evalbook.analysis.gists import Column, contrasted
from evalbook.report.blocks import Block, Headline, Notes, Toned
from evalbook.report.comparison_words import amounts

_WIDTH = 145
_REASON_WIDTH = 600


def view(failures: Sequence[Failure], total: int, noun: str, metric: str) -> Iterator[Block]:
    where = f"in {words.name(metric)}"
    if not failures:
        yield Headline(f"No {noun}s {where}.")
    elif len(failures) < total:
        shown = f"The worst {len(failures):,} of {words.count(total, noun)} {where}"
        yield Headline(f"{shown}. For more, raise --limit.")
    else:
        yield Headline(f"{words.count(total, noun)} {where}.")
    asked = Column((each.example.input for each in failures), _WIDTH)
    yield from (Notes(list(_lines(each, asked))) for each in failures)


def _lines(failure: Failure, asked: Column) -> Iterator[str]:
    example, change = failure.example, failure.change
    outputs = [change.baseline_output, failure.output] if change else [failure.output]
    *before, output, expected = contrasted(outputs, example.output, _WIDTH)
    scores = [change.baseline, change.candidate] if change else [failure.score]
    known = amounts(failure.metric, *(each for each in scores if each is not None))
    scored = f"scored {' to '.join(known)}" if known else "has no score"
    yield Toned(f"{words.name(example.id)} {scored} (run {failure.run_id})", "notable")
    yield f"  input     {asked(example.input)}"
    if example.output is not None:
        yield f"  expected  {expected}"
    yield from (f"  baseline  {each}" for each in before)
    yield f"  output    {output}"
    if failure.reason:
        yield f"  reason    {words.brief(failure.reason, _REASON_WIDTH)}"
