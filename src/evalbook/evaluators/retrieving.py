"""Scores a ranked list of documents against the relevant ones, as trec_eval does."""

import math
import re
from collections.abc import Collection, Sequence

from evalbook.arguments import require_count
from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError
from evalbook.evaluators.fields import Fields, quoted, unit_evaluator, unpacked, unwrapped
from evalbook.records import EvaluationResult, Span
from evalbook.tracing.steps import role_of
from evalbook.tracing.task_trace import TaskTrace, steps_of
from evalbook.values import Json, to_json

_SEPARATOR = re.compile(r"[,;|\s]|^\[")
_ID_KEY = re.compile(r"_?id|pid|(doc(ument)?|corpus|passage|chunk)[-_ ]?(id|no)", re.I)
_GRADE_KEY = re.compile(r"(?i)(is_)?(grade|rel|relevan(ce|t)|score|rating|label|gain|selected)")
_FIELD_NAME = re.compile(rf"(.*[-_ ])?({_ID_KEY.pattern}|ids|relevant|expected|gold)", re.I)
_GRADES = range(5)


def retrieval(
    k: int = 10,
    *,
    name: str = "retrieval",
    output_key: str | None = None,
    expected_key: str | None = None,
) -> Evaluator:
    """`recall@k`, `precision@k`, `ndcg@k`, `reciprocal_rank` and `average_precision`.

    The ranked ids are the output if that is a list, and else those of the trace's retriever span.
    The expected value is one id, a list of ids or of dicts with an id and a grade, or
    `{id: grade}`.

    A grade above 0 is relevant, and is the gain in nDCG. An example with no relevant id is skipped.
    A repeated id counts once, and nothing retrieved scores 0.

    Args:
        k: How many of the first results count. The last two metrics read the whole list.
        name: Any other than the default comes before each metric's, as in `reranked.ndcg@10`.
        output_key: The field of the output that holds the ids.
        expected_key: The field of the expected value that holds the relevant ones.

    >>> [(each.name, each.score) for each in retrieval(2)(output=["a", "b"], expected=["b"])][:2]
    [('recall@2', 1.0), ('precision@2', 0.5)]
    """
    require_count("k", k, least=1)
    fields = Fields(output_key, expected_key, unwrap=False)
    prefix = "" if name == "retrieval" else f"{name}."

    def evaluate(
        output: Json, expected: Json, trace: Sequence[Span] = (), dataset_row: Json = None
    ) -> list[EvaluationResult]:
        judged = _inner(fields.expected(expected))
        grades = {
            id: grade for id, grade in _grades(judged, dataset_row or {}).items() if grade > 0
        }
        if not grades:
            return []
        found = _inner(fields.output(to_json(output, "output")))
        ids = _ranked_ids(found, TaskTrace(trace if output_key is None else ()))
        _require_ids(judged, grades, ids)
        gains = [grades.get(each, 0) for each in dict.fromkeys(ids)]
        ranks = [rank for rank, gain in enumerate(gains, 1) if gain]
        within = sum(rank <= k for rank in ranks)
        scores = {
            f"recall@{k}": within / len(grades),
            f"precision@{k}": within / k,
            f"ndcg@{k}": min(1, _dcg(gains[:k]) / _dcg(sorted(grades.values(), reverse=True)[:k])),
            "reciprocal_rank": 1 / ranks[0] if ranks else 0,
            "average_precision": sum(n / rank for n, rank in enumerate(ranks, 1)) / len(grades),
        }
        places = f"at {', '.join(map(str, ranks[:20]))}{', …' * (len(ranks) > 20)}"
        why = f"{len(ranks):,} of {len(grades):,} relevant are among the {len(gains):,} results"
        why += f", {places}." if ranks else "."
        return [
            EvaluationResult(float(each), None, why, name=prefix + key)
            for key, each in scores.items()
        ]

    settings = {"fields": fields, "k": int(k), "prefix": prefix}
    return unit_evaluator(evaluate, name, Identity("retrieval", settings, version=2))


