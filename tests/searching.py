"""Stand-ins for a system whose prompt needs rules, and for a writer that reads its failures."""

import re

import evalbook as eb

PROMPT = "Answer {question}."
KINDS = ("plain", "dates", "money", "names")


def questions(count=120, **fields):
    """A quarter of them can be answered without a rule."""
    return [
        {"id": f"q{n}", "input": f"{KINDS[n % 4]} number <{n}>", "expected": f"reply <{n}>"}
        | {name: value(n) for name, value in fields.items()}
        for n in range(count)
    ]


def answer(input, prompt):
    kind, _, number = input.split()
    return f"reply {number}" if kind == "plain" or f"Mind the {kind}." in prompt else "No idea."


def correct(output, expected, input):
    is_right = output == expected
    return {"score": is_right, "explanation": "" if is_right else f"Mind the {input.split()[0]}."}


def rewritten(question):
    """Adds the first rule that the feedback names."""
    prompt, feedback = question.split("```")[1:4:2]
    rules = re.findall(r"Mind the \w+\.", feedback.partition("## Feedback")[2])
    new = [rule for rule in rules if rule not in prompt][:1]
    return "Here it is:\n```\n" + "\n".join([prompt.strip(), *new]) + "\n```"


class Writer:
    def __init__(self, reply=rewritten):
        self.questions, self._reply = [], reply

    def __call__(self, messages):
        self.questions.append(messages[-1]["content"])
        return self._reply(self.questions[-1])


def optimize(dataset=None, task=answer, evaluators=(correct,), **options):
    usual = {"params": {"prompt": PROMPT}, "model": "gpt-4o-mini", "llm": Writer(), "max_runs": 400}
    return eb.optimize(
        dataset or questions(), task, evaluators, **usual | {"progress": False} | options
    )
