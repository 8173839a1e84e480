"""Measures how often `optimize` is fooled by its own search, and how often it finds a real gain.

    python benchmarks/optimizing.py noise [--searches 200]
    python benchmarks/optimizing.py rules [--searches 50]

Each search is a real one, seeded, with a store and examples of its own. The task's model and the
writer are stand-ins on loopback. Plain GEPA gets the same stand-ins, examples and budget, but calls
them in memory, which takes next to no time.
"""

import argparse
import hashlib
import http.client
import json
import logging
import re
import statistics
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import gepa
import openai

import evalbook as eb
from evalbook.api.client import store_of

PROMPT = "Answer this: {question}"
KINDS = ("dates", "money", "names", "units", "places")


class Design(NamedTuple):
    searches: int
    examples: int
    search_runs: int
    kinds: tuple[str, ...]


DESIGNS = {
    "noise": Design(searches=200, examples=150, search_runs=200, kinds=("luck",)),
    "rules": Design(searches=50, examples=300, search_runs=900, kinds=("plain", *KINDS)),
}


def draw(*texts):
    """Uniform on [0, 1), and new for each prompt."""
    return int.from_bytes(hashlib.sha256(repr(texts).encode()).digest()[:6]) / 2**48


def model(prompt, question):
    """A question of luck is right 60% of the time. Another is 95% with its rule, or else 5%."""
    kind = question.split()[0]
    chance = 0.6 if kind == "luck" else 0.95 if kind == "plain" or rule(kind) in prompt else 0.05
    return "right" if draw(prompt, question) < chance else "wrong"


def rule(kind):
    return f"Mind the {kind}."


def writer(question):
    """Adds the rules that the failures name, and rephrases in any case."""
    prompt, feedback = question.split("```")[1:4:2]
    rules = sorted(set(re.findall(r"Mind the \w+\.", prompt + feedback)))
    return "\n".join(["```", PROMPT, *rules, f"Wording {draw(question):.9f}", "```"])


def correct(input, output, expected):
    kind = input.split()[0]
    reason = rule(kind) if output != expected and kind in KINDS else ""
    return {"score": output == expected, "explanation": reason}


class StandIns(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/task":
            reply = model(*body)
        else:
            said = {"role": "assistant", "content": writer(body["messages"][-1]["content"])}
            usage = {"prompt_tokens": 500, "completion_tokens": 50}
            reply = {"choices": [{"message": said, "finish_reason": "stop"}], "usage": usage}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data := json.dumps(reply).encode())))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class PlainAdapter:
    propose_new_texts = None

    def evaluate(self, batch, candidate, capture_traces=False):
        outputs = [model(candidate["prompt"], each) for each in batch]
        results = [correct(each, said, "right") for each, said in zip(batch, outputs, strict=True)]
        return gepa.EvaluationBatch(outputs, [float(each["score"]) for each in results], results)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        shown = zip(eval_batch.outputs, eval_batch.trajectories, strict=True)
        return {"prompt": [{"Output": said, "Feedback": its["explanation"]} for said, its in shown]}


def search(design, seed, port, llm):
    """What `optimize` and plain GEPA make of the same examples."""
    kinds, connection = design.kinds, http.client.HTTPConnection("127.0.0.1", port)
    questions = {str(n): f"{kinds[n % len(kinds)]} {seed} {n}" for n in range(design.examples)}
    examples = [{"id": id, "input": text, "expected": "right"} for id, text in questions.items()]
    calls = 0

    def answer(input, prompt):
        nonlocal calls
        calls += 1
        connection.request("POST", "/task", json.dumps([prompt, input]).encode())
        return json.load(connection.getresponse())

    test_runs = 2 * design.examples // 3
    with tempfile.TemporaryDirectory() as folder, eb.Client(Path(folder, "store.db")) as client:
        found = eb.optimize(
            examples,
            answer,
            [correct],
            params={"prompt": PROMPT},
            model="gpt-4o-mini",
            llm=llm,
            max_runs=design.search_runs + test_runs,
            progress=False,
            client=client,
        )
        division = store_of(client).experiments(found.id)[0].search
    connection.close()
    plain = gepa.optimize(
        {"prompt": PROMPT},
        [questions[id] for id in division.learning],
        [questions[id] for id in division.scoring],
        PlainAdapter(),
        reflection_lm=writer,
        max_metric_calls=design.search_runs,
        logger=SimpleNamespace(log=lambda message: None),
        seed=seed,
    )
    scores = plain.val_aggregate_scores
    return {
        "verdict": found.verdict,
        "is_tested": found.comparison is not None,
        "gain": found.candidates[found.best].score - found.candidates[0].score,
        "has_rules": all(rule(kind) in found.params["prompt"] for kind in KINDS),
        "runs": calls,
        "plain_gain": max(scores) - scores[0],
        "plain_has_rules": all(rule(kind) in plain.best_candidate["prompt"] for kind in KINDS),
        "plain_runs": plain.total_metric_calls + test_runs,
    }


def report(rows):
    def count(title, holds):
        found = sum(map(holds, rows))
        print(f"{title:<58}{found:>4} of {len(rows)} ({found / len(rows):.1%})")

    def median(title, name, form):
        print(f"{title:<58}{statistics.median(row[name] for row in rows):{form}}")

    for verdict in ("better", "worse", "incomplete"):
        count(f"optimize says {verdict}", lambda row, verdict=verdict: row["verdict"] == verdict)
    count("  it tested a rewrite", lambda row: row["is_tested"])
    median("  its search's own gain, median", "gain", "+.3f")
    count("  better, with all five rules", lambda r: r["verdict"] == "better" and r["has_rules"])
    median("  runs, median", "runs", ".0f")
    count("  more runs than plain GEPA and the test", lambda row: row["runs"] > row["plain_runs"])
    count("Plain GEPA claims a gain", lambda row: row["plain_gain"] > 0)
    median("  its claimed gain, median", "plain_gain", "+.3f")
    count("  with all five rules", lambda row: row["plain_has_rules"])
    median("  runs with the test, median", "plain_runs", ".0f")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("design", choices=DESIGNS)
    parser.add_argument("--searches", type=int)
    arguments = parser.parse_args()
    design = DESIGNS[arguments.design]
    logging.getLogger("evalbook").setLevel(logging.ERROR)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIns) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port, seeds = server.server_port, range(arguments.searches or design.searches)
        llm = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
        report([search(design, seed, port, llm) for seed in seeds])
        server.shutdown()
    print(f"It took {time.process_time():.0f} s of CPU time.")


if __name__ == "__main__":
    main()
