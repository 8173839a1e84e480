"""Experiments with scores chosen by the test."""

from support import run

import evalbook as eb

CRASH = "crash"


def score(output):
    if output == "unreadable":
        raise ValueError("cannot score this")
    return output


def replayed(outputs, evaluators=(score,), *, metadata=None, name=None, **options):
    """Example n gives outputs[n]: `CRASH` fails its task, and a tuple holds repetitions."""
    examples = [
        eb.Example(id=str(n), input=n, metadata=metadata(n) if metadata else {})
        for n in range(len(outputs))
    ]

    def replay(input, repetition):
        output = outputs[input]
        output = output[repetition - 1] if isinstance(output, tuple) else output
        if output == CRASH:
            raise RuntimeError("the task crashed")
        return output

    repetitions = len(outputs[0]) if isinstance(outputs[0], tuple) else 1
    return run(
        examples, replay, evaluators, experiment_name=name, repetitions=repetitions, **options
    )


def fields(*names, **settings):
    """An evaluator for each key of the output."""
    return [
        eb.as_evaluator(lambda output, key=name: output[key], name=name, **settings)
        for name in names
    ]


def failure(experiment, **options):
    """The reasons why a check fails, or nothing."""
    try:
        eb.check(experiment, **options)
    except eb.CheckFailed as failed:
        return " ".join(failed.reasons)
    return ""
