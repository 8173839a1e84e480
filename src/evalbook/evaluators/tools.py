"""Compares the tool calls that a task made with the expected ones."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from evalbook.binding.evaluator import Evaluator
from evalbook.binding.identity import Identity
from evalbook.errors import DataError, UsageError, suggest
from evalbook.evaluators.cells import unpacked
from evalbook.evaluators.fields import Fields, parsed_if_json, unit_evaluator, verdict
from evalbook.evaluators.replies import Call, calls_in, calls_in_text
from evalbook.evaluators.structure import differences, listed
from evalbook.evaluators.written_calls import written_calls
from evalbook.jsonable import Json, to_json
from evalbook.records import EvaluationResult, Span
from evalbook.tracing.messages import messages_of
from evalbook.tracing.steps import (
    ends_in_a_call,
    requests_by_step,
    requests_of,
    role_of,
    tool_calls_in,
)
from evalbook.tracing.task_trace import TaskTrace, steps_of

_CHOICES = {"source": ("output", "trace"), "match": ("exact", "subset", "superset")}
_DEFAULTS = {"source": "output", "match": "exact", "arguments": True, "forbidden": []}


def tool_calls(
    ordered: bool = False,
    *,
    source: Literal["output", "trace"] = "output",
    match: Literal["exact", "subset", "superset"] = "exact",
    arguments: bool = True,
    forbidden: Iterable[str] = (),
    name: str = "tool_calls",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """1 when the calls that were made have the expected names and arguments.

    The expected value, and the output, may be a model's response or messages, or a list of calls.

    Args:
        ordered: Whether the order counts. A trace's parallel calls may still come in any order.
        source: `"trace"` scores the tools that really ran, whatever the task returns.
        match: `"subset"` allows expected calls to be missing, and `"superset"` allows further ones.
        arguments: `False` compares names alone, and then a list of names can be expected.
        forbidden: The names of tools, any call of which scores 0.
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> reply = {"content": [{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]}
    >>> wanted = [{"name": "weather", "arguments": {"city": "Oslo"}}]
    >>> tool_calls()(output=reply, expected=wanted).score
    1.0
    """
    fields = Fields(output_key, expected_key, unwrap=False)
    banned = sorted([forbidden] if isinstance(forbidden, str) else set(forbidden))
    chosen = {"source": source, "match": match, "arguments": arguments, "forbidden": banned}
    for option, choices in _CHOICES.items():
        if chosen[option] not in choices:
            advice = suggest(str(chosen[option]), choices)
            raise UsageError(f"{option}={chosen[option]!r} is unknown. {advice}")
    if source == "trace" and output_key is not None:
        raise UsageError('With source="trace" the output is not read. Leave out output_key.')

    def scored(given: list[Call], wanted: list[Call]) -> EvaluationResult:
        if not arguments:
            given, wanted = ([c._replace(arguments=None) for c in each] for each in (given, wanted))
        problems = [f"Forbidden: {call}" for call in given if call.name in banned]
        problems += _mismatches(given, wanted, match)
        if not problems and ordered:
            problems += _out_of_order(given, wanted, match)
        made = ", ".join(call.name for call in given) or "no tool"
        return verdict(not problems, listed(problems) or f"Called {made}, as expected.")

    def from_trace(trace: TaskTrace, wanted: list[Call]) -> EvaluationResult:
        given = _traced_calls(trace, arguments)
        result, unsure = scored(given, wanted), _unconfirmed(trace, wanted, banned)
        if unsure and scored(given + unsure, wanted).score != result.score:
            raise DataError(
                f"The model asked for {unsure[0]}, and the trace does not show whether it ran. "
                "Give the tool a span, or return the model's reply and score the output."
            )
        return result

    def evaluate(output: Json, expected: Json, trace: Sequence[Span] = ()) -> EvaluationResult:
        only_bans = expected is None and banned and match == "superset"
        wanted = [] if only_bans else _expected_calls(fields.expected(expected), arguments)
        if source == "trace":
            return from_trace(TaskTrace(trace), wanted)
        given, traced = _returned_calls(fields.output(to_json(output, "output")), trace)
        if traced and not wanted and match != "superset":
            return verdict(False, f"Expected no call, and the trace shows {traced}.")
        if traced:
            raise DataError(
                f"The output has no tool call, but the trace shows {traced}. Have the task "
                'return its messages or its list of calls, or pass source="trace".'
            )
        return scored(given, wanted)

    settings = {option: value for option, value in chosen.items() if value != _DEFAULTS[option]}
    identity = Identity("tool_calls", {"fields": fields, "ordered": ordered, **settings}, version=3)
    return unit_evaluator(evaluate, name, identity)


def _expected_calls(expected: Json, with_arguments: bool) -> list[Call]:
    expected = unpacked(parsed_if_json(expected))
    if isinstance(expected, list) and expected and all(type(each) is str for each in expected):
        if with_arguments:
            raise DataError("The expected value lists only names. Pass arguments=False.")
        return [Call(name, None) for name in expected]
    return list(calls_in(expected, "expected value"))


def _traced_calls(trace: TaskTrace, with_arguments: bool) -> list[Call]:
    if not {"model", "tool"}.intersection(map(role_of, steps_of(trace))):
        raise DataError(
            "The trace holds no model call or tool call. Instrument the client or framework."
        )
    for call in trace.tool_calls if with_arguments else ():
        if call.arguments is None:
            raise DataError(
                f"The trace lacks the arguments of {call.name}. Have the instrumentor record "
                "content, or pass arguments=False."
            )
    return [Call(call.name, call.arguments, call.turn) for call in trace.tool_calls]


def _unconfirmed(trace: TaskTrace, wanted: list[Call], banned: list[str]) -> list[Call]:
    """Calls that a model asked for, and that may have run unseen.

    One that no example speaks of is left out after others ran, since that is how many frameworks
    ask for a structured answer.
    """
    steps = steps_of(trace)
    asked = [
        Call(each.name, each.arguments) for step in requests_by_step(steps) for each in step or ()
    ]
    names = set(banned)
    if not any(role_of(span) == "tool" for span in steps):
        asked = asked or written_calls([messages_of("output", each.attributes) for each in steps])
        names.update(call.name for call in (wanted if trace.tool_calls else asked))
    unseen, ran = [], Counter(call.name for call in trace.tool_calls)
    for call in asked:
        ran[call.name] -= 1
        if ran[call.name] < 0 and call.name in names:
            unseen.append(call)
    return unseen


def _returned_calls(reply: Json, trace: Sequence[Span]) -> tuple[list[Call], str]:
    """The reply's calls and, if it is silent on them, the names of those in the trace."""
    is_text = reply is None or isinstance(reply, str)
    given = calls_in_text(reply) if is_text else list(calls_in(reply, "output"))
    given = given or written_calls(reply)
    if given or reply == []:
        return given, ""
    steps = steps_of(list(trace))
    names = [call.name for call in tool_calls_in(steps)]
    names = names or [each.name for span in steps for each in requests_of(span)]
    return given, ", ".join(names) or ("a call" if any(map(ends_in_a_call, steps)) else "")


def _differences(given: Call, wanted: Call) -> Iterator[str]:
    arguments = _without_absent_nulls(wanted.arguments, given.arguments)
    return differences(given.arguments, arguments, given.name)


def _matches(given: Call, wanted: Call) -> bool:
    return given.name == wanted.name and not any(_differences(given, wanted))


def _without_absent_nulls(wanted: Json, given: Json) -> Json:
    """Parquet and polars give each row the keys of every other row, as nulls."""
    if isinstance(wanted, dict) and isinstance(given, dict):
        return {
            key: _without_absent_nulls(each, given.get(key))
            for key, each in wanted.items()
            if each is not None or key in given
        }
    if isinstance(wanted, list) and isinstance(given, list):
        return [*map(_without_absent_nulls, wanted, given), *wanted[len(given) :]]
    return wanted


def _mismatches(given: list[Call], wanted: list[Call], match: str) -> Iterator[str]:
    extra, missing = list(given), []
    # A call with fewer nulls has fewer matches, so it chooses first.
    for call in sorted(wanted, key=lambda call: repr(call.arguments).count("None")):
        place = next((n for n, each in enumerate(extra) if _matches(each, call)), None)
        if place is None:
            missing.append(call)
        else:
            del extra[place]
    for call in missing:
        place = next((n for n, each in enumerate(extra) if each.name == call.name), None)
        if place is not None:
            yield from _differences(extra.pop(place), call)
        elif match != "subset":
            yield f"Missing: {call}"
    yield from (f"Unexpected: {call}" for call in extra if match != "superset")


def _out_of_order(given: list[Call], wanted: list[Call], match: str) -> Iterator[str]:
    """For calls that are right as a set. Each takes its earliest match that the order leaves."""
    made = [(at if call.turn is None else call.turn, call) for at, call in enumerate(given)]
    if match == "exact" and len(dict(made)) == len(given):
        for place, (call, other) in enumerate(zip(given, wanted, strict=True), 1):
            if not _matches(call, other):
                yield f"Call {place} is {call}, expected {other}"
        return
    due = list(enumerate(wanted))
    each_of, among = (made, due) if match == "subset" else (due, made)
    for _, group in itertools.groupby(each_of, key=lambda each: each[0]):
        reached = 0
        for _, call in group:
            pairs = ((each, (call, each[1]) if among is due else (each[1], call)) for each in among)
            found = next((each for each, pair in pairs if _matches(*pair)), None)
            if found is None:
                yield f"Out of order: {call}"
                return
            among.remove(found)
            reached = max(reached, found[0])
        among[:] = [each for each in among if each[0] >= reached]
