"""Shows a model what went wrong, and takes a new text from it only if that is sound."""

import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gepa.strategies.instruction_proposal import InstructionProposalSignature

from evalbook import words
from evalbook.analysis.changes import Stored, reasons_for, runs_in
from evalbook.analysis.gists import shortened
from evalbook.binding.evaluator import Identity
from evalbook.binding.steps import task_step
from evalbook.engine.options import Options
from evalbook.engine.plans import Plan, RunStats, code_of
from evalbook.errors import EvalbookError
from evalbook.evaluators.judges.asking import JudgeModel
from evalbook.evaluators.judges.models import Reply, complete, fitted_to
from evalbook.optimizing.budget import Budget
from evalbook.optimizing.entry import Entry
from evalbook.optimizing.trials import Engine
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import new_id
from evalbook.rows.results import TASK, Spending
from evalbook.store.paging import examples_by_id
from evalbook.store.protocol import RunQuery
from evalbook.tracing.spans import in_tree_order, overlaid, task_span
from evalbook.tracing.task_trace import TaskTrace, steps_of
from evalbook.values import Json, decode, encode

_ROOM = 4000
"""Characters for each value that is shown. A transcript gets twice as many."""
_REPLY = "reply "
_NAME = r"[^\W\d][\w.\[\]]*"
_BRACES = re.compile(
    rf"\{{\{{-?\s*{_NAME}\s*(?:[|(][^{{}}]*)?-?\}}\}}|(?<!\$)\{{{_NAME}(?:[!:][^{{}}\s]+)?\}}"
)
_BLOCKS = re.compile(r"\{%.*?%\}")
_DOLLARS = re.compile(r'\$\{[A-Za-z_]\w*\}|(?<!\$)\$[A-Za-z_]\w*\b(?!"\s*:)')
"""But no key of JSON, such as a schema's `$ref`."""
_PERCENTS = re.compile(r"%\(\w+\)[-#+\d.]*[a-zA-Z]")
# Only at the start, since the new text may speak of such tags.
_REASONING = re.compile(r"\s*<(think|thinking|thought)>.*?</\1>", re.DOTALL)


def _format_fields(text: str) -> set[str] | None:
    """What `str.format` would fill in, or `None` if the text is not one for it."""
    try:
        names = {name for _, name, _, _ in string.Formatter().parse(text) if name is not None}
    except ValueError:
        return None
    if re.search(rf"\$\{{{_NAME}\}}", text) and not re.search(rf"(?<!\$)\{{{_NAME}", text):
        return None  # Its fields are all those of a `string.Template`.
    is_sound = all(re.fullmatch(rf"{_NAME}|\d*", name) for name in names)
    return {f"{{{name}}}" for name in names} if is_sound else None


def _unnamed(text: str) -> int:
    """Each `{}` takes a value of its own."""
    return sum(name == "" for _, name, _, _ in string.Formatter().parse(text))


def _placeholders(text: str, like: str) -> list[str]:
    """`$x` and `%(x)s` are common in prose, so they count only where `like` has some."""
    kinds = [_BRACES, *(each for each in (_DOLLARS, _PERCENTS) if each.search(like))]
    names = {name for each in kinds for name in each.findall(text)}
    return sorted(names | (_format_fields(text) or set())) + _BLOCKS.findall(text)


def keeps_placeholders(old: str, new: str) -> bool:
    """If `str.format` can fill in the old text, a stray brace in the new one would break it."""
    if (fields := _format_fields(old)) and (
        _format_fields(new) != fields or _unnamed(new) != _unnamed(old)
    ):
        return False
    return _placeholders(new, like=old) == _placeholders(old, like=old)


def question_for(text: str, feedback: Sequence[dict[str, str]]) -> str:
    """GEPA's own, and what it does not say of templates."""
    asked = {"current_instruction_doc": text, "dataset_with_feedback": feedback}
    question, fields = InstructionProposalSignature.prompt_renderer(asked), _format_fields(text)
    if not (kept := dict.fromkeys(_placeholders(text, like=text))):
        return str(question)
    return (
        f"{question}\n\nThe instructions are a template. Keep each of its placeholders, and add no "
        f"other: {', '.join(kept)}.{' Write any other brace twice.' if fields else ''}"
    )


