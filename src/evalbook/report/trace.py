"""A trace as a tree, for the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from evalbook import words
from evalbook.report.terminal import text
from evalbook.rows.clock import SECOND
from evalbook.rows.results import SpanRow
from evalbook.tracing.usage import ModelCall, is_replayed, model_calls


def show_trace(spans: Sequence[SpanRow]) -> RenderableType:
    """The spans come each before its children."""
    calls = {call.span_id: call for call in model_calls(spans)}
    nodes: dict[str | None, Tree] = {}
    roots = []
    for span in spans:
        label = _label(span, calls.get(span.span_id))
        if parent := nodes.get(span.parent_id):
            nodes[span.span_id] = parent.add(label)
        else:
            roots.append(nodes.setdefault(span.span_id, Tree(label)))
    return Group(*roots)


def _label(span: SpanRow, call: ModelCall | None) -> Text:
    facts = [words.duration((span.end_time - span.start_time) / SECOND)]
    facts += ["replayed"] * is_replayed(span)
    if call and call.model:
        facts.append(words.brief(call.model))
    if call and call.tokens:
        facts.append(f"{call.tokens.input:,} tokens in, {call.tokens.output:,} out")
    label = text(words.brief(span.name), "bold") + text(f"  {', '.join(facts)}", "not bold dim")
    if span.status == "ERROR":
        label += text(f"  ERROR {words.brief(span.status_message or '', 200)}", "not bold red")
    return label
