"""The same small agent on each SDK, and on LangChain over each."""

import json

import anthropic
import openai
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

import evalbook as eb

SYSTEM = "Be brief."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
GPT, CLAUDE = "gpt-4o", "claude-sonnet-4-5"


def weather(city: str) -> str:
    """The weather in a city."""
    return f"rain in {city}"


def chat(url, stream):
    llm = openai.OpenAI(base_url=url, api_key="test")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

    def ask(**request):
        if not stream:
            message = llm.chat.completions.create(**request).choices[0].message
            return message.content, message.tool_calls
        options = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = llm.chat.completions.create(**request, **options)
        deltas = [choice.delta for chunk in chunks for choice in chunk.choices]
        text = "".join(each.content or "" for each in deltas)
        return text, [call for each in deltas for call in each.tool_calls or ()]

    def task(input):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": input}]
        while True:
            text, calls = ask(model=GPT, messages=list(messages), tools=tools)
            if not calls:
                return text
            made = [call.model_dump(exclude={"index"}) for call in calls]
            messages.append({"role": "assistant", "tool_calls": made})
            for call in calls:
                result = weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    return task


def responses(url, stream):
    llm = openai.OpenAI(base_url=url, api_key="test")
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]

    def ask(**request):
        if stream:
            return list(llm.responses.create(**request, stream=True))[-1].response
        return llm.responses.create(**request)

    def task(input):
        items = [{"role": "user", "content": input}]
        while True:
            reply = ask(model=GPT, instructions=SYSTEM, input=list(items), tools=tools)
            if reply.output_text:
                return reply.output_text
            items += [call.model_dump(exclude_none=True) for call in reply.output]
            for call in reply.output:
                result = {"call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
                items.append({"type": "function_call_output", **result})

    return task


def messages(url, stream):
    llm = anthropic.Anthropic(base_url=url, api_key="test")
    tools = [{"name": "weather", "input_schema": SCHEMA}]

    def ask(**request):
        if not stream:
            return llm.messages.create(**request)
        with llm.messages.stream(**request) as events:
            for _ in events:
                pass
            return events.get_final_message()

    def task(input):
        said = [{"role": "user", "content": input}]
        while True:
            reply = ask(
                model=CLAUDE, max_tokens=99, system=SYSTEM, messages=list(said), tools=tools
            )
            if reply.stop_reason != "tool_use":
                return reply.content[0].text
            results = [
                {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
                for call in reply.content
            ]
            made = [call.model_dump(exclude_none=True) for call in reply.content]
            said += [{"role": "assistant", "content": made}, {"role": "user", "content": results}]

    return task


def langchain_openai(url, stream):
    model = ChatOpenAI(model=GPT, base_url=url, api_key="test", streaming=stream, stream_usage=True)
    return _on_langchain(model)


def cached_langchain(url):
    llm = eb.cached(openai.OpenAI(base_url=url, api_key="test"))
    clients = {"client": llm.chat.completions, "root_client": llm}
    return _on_langchain(ChatOpenAI(model=GPT, base_url=url, api_key="test", **clients))


def langchain_anthropic(url, stream):
    return _on_langchain(
        ChatAnthropic(model=CLAUDE, base_url=url, api_key="test", streaming=stream)
    )


def _on_langchain(model):
    run_tool = tool(weather)
    llm = model.bind_tools([run_tool])

    def task(input):
        said = [("system", SYSTEM), ("user", input)]
        while (reply := llm.invoke(list(said))).tool_calls:
            said += [reply, *map(run_tool.invoke, reply.tool_calls)]
        return str(reply.text)

    return task