def text_in(reply: Reply, old: str) -> str | None:
    """The fenced text, unless it is missing, cut off, empty or no longer the same template."""
    said = reply.text[found.end() :] if (found := _REASONING.match(reply.text)) else reply.text
    if said.count("```") < 2 or reply.ending.endswith("length"):
        return None
    new = InstructionProposalSignature.output_extractor(said.strip())["new_instruction"]
    return new if new and keeps_placeholders(old, new) else None


def feedback_on(
    stored: Stored, metric: str, verdicts: dict[tuple[int, int], str]
) -> Iterator[dict[str, str]]:
    """What the writer is shown of each run. `verdicts` has their scores in words."""
    store, record = stored
    runs = runs_in(stored, list(verdicts))
    examples = examples_by_id(store, record.selection, (run.example_id for run in runs))
    for run, reason in zip(runs, reasons_for(stored, metric, runs), strict=True):
        row = examples[run.example_id]
        spans = [each for each in store.spans([run.trace_id]) if each.step in (TASK, None)]
        spans = in_tree_order(overlaid([task_span(record, row, run)], spans))
        trace, example = TaskTrace(span.to_record() for span in spans), row.to_example()
        shown = {
            "Inputs": _cut(example.input),
            "Metadata": "metadata" in (record.task.reads or ()) and _cut(example.metadata),
            "Transcript": len(steps_of(trace)) > 1 and _cut(trace.transcript, 2 * _ROOM),
            "Generated Outputs": run.error is None and _cut(decode(run.output)),
            "Expected": example.output is not None and _cut(example.output),
            "Feedback": f"{verdicts[run.ordinal, run.repetition]} {_cut(reason or '')}",
        }
        yield {title: text for title, text in shown.items() if isinstance(text, str)}


def _cut(value: Json, room: int = _ROOM) -> str:
    short = shortened(value, room)
    return short if isinstance(short, str) else encode(short)


class Writer:
    """Its calls are runs of an experiment that is not recorded, so the engine waits and prices."""

    def __init__(
        self,
        entry: Entry,
        model: JudgeModel,
        scratch: Plan,
        budget: Budget,
        options: Options,
        engine: Engine,
    ) -> None:
        self._entry, self._model, self._scratch = entry, model, scratch
        self._budget, self._engine = budget, engine
        # The task's time limit and workers are not meant for a writer, which may think for long.
        self._options = replace(options, timeout=None, executor=None, dry_run=False)
        self._options.log.said.add("budget")
        self.replies, self.dearest = 0, 0.0
        for key, note in entry.notes.items():
            if key.startswith(_REPLY):
                self._count(Spending(*note["spending"]))

    def ask(self, question: str, runs_to_follow: int) -> Reply:
        """A reply that was paid for is never asked for again, nor one that could not be tried."""
        key = f"{_REPLY}{self.replies} {hash_text(question)}"
        if key not in self._entry.notes:
            self._budget.allow(runs_to_follow, self.dearest + runs_to_follow * self._budget.best)
            self._call(key, question)
        self.replies += 1
        return Reply(*self._entry.notes[key]["reply"])

    def _call(self, key: str, question: str) -> None:
        model, messages = self._model, [{"role": "user", "content": question}]

        async def write(input: object) -> list[str]:
            return list(await complete(model.client, model.name, messages, {}, steady=False))

        step = task_step(Identity("writer", {}).attach(fitted_to(model.given, write)))
        step = replace(step, name="writer")
        record = replace(self._scratch.record, id=new_id(), task=code_of(step))
        plan = replace(self._scratch, record=record, task=step, stats=RunStats())
        try:
            self._engine([plan], self._options)
        finally:  # After Ctrl-C, the call in flight is given time to finish.
            runs = plan.store.runs(RunQuery(record.id))
            if runs and runs[0].error is None:
                spending = plan.stats.spending
                self._entry.note(key, {"reply": decode(runs[0].output), "spending": list(spending)})
                self._count(spending)
        if key not in self._entry.notes:
            why = words.brief(runs[0].error, 500) if runs else "It gave no reply."
            raise EvalbookError(f"The writer {model.name!r} cannot be asked. {why}")
        self._budget.require_prices(plan.stats.spending)

    def _count(self, spending: Spending) -> None:
        self._budget.spent.add(0, spending)
        self.dearest = max(self.dearest, spending.cost or 0)
