"""Runs in the clients' own environment: each client holds one conversation, in the episode whose key it is given."""

import asyncio
import json
import sys

import agents
import anthropic
import openai

URL, KEYS = sys.argv[1], json.loads(sys.argv[2])
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
agents.set_tracing_disabled(True)


@agents.function_tool
def f(x: int) -> int:
    """A tool."""
    return 4710 + x


def openai_responses(key, stream):
    def ask():
        request = {
            "model": "any",
            "input": items,
            "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}],
        }
        if not stream:
            return client.responses.create(**request)
        with client.responses.stream(**request) as events:
            return events.get_final_response()

    with openai.OpenAI(base_url=URL, api_key=key, _strict_response_validation=True) as client:
        items = [{"role": "user", "content": "Go."}]
        thought, _, call = (first := ask()).output
        assert (thought.content[0].text, first.output_text, json.loads(call.arguments)) == (
            "Hm.",
            "Well.",
            {"x": 1},
        )
        items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "4711"}]
        items += [*ask().output, {"role": "user", "content": "Thanks."}]
        return (last := ask()).output_text, last.usage.total_tokens


def anthropic_messages(key, stream):
    def ask():
        request = {"model": "any", "messages": messages, "tools": [{"name": "f", "input_schema": SCHEMA}]}
        counted = client.messages.count_tokens(**request).input_tokens
        if stream:
            with client.messages.stream(**request, max_tokens=500) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request, max_tokens=500)
        assert reply.usage.input_tokens == counted
        messages.append({"role": "assistant", "content": reply.content})
        return reply

    with anthropic.Anthropic(
        base_url=URL.removesuffix("/v1"), api_key=key, _strict_response_validation=True
    ) as client:
        messages = [{"role": "user", "content": "Go."}]
        thought, text, call = (first := ask()).content
        assert (thought.thinking, text.text, call.input, first.stop_reason) == (
            "Hm.",
            "Well.",
            {"x": 1},
            "tool_use",
        )
        messages.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "4711"}]}
        )
        ask()
        messages.append({"role": "user", "content": "Thanks."})
        last = ask()
        try:
            client.with_options(api_key="wrong").models.list()
        except anthropic.AuthenticationError as error:
            assert error.body["error"]["type"] == "authentication_error" and client.models.list().data
            return last.content[-1].text, last.usage.input_tokens + last.usage.output_tokens


def agents_sdk(key, stream, api="responses"):
    """With the SDK's default model and settings."""

    async def run(given):
        if not stream:
            return await agents.Runner.run(agent, given)
        result = agents.Runner.run_streamed(agent, given)
        async for _ in result.stream_events():
            pass
        return result

    async def converse():
        async with openai.AsyncOpenAI(base_url=URL, api_key=key) as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agents.set_default_openai_api(api)
            first = await run("Go.")
            last = await run([*first.to_input_list(), {"role": "user", "content": "Thanks."}])
            return last.final_output, last.raw_responses[-1].usage.total_tokens

    agent = agents.Agent(name="Any", instructions="Be brief.", tools=[f])
    return asyncio.run(converse())


CLIENTS = {
    "responses": openai_responses,
    "anthropic": anthropic_messages,
    "agents": agents_sdk,
    "agents on chat": lambda key, stream: agents_sdk(key, stream, "chat_completions"),
}
print(
    json.dumps(
        {
            name: CLIENTS[name.removesuffix(", streamed")](key, "streamed" in name)
            for name, key in KEYS.items()
        }
    )
)
