"""Rewrite a judge's prompt until it agrees with people, and check that on held-out questions.

    python examples/align_judge.py answers.jsonl [JUDGE [WRITER [MAX_RUNS]]]

The file holds NQ301: twelve systems' answers to 301 questions, with people's verdicts. It is from
Kamalloo, Dziri, Clarke and Rafiei (ACL 2023), https://github.com/ehsk/OpenQA-eval, joined as
benchmarks/labels.py describes. It calls the endpoint that OPENAI_API_KEY and OPENAI_BASE_URL name,
and needs the extras `openai` and `optimize`.
"""

import json
import sys
from pathlib import Path

import evalbook as eb
from evalbook.evaluators import llm_judge

PROMPT = "Is the answer correct?\n\nQuestion: {input}\nReference: {expected}\nAnswer: {output}"
SYSTEMS = ("text-davinci-003_zeroshot", "DPR")


def labelled_answers(path):
    for line in Path(path).read_text("utf-8").splitlines():
        row = json.loads(line)
        for answer in map(row["systems"].get, SYSTEMS):
            if answer["people"] is not None:
                shown = {"input": row["question"], "expected": row["expected"]}
                yield eb.Example(
                    input=shown | {"output": answer["output"]},
                    output="yes" if answer["people"] else "no",
                    metadata={"question": row["id"]},
                )


def judge(input, prompt, model):
    """The task is the judge itself, so the best prompt can go to `llm_judge` as it is."""
    return llm_judge(prompt, model=model, choices={"yes": 1, "no": 0})(**input)


def agrees(output, expected):
    return {"score": output["label"] == expected, "explanation": f"People said {expected}."}


def main(path, model="gpt-4o-mini", writer="gpt-5", max_runs=1500):
    found = eb.optimize(
        eb.create_dataset("nq301-verdicts", labelled_answers(path)),
        judge,
        [agrees],
        params={"prompt": PROMPT, "model": model},
        model=writer,
        max_runs=int(max_runs),
        cluster="question",  # Or the writer could learn a held-out question from its other answer.
        concurrency=8,
    )
    print(found.params["prompt"] if found.verdict == "better" else PROMPT)


if __name__ == "__main__":
    main(*sys.argv[1:])
