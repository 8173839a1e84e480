"""One scripted conversation in each API's own words: two tool calls at once, then an answer.

Each reply has 1,000 tokens of input, 400 of them cached, and 100 of output.
"""

import itertools
import json

CALLS = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "東京")]
ANSWER = "Rain in both."

_replies = itertools.count()


def respond(body):
    is_done = "rain in" in json.dumps(body)
    calls = [] if is_done else CALLS
    api = _responses if "input" in body else _messages if "claude" in body["model"] else _chat
    reply, events = api(next(_replies), body["model"], calls)
    if not body.get("stream"):
        return reply
    lines = (
        (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
        for each in events
    )
    ending = "data: [DONE]\n\n" if api is _chat else ""
    return 200, {"content-type": "text/event-stream"}, ("".join(lines) + ending).encode()


def _chat(number, model, calls):
    made = [
        {
            "id": f"call_{number}_{at}",
            "type": "function",
            "function": call | {"arguments": json.dumps(call["arguments"])},
        }
        for at, call in enumerate(calls)
    ]
    said = {"content": None, "tool_calls": made} if calls else {"content": ANSWER}
    end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    usage["prompt_tokens_details"] = {"cached_tokens": 400}
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": model}
    choice = end | {"message": {"role": "assistant", **said}}
    reply = head | {"object": "chat.completion", "choices": [choice], "usage": usage}

    deltas = [{"tool_calls": [{"index": at, **call}]} for at, call in enumerate(made)] or [said]
    choices = [{"index": 0, "delta": each} for each in ({"role": "assistant"}, *deltas)]
    chunks = [{"choices": [each]} for each in (*choices, end | {"delta": {}})]
    chunks.append({"choices": [], "usage": usage})
    return reply, [head | {"object": "chat.completion.chunk"} | each for each in chunks]


def _responses(number, model, calls):
    text = {"type": "output_text", "text": ANSWER, "annotations": []}
    items = [
        call
        | {"type": "function_call", "id": f"fc_{number}_{at}", "call_id": f"call_{number}_{at}"}
        | {"arguments": json.dumps(call["arguments"]), "status": "completed"}
        for at, call in enumerate(calls)
    ] or [
        {"type": "message", "id": "msg_1", "role": "assistant"}
        | {"status": "completed", "content": [text]}
    ]
    usage = {"input_tokens": 1000, "output_tokens": 100, "total_tokens": 1100}
    usage["input_tokens_details"] = {"cached_tokens": 400}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    head = {"id": f"resp_{number}", "object": "response", "created_at": 1, "model": model}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    reply = head | {"status": "completed", "output": items, "usage": usage}

    begun = head | {"status": "in_progress", "output": []}
    events = [{"type": "response.created", "response": begun}]
    for at, item in enumerate(items):
        place = {"output_index": at, "item_id": item["id"]}
        if calls:
            empty = {"arguments": ""}
            delta = {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        else:
            empty = {"content": []}
            delta = {"type": "response.output_text.delta", "delta": ANSWER, "content_index": 0}
        events += [
            place | {"type": "response.output_item.added", "item": item | empty},
            place | delta,
            place | {"type": "response.output_item.done", "item": item},
        ]
    events.append({"type": "response.completed", "response": reply})
    return reply, [each | {"sequence_number": at} for at, each in enumerate(events)]


def _messages(number, model, calls):
    blocks = [
        {
            "type": "tool_use",
            "id": f"call_{number}_{at}",
            "name": call["name"],
            "input": call["arguments"],
        }
        for at, call in enumerate(calls)
    ] or [{"type": "text", "text": ANSWER}]
    end = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 100}
    usage["cache_creation_input_tokens"] = 0
    head = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": model}
    reply = head | end | {"content": blocks, "usage": usage}

    begun = head | {"content": [], "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": begun}]
    for at, block in enumerate(blocks):
        if calls:
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = {"text": ""}, {"type": "text_delta", "text": ANSWER}
        events += [
            {"type": "content_block_start", "index": at, "content_block": block | empty},
            {"type": "content_block_delta", "index": at, "delta": delta},
            {"type": "content_block_stop", "index": at},
        ]
    events += [{"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"}]
    return reply, events
