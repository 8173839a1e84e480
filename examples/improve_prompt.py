"""Improve a prompt from its failures, and find out on held-out questions whether that worked.

    python examples/improve_prompt.py [MODEL [WRITER [MAX_RUNS]]]

It calls the endpoint that OPENAI_API_KEY and OPENAI_BASE_URL name, and needs the extras `openai`
and `optimize`. The shop's rules are known only to the evaluator, whose explanations reveal them.
"""

import itertools
import sys

from openai import OpenAI
from openinference.instrumentation.openai import OpenAIInstrumentor

import evalbook as eb

PROMPT = "Which team should get this message: billing, shipping or returns?\n\nMessage: {message}"
ITEMS = ("lamp", "kettle", "desk", "jacket", "radio", "tent", "rug", "drill", "clock", "bike")
# What a customer writes, the team that gets it, and why.
CASES = [
    ("I was charged twice for the {}.", "billing", "Charges go to billing."),
    ("Please send the invoice for my {}.", "billing", "Invoices go to billing."),
    ("Where is my {}? It is a week late.", "shipping", "Delays go to shipping."),
    ("Can the {} go to my new address?", "shipping", "Addresses go to shipping."),
    ("The {} is not to my taste.", "returns", "Changes of mind go to returns."),
    ("I want to swap the {} for a blue one.", "returns", "Exchanges go to returns."),
    ("My {} arrived broken.", "shipping", "Damage on arrival goes to shipping, for the insurer."),
    ("I sent the {} back and have no refund.", "billing", "A late refund goes to billing."),
    ("Why did delivery of the {} cost so much?", "shipping", "Delivery fees go to shipping."),
    ("Cancel my order of the {}.", "returns", "Cancellations go to returns."),
    ("You sent a {} that I never ordered.", "returns", "Wrong items go to returns."),
    ("Is the {} still under warranty?", "billing", "Warranties go to billing, which sells them."),
]


OpenAIInstrumentor().instrument()
llm = OpenAI()


def route(input, prompt, model):
    messages = [{"role": "user", "content": prompt.format(message=input)}]
    reply = llm.chat.completions.create(model=model, messages=messages, max_completion_tokens=20)
    return reply.choices[0].message.content


def right_team(output, expected, metadata):
    """The writer reads the explanation, so it says what the prompt would have to say."""
    named = {team for _, team, _ in CASES if team in output.lower()}
    if named == {expected}:
        return True
    return {"score": 0, "explanation": f"{metadata['rule']} Name that team, and no other."}


def main(model="gpt-4o-mini", writer="gpt-5", max_runs=600):
    examples = [
        {"input": text.format(item), "expected": team, "metadata": {"rule": rule}}
        for (text, team, rule), item in itertools.product(CASES, ITEMS)
    ]
    found = eb.optimize(
        eb.create_dataset("messages", examples),
        route,
        [right_team],
        params={"prompt": PROMPT, "model": model},
        model=writer,
        max_runs=int(max_runs),
        concurrency=4,
    )
    print(found.params["prompt"] if found.verdict == "better" else PROMPT)


if __name__ == "__main__":
    main(*sys.argv[1:])
