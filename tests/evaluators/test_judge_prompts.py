"""What a judge is shown: images, and the parts of an output."""

import base64
import json

import pytest
from support import completion, run

import evalbook as eb
from evalbook.evaluators import PROMPTS, llm_judge

DATA = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 1000
URL = "data:image/png;base64," + base64.b64encode(DATA).decode()
WRAPPED = "data:image/png;base64," + base64.encodebytes(DATA).decode().strip()
IMAGE = {"type": "image_url", "image_url": {"url": URL}}
FAITHFULNESS = PROMPTS["faithfulness"].replace("{input[context]}", "{output[passages]}")


def text(words):
    return {"type": "text", "text": words}


def shown(model, prompt, options=None, **names):
    model.respond = lambda body: completion(json.dumps({"verdict": "yes"}))
    llm_judge(prompt, model="m", choices={"yes": 1, "no": 0}, **options or {})(**names)
    return model.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("image", "content"),
    [
        (URL, [IMAGE, text("cat")]),
        (WRAPPED, [IMAGE, text("cat")]),
        ([URL, WRAPPED], [text('["'), IMAGE, text('", "'), IMAGE, text('"]cat')]),
        (f"See ![it]({URL}).", [text("See ![it]("), IMAGE, text(").cat")]),
        ("Write data:image/png;base64,iVBOR...", "Write data:image/png;base64,iVBOR...cat"),
    ],
    ids=["whole", "wrapped", "nested", "markdown", "sample"],
)
def test_a_data_url_is_sent_as_an_image_in_its_place(model, image, content):
    assert shown(model, "{input[image]}{output}", input={"image": image}, output="cat") == content


@pytest.mark.parametrize("kind", ["audio/wav", "application/pdf", "image/svg+xml"])
def test_media_that_the_judge_cannot_see_is_an_error_and_is_not_sent(model, kind):
    with pytest.raises(eb.DataError, match="cannot be shown"):
        shown(model, "{output}", output=f"data:{kind};base64,AAAA")
    assert model.requests == []


def test_pairwise_sends_images_too(model):
    model.respond = lambda body: completion(json.dumps({"verdict": "tie"}))
    old, new = (run([{"input": URL}], lambda input, n=n: n) for n in (1, 2))
    assert eb.pairwise(old, new, "{input}", model="m").ties == 1
    assert [each["messages"][-1]["content"][0] for each in model.requests] == [IMAGE, IMAGE]


@pytest.mark.parametrize(
    ("output", "output_key"),
    [
        ({"answer": "Green.", "passages": ["It is blue."]}, None),
        ({"answer": "Green.", "passages": ["It is blue."], "seconds": 2}, "answer"),
        ({"result": {"answer": "Green.", "passages": ["It is blue."]}, "seconds": 2}, "result"),
    ],
)
def test_passages_from_the_output_are_the_context_and_not_the_response(model, output, output_key):
    content = shown(model, FAITHFULNESS, {"output_key": output_key}, output=output)
    assert '<context>\n["It is blue."]\n</context>\n<response>\nGreen.\n</response>' in content


@pytest.mark.parametrize(
    ("prompt", "output", "content"),
    [
        ("{output[a][b]}|{output}", {"a": {"b": 1}, "c": 0}, "1|0"),
        ("{output[a][b]}|{output}", {"a": {"b": 1, "c": 2}, "d": 3}, '1|{"a": {"c": 2}, "d": 3}'),
        ("{output[-1]}|{output}", ["answer", "passage"], 'passage|["answer"]'),
        ("{output[a]}|{output}", {"a": 1}, "1|1"),
    ],
)
def test_the_output_leaves_out_only_what_is_shown_apart(model, prompt, output, content):
    assert shown(model, prompt, output=output) == content


def test_a_field_beside_the_expected_key_can_be_shown(model):
    prompt, expected = "{output} {expected} {expected[why]}", {"answer": 1, "why": 2}
    assert shown(model, prompt, {"expected_key": "answer"}, output=0, expected=expected) == "0 1 2"
