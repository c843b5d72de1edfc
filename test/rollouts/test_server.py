"""The OpenAI-compatible server, held to the real client."""

import json

import openai
import pytest
from helpers import row_gap, saying, tokenizer, wait_until

from torchrl_vllm import EnginePool, EpisodeError

HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {
    "type": "object",
    "properties": {"x": {"enum": [1, 2]}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
CALL = 'Well.<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'


def client_of(episode, **options):
    return openai.OpenAI(
        **{"base_url": episode.base_url, "api_key": episode.api_key, "max_retries": 0, **options}
    )


def test_a_conversation_whole_and_streamed_is_one_row(pool, updater, model):
    with pytest.raises(EpisodeError, match="serve"):
        client_of(pool.episode())
    pool.serve()
    episode = pool.episode(ignore_eos=True)
    with client_of(episode) as client:
        assert len(client.models.list().data) == 1
        first = client.chat.completions.create(
            model="any", messages=HELLO, max_tokens=5, logprobs=True, top_logprobs=2
        )
        [choice] = first.choices
        assert (choice.finish_reason, first.usage.completion_tokens) == ("length", 5)
        assert [len(step.top_logprobs) for step in choice.logprobs.content] == [2] * 5
        chunks = list(
            client.chat.completions.create(
                model="any",
                messages=[*HELLO, choice.message, *HELLO],
                max_completion_tokens=120,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
    [row] = episode.finish(1).unbind(0)
    parts = [chunk.choices[0].delta.content or "" for chunk in chunks[:-1]]
    assert sum(map(bool, parts)) > 1 and chunks[-1].usage.total_tokens == len(row["tokens", "full"])
    text = tokenizer().decode(row["tokens", "full"][-120:], skip_special_tokens=True)
    assert "".join(parts).rstrip("\ufffd") == text.rstrip("\ufffd")  # vLLM holds back half a character.
    assert row_gap(row, {updater.last_report.version: model}) < 1e-3


@pytest.mark.parametrize("parser, stream", [(None, False), (None, True), ("hermes", False)])
def test_tool_calls(engines, updater, parser, stream):
    with EnginePool(engines[0], tokenizer=tokenizer(), tool_parser=parser) as pool:
        pool.serve()
        episode = pool.episode()
        with client_of(episode) as client:
            request = {"model": "any", "messages": HELLO, "tools": TOOLS, "extra_body": saying(CALL)}
            if stream:
                with client.chat.completions.stream(**request) as events:
                    [choice] = events.get_final_completion().choices
            else:
                [choice] = client.chat.completions.create(**request).choices
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content, call.function.name) == (
                "tool_calls",
                "Well.",
                "f",
            )
            assert json.loads(call.function.arguments) == {"x": 1}
            messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
            client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=1)
        [row] = episode.finish(1).unbind(0)
    assert f"{CALL}<|im_end|>\n<|im_start|>tool\n42" in tokenizer().decode(row["tokens", "full"])


def test_a_demanded_call_and_a_botched_one(pool):
    pool.serve()
    spaces = dict.fromkeys(tokenizer().encode(" \n\t\r"), -100)
    with client_of(pool.episode()) as client:
        request = {"model": "any", "messages": HELLO, "tools": TOOLS}
        demanded = client.chat.completions.create(**request, tool_choice="required", logit_bias=spaces)
        assert json.loads(demanded.choices[0].message.tool_calls[0].function.arguments)["x"] in (1, 2)
        text = "<tool_call>{oops</tool_call>"
        message = client.chat.completions.create(**request, extra_body=saying(text)).choices[0].message
        assert (message.content, message.tool_calls) == (text, None)


def test_errors_have_openais_shape_and_cost_no_turn(pool):
    pool.serve(max_request_bytes=10_000)
    episode = pool.episode()

    def refusal(key=episode.api_key, **request):
        with client_of(episode, api_key=key) as client, pytest.raises(openai.APIStatusError) as caught:
            client.chat.completions.create(**{"model": "any", "messages": HELLO, **request})
        return caught.value.status_code, caught.value.code, caught.value.body["message"]

    assert refusal(key="sk-wrong")[:2] == (401, "invalid_api_key")
    long = [{"role": "user", "content": "a" * 300}]
    assert (
        refusal(messages=long)[:2]
        == refusal(messages=long, stream=True)[:2]
        == (400, "context_length_exceeded")
    )
    assert refusal(messages=long * 40)[0] == 413
    assert "temperature" in refusal(temperature="hot")[2]
    assert "role" in refusal(messages=[{"content": "a"}])[2]
    assert "other than text" in refusal(messages=[{"role": "user", "content": [{"type": "image_url"}]}])[2]
    with client_of(episode) as client:
        assert (
            len(client.chat.completions.create(model="any", messages=HELLO, n=2, max_tokens=1).choices) == 2
        )
    assert len(episode.finish(0)) == 2 and refusal()[0] == 401


def test_a_client_that_leaves_frees_its_slot(pool, engines):
    pool.serve()
    episode, before = pool.episode(ignore_eos=True), engines[0].stats()["generated_tokens"]
    with (
        client_of(episode) as client,
        client.chat.completions.create(model="m", messages=HELLO, stream=True) as stream,
    ):
        next(stream)
    wait_until(lambda: not engines[0].stats()["running"])
    assert engines[0].stats()["generated_tokens"] - before < 200
    with pytest.raises(EpisodeError, match="without a turn"):
        episode.finish(0)
