"""Ready prompts for `llm_judge`. Each asks a question for `choices={"yes": 1, "no": 0}`."""

from collections.abc import Mapping
from types import MappingProxyType

_CORRECTNESS = """\
Is the response a correct answer to the request? Take the reference as true.

<request>
{input}
</request>
<reference>
{expected}
</reference>
<response>
{output}
</response>

Say "yes" if the response gives the reference's answer, in any words, and nothing in it
contradicts the reference. Say "no" if it gives another answer, leaves out a part that the
request asks for, hedges between answers or does not answer. Style and length do not count."""

_FAITHFULNESS = """\
Is every claim in the response supported by the context?

<context>
{input[context]}
</context>
<response>
{output}
</response>

Say "yes" if each claim is stated in the context or follows directly from it. A response that
claims nothing, such as one that says it does not know, is a "yes". Say "no" if any claim
contradicts the context or goes beyond it, even a claim that you know to be true."""

_RELEVANCE = """\
Does the response address the request?

<request>
{input}
</request>
<response>
{output}
</response>

Say "yes" if it deals with what was asked and stays on that subject. Say "no" if it answers
another question, evades this one or is mostly about something else. Whether it is true does
not count."""

PROMPTS: Mapping[str, str] = MappingProxyType(
    {"correctness": _CORRECTNESS, "faithfulness": _FAITHFULNESS, "relevance": _RELEVANCE}
)