def _inner(value: Json) -> Json:
    """`{"relevant": [...]}` stands for its list, but `{"d1": 2}` is one graded id."""
    value = unpacked(value)
    inside = unpacked(unwrapped(value))
    return inside if isinstance(inside, list | dict) else value


def _grades(judged: Json, row: Collection[str]) -> dict[str, float]:
    """`row` has the names of the example's columns, which are no ids."""
    if isinstance(judged, list):
        return dict(map(_judgement, judged))
    if not isinstance(judged, dict):
        if isinstance(judged, str) and _SEPARATOR.search(judged.strip()):
            raise DataError(
                f'{quoted(judged)} may be one id or several. Write ["a", "b"], as JSON.'
            )
        return {} if judged is None or not str(judged).strip() else {_id(judged): 1}
    names = [key for key in judged if key in row or _FIELD_NAME.fullmatch(key)]
    if names and len(judged) == 1:
        return _grades(unwrapped(judged), ())
    if any(_ID_KEY.fullmatch(key) and not isinstance(judged[key], list) for key in judged):
        return dict([_judgement(judged)])
    if names:
        raise DataError(
            f"The expected value has several fields: {quoted(list(judged))}. Name the one that "
            "holds the ids with expected_key=, or write {id: grade}."
        )
    # Parquet and polars give each row the keys of every other row, as nulls.
    return {_id(key): _grade(key, grade) for key, grade in judged.items() if grade is not None}


def _judgement(document: Json) -> tuple[str, float]:
    """A document that is listed without a grade is relevant."""
    id = _id(document)
    keys = list(filter(_GRADE_KEY.fullmatch, document)) if isinstance(document, dict) else []
    if len(keys) > 1:
        raise DataError(f"The grade of {id!r} may be any of {quoted(keys)}. Keep one.")
    return id, _grade(id, document[keys[0]]) if keys else 1


def _grade(id: str, grade: Json) -> float:
    if not isinstance(grade, int | float):
        raise DataError(
            f"The grade of {id!r} is {quoted(grade)}, not a number. If the ids are in one field, "
            "name it with expected_key=."
        )
    return grade


def _require_ids(judged: Json, grades: dict[str, float], ranked: list[str]) -> None:
    """Refuse numbers that may be grades where they were read as ids, or the other way round."""
    if isinstance(judged, list) and len(judged) > 1 and all(each in _GRADES for each in judged):
        if len(set(judged)) < len(judged) or (ranked and not any(map(str.isdecimal, ranked))):
            raise DataError(f"{quoted(judged)} looks like grades, not ids. Write {{id: grade}}.")
    elif isinstance(judged, dict) and len(judged) == 1:
        ((key, value),) = judged.items()
        if key.isalpha() and key in grades and key not in ranked and str(value) in ranked:
            raise DataError(
                f"In {quoted(judged)}, {value} may be a grade or an id. If it is the id, pass "
                f"expected_key={key!r}."
            )


def _ranked_ids(output: Json, trace: TaskTrace) -> list[str]:
    if isinstance(output, list):
        return list(map(_id, output))
    if any(role_of(span) == "retriever" for span in steps_of(trace)):
        if any(each.id is None for each in trace.documents):
            raise DataError("The retriever's span has documents without ids. Return the ids.")
        return [_id(str(each.id)) for each in trace.documents]
    if output is None:
        return []
    raise DataError(
        f"The output is no list of ids, but {quoted(output)}, and there is no retriever's span to "
        "read. Return the ranked ids, or name their field with output_key=."
    )


def _id(document: Json) -> str:
    found = document
    if isinstance(document, dict):
        keys = ["id"] if "id" in document else list(filter(_ID_KEY.fullmatch, document))
        found = document[keys[0]] if len(keys) == 1 else None
    if type(found) is float and found.is_integer():
        found = int(found)
    if type(found) not in (str, int):
        raise DataError(f"{quoted(document)} is neither an id nor a dict with an `id`.")
    # A data frame holds whole numbers as floats beside a gap, and writes them so.
    return re.sub(r"^(\d+)\.0$", r"\1", str(found).strip())


def _dcg(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(gains, 1))
