"""Judge answers with a model, then measure the judge against labels on a random sample.

    python examples/judge_calibration.py [MODEL]

It calls the endpoint that OPENAI_API_KEY and OPENAI_BASE_URL name. The answers below are
model-written and model-labelled. They stand in for your system's answers and your own labels.
"""

import random
import sys

import evalbook as eb
from evalbook.evaluators import PROMPTS, llm_judge

COLUMNS = ("question", "reference", "answer", "right")
ROWS = [
    ("What is the capital of Australia?", "Canberra", "It is Canberra.", "yes"),
    ("What is the capital of Canada?", "Ottawa", "Toronto is the capital.", "no"),
    ("How many sides has a hexagon?", "6", "A hexagon has six sides.", "yes"),
    ("What is 12 times 12?", "144", "That makes 124.", "no"),
    ("Which planet is nearest the Sun?", "Mercury", "Mercury, followed by Venus.", "yes"),
    ("Which planet is the largest?", "Jupiter", "Either Saturn or Jupiter.", "no"),
    ("What is the chemical symbol of gold?", "Au", "Au, from the Latin aurum.", "yes"),
    ("What is the chemical symbol of iron?", "Fe", "It is Ir, not Fe.", "no"),
    ("How many minutes are in two hours?", "120", "One hundred and twenty.", "yes"),
    ("Which ocean is the largest?", "The Pacific", "The Pacific Ocean.", "yes"),
    ("At what Celsius temperature does water freeze?", "0", "At zero degrees.", "yes"),
    ("Which language is official in Brazil?", "Portuguese", "Spanish.", "no"),
    ("How many days has a leap year?", "366", "365, plus the 29th of February.", "yes"),
    ("What is the square root of 81?", "9", "The square root of 81 is 9.", "yes"),
    ("On which continent is Kenya?", "Africa", "I do not know.", "no"),
    ("Which gas do plants take in to grow?", "Carbon dioxide", "CO2.", "yes"),
]
SAMPLE_SIZE = 10  # Label 100 or more for an interval to rely on.


def recorded_answer(dataset_row):
    return dataset_row["answer"]


def main(model="gpt-4o-mini"):
    dataset = eb.create_dataset(
        "quiz",
        [dict(zip(COLUMNS, row, strict=True)) for row in ROWS],
        input_keys=["question"],
        output_keys=["reference"],
        metadata_keys=["right"],
    )
    choices = {"yes": 1, "no": 0}
    judge = llm_judge(PROMPTS["correctness"], model=model, choices=choices, name="correct")
    experiment = eb.run_experiment(dataset, recorded_answer, [judge], concurrency=4)

    # The sample must be random: labelling only the doubtful runs would bias the correction.
    labels = {example.id: example.metadata["right"] for example in dataset}
    for run in random.Random(0).sample(list(experiment.runs.values()), SAMPLE_SIZE):
        label = labels[run.dataset_example_id]
        # Leave out `kind` when the label is a person's.
        eb.add_evaluation(run, "checked", (choices[label], label), kind="LLM")

    print(eb.agreement(experiment, "correct", "checked"))


if __name__ == "__main__":
    main(*sys.argv[1:])
