import json

import pytest

from evalbook.tracing.messages import messages_apart, turns_of

ARGUMENTS = {"city": "Oslo"}
TEXT = json.dumps(ARGUMENTS)


def said(role, *parts, key="content"):
    return {"role": role, key: list(parts)}


SHAPES = {
    "chat": [
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "function": {"name": "sky", "arguments": TEXT}}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ],
    "responses": [
        {"type": "function_call", "call_id": "1", "name": "sky", "arguments": TEXT},
        {"type": "function_call_output", "call_id": "1", "output": "Rain"},
    ],
    "anthropic": [
        said("assistant", {"type": "tool_use", "id": "1", "name": "sky", "input": ARGUMENTS}),
        said("user", {"type": "tool_result", "tool_use_id": "1", "content": "Rain"}),
    ],
    "gen_ai": [
        said(
            "assistant",
            {"type": "tool_call", "id": "1", "name": "sky", "arguments": ARGUMENTS},
            key="parts",
        ),
        said("tool", {"type": "tool_call_response", "id": "1", "response": "Rain"}, key="parts"),
    ],
}
READ = [f"→ sky({TEXT})", f"← sky({TEXT})\nRain"]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_tool_call_reads_the_same_in_every_shape(shape):
    assert [turn.text for turn in turns_of(SHAPES[shape])] == READ


def test_gen_ai_attributes_are_a_conversation_unless_they_were_cut_short():
    messages, others = messages_apart(
        {
            "gen_ai.system_instructions": '[{"type": "text", "content": "Be brief."}]',
            "gen_ai.input.messages": json.dumps(SHAPES["gen_ai"]),
            "gen_ai.output.messages": '[{"role": "assi',
        }
    )
    assert [turn.text for turn in turns_of(messages)] == ["Be brief.", *READ]
    assert others == {"gen_ai.output.messages": '[{"role": "assi'}


def test_a_record_that_only_resembles_a_message_loses_nothing():
    assert turns_of([{"role": "user", "content": "Hi"}, 3]) == []
    record = {"name": "Ada", "input": "x", "age": 36}
    assert json.loads(turns_of(said("admin", record))[0].text) == record
