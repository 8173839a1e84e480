"""Decides which columns of a table of results describe the run, and which its example."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalbook.sources.columns.roles import Role
from evalbook.sources.reading import find_column, fold, require_column
from evalbook.sources.runs.options import RunOptions

_QUESTIONS = ("question", "query", "instruction", "problem", "prompt")
_EXPECTED = ("expected", "reference", "ideal", "target", "ground_truth", "expected_output")
_SCORES = ("score", "correct", "is_correct", "pass", "passed", "success", "reward", "accuracy")
_SYSTEMS = ("model", "system", "provider", "variant")
# These differ between two files of the same examples, so an input that held them would not pair.
_NO_INPUT = (*_SYSTEMS, "latency", "latency_ms", "cost", "timestamp", "column 1", "unnamed: 0")


@dataclass(frozen=True, slots=True)
class Columns:
    output: str | None
    scores: dict[str, str]
    """Each column's metric."""
    id: str | None
    repetition: str | None
    error: str | None
    latency: str | None
    cost: str | None
    system: str | None
    input: Role
    expected: Role
    metadata: Role
    input_is_guessed: bool
    """Whether several columns became the input with nobody choosing them."""

    @property
    def of_example(self) -> list[str]:
        roles = (self.input, self.expected, self.metadata, Role(self.id))
        return [column for role in roles for column in role.columns]

    def __str__(self) -> str:
        roles: dict[str, Sequence[str | None]] = {
            "id": [self.id],
            "input": self.input.columns,
            "expected": self.expected.columns,
            "metadata": self.metadata.columns,
            "scores": list(self.scores),
        }
        for role in ("output", "repetition", "error", "latency", "cost"):
            roles[role] = [getattr(self, role)]
        return "; ".join(
            f"{role}: {', '.join(map(repr, names))}" for role, names in roles.items() if any(names)
        )


def choose_columns(names: Sequence[str], options: RunOptions) -> Columns:
    """A row of JSON may lack a column that the caller named, unless that identifies it."""
    for key in (*(options.input_keys or ()), *filter(None, [options.id_key])):
        require_column(key, names)
    named = set(options.keys) - set(options.file.json_keys or ())
    free = [name for name in names if name not in named]

    def take(given: object, *usual: str) -> str | None:
        """The first usual column that is free, if the caller named none."""
        found = next(filter(None, (find_column(name, free) for name in usual)), None)
        if given is None and found:
            free.remove(found)
            return found
        return None

    def present(keys: Sequence[str] | None) -> tuple[str, ...] | None:
        return None if keys is None else tuple(key for key in keys if key in names)

    output = options.output_key or take(None, "output")
    id = options.id_key or take(None, "id", "example_id", "task_id", "question_id", "sample_id")
    repetition = options.repetition_key or take(None, "repetition", "trial", "epoch")
    scores = [*(options.score_keys or ())]
    scores += filter(None, (take(None, name) for name in options.wanted_metrics))
    usual = (name for name in _SCORES if name not in map(fold, options.evaluators))
    # A usual column has its usual name in any case, so that `Score` compares with `score`.
    metrics = {name: name for name in scores}
    metrics |= {found: name for name in usual if (found := take(options.score_keys, name))}
    error = options.error_key or take(None, "error")

    known = options.known_input
    keys = present(options.input_keys)
    if keys is None and isinstance(known, dict) and known and known.keys() <= set(free):
        keys, free = tuple(known), [name for name in free if name not in known]
    whole = take(keys, "input")
    expected = Role(take(options.expected_keys, *_EXPECTED), present(options.expected_keys))
    metadata = take(options.metadata_keys, "metadata")
    if keys is None and not whole and (question := take(None, *_QUESTIONS)):
        keys = (question,)
    is_guessed = keys is None and not whole
    if is_guessed:  # With ids, the other columns are not needed to tell examples apart.
        keys = (
            () if id else tuple(name for name in free if fold(name) not in (*_NO_INPUT, *_SCORES))
        )
    system = next(filter(None, (find_column(name, free) for name in _SYSTEMS)), None)
    rest = present(options.metadata_keys)
    if rest is None:
        rest = tuple(name for name in free if name not in (keys or ()))
    return Columns(
        output,
        metrics,
        id,
        repetition,
        error,
        options.latency_key,
        options.cost_key,
        system,
        Role(whole, keys),
        expected,
        Role(metadata, rest),
        is_guessed and len(keys or ()) > 1,
    )
