"""Try a new prompt on production traffic, from a frame of exported spans.

    python examples/new_prompt_on_spans.py [SPANS.parquet]

Needs the openai and pandas extras and the usual OPENAI_* variables. MODEL names the model.
Without a file, it uses three model-written spans.
"""

import json
import os
import sys

import pandas as pd
from openai import OpenAI

import evalbook as eb
from evalbook.evaluators import token_f1

MODEL = os.environ.get("MODEL", "gpt-4o-mini")
NEW_PROMPT = "Answer in one short sentence, from this text alone.\n\n{context}\n\n{question}"

llm = OpenAI()


def sample_spans():
    traffic = [
        ("The shop opens at nine.", "When do you open?", "We open at nine."),
        ("Returns are free for 30 days.", "Can I send it back?", "Yes, free for 30 days."),
        ("We ship within the EU only.", "Do you ship to Peru?", "No, only within the EU."),
    ]
    return pd.DataFrame(
        {
            "attributes.input.value": f"{context}\n{question}",
            "attributes.output.value": answer,
            "attributes.llm.prompt_template.variables": {"context": context, "question": question},
        }
        for context, question, answer in traffic
    )


def with_new_prompt(example):
    variables = example.dataset_row["attributes.llm.prompt_template.variables"]
    if isinstance(variables, str):  # Some exporters write them as JSON text.
        variables = json.loads(variables)
    messages = [{"role": "user", "content": NEW_PROMPT.format(**variables)}]
    reply = llm.chat.completions.create(model=MODEL, messages=messages, max_tokens=60)
    return reply.choices[0].message.content


if __name__ == "__main__":
    spans = pd.read_parquet(sys.argv[1]) if sys.argv[1:] else sample_spans()
    # The columns map by themselves, and what production answered becomes the expected value.
    dataset = eb.create_dataset("production-traffic", spans)
    experiment = eb.run_experiment(
        dataset, with_new_prompt, [token_f1(name="like_production")], concurrency=4
    )
    for example, run in zip(dataset, experiment.runs.values(), strict=True):
        print(f"before: {example.output!r}\nafter:  {run.error or run.output!r}\n")
