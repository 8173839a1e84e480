"""Ready-made evaluators. Each function here makes one, to pass to `run_experiment`.

`name` names the metric. `output_key` and `expected_key` pick a field of the output and of the
expected value. A missing expected value is an evaluation error, never a score of 0.
"""

from evalbook.evaluators.choices import multiple_choice
from evalbook.evaluators.classes import classification
from evalbook.evaluators.judges.faithfulness import faithfulness
from evalbook.evaluators.judges.prompts import PROMPTS
from evalbook.evaluators.judges.rubric import rubric
from evalbook.evaluators.judges.single import llm_judge
from evalbook.evaluators.numeric import numeric_match
from evalbook.evaluators.retrieving import retrieval
from evalbook.evaluators.semantic import semantic_similarity
from evalbook.evaluators.structure import json_match, json_schema
from evalbook.evaluators.text import contains, edit_similarity, exact_match, regex, token_f1
from evalbook.evaluators.tools import tool_calls

__all__ = [
    "PROMPTS",
    "classification",
    "contains",
    "edit_similarity",
    "exact_match",
    "faithfulness",
    "json_match",
    "json_schema",
    "llm_judge",
    "multiple_choice",
    "numeric_match",
    "regex",
    "retrieval",
    "rubric",
    "semantic_similarity",
    "token_f1",
    "tool_calls",
]
