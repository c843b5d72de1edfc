"""The OpenAI-compatible server, held to the real client."""

import itertools
import json

import openai
import pytest
import scripted
from chat_parts import CALL, TOOLS, episode_of, post, texts, thinking
from helpers import row_gap, saying, tokenizer, wait_until

from torchrl_vllm import EnginePool, EpisodeError

HELLO = [{"role": "user", "content": "hi"}]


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
    assert "".join(parts) == text
    assert row_gap(row, {updater.last_report.version: model}) < 1e-3


@pytest.mark.parametrize("parser, stream", [(None, False), (None, True), ("hermes", False)])
def test_tool_calls(scripted_engine, parser, stream):
    with EnginePool(scripted_engine, tokenizer=scripted.tokenizer(), tool_parser=parser) as pool:
        pool.serve()
        episode = episode_of(pool, script=scripted.saying(reply := thinking("Hm.", f"Well.\n{CALL}")))
        with client_of(episode) as client:
            request = {"model": "any", "messages": HELLO, "tools": TOOLS}
            if stream:
                with client.chat.completions.stream(**request) as events:
                    [choice] = events.get_final_completion().choices
            else:
                [choice] = client.chat.completions.create(**request).choices
            message, [call] = choice.message, choice.message.tool_calls
            assert (choice.finish_reason, message.reasoning_content, message.content) == (
                "tool_calls",
                "Hm.",
                "Well.",
            )
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": 1})
            messages = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
            client.chat.completions.create(model="any", messages=messages, tools=TOOLS, max_tokens=1)
        [(row, _)] = texts(episode)
    assert f"{reply}\n<|im_start|>user\n<tool_response>\n42" in row


@pytest.mark.parametrize("stop", [None, "lo"])
@pytest.mark.newest
def test_a_text_is_the_same_on_any_engine_and_with_log_probabilities(engines, http_engine, stop):
    """Its last token is the one that ends a turn, or completes the stop string."""
    said = {**saying("hello"), "stop": stop, "max_tokens": 9}
    for engine, keeps, top in itertools.product((engines[0], http_engine), (False, True), (0, 2)):
        wanted = "hello" if keeps or not stop else "hel"
        [sample] = engine.generate([[5]], **said, include_stop_str_in_output=keeps, logprobs=top)
        with EnginePool(engine, tokenizer=tokenizer()) as pool:
            pool.serve()
            fields = {**said, "include_stop_str_in_output": keeps, "logprobs": True, "top_logprobs": top}
            answer = post(pool.episode(), "/v1/chat/completions", messages=HELLO, **fields).json()
        assert (sample.text, answer["choices"][0]["message"]["content"]) == (wanted, wanted)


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


def test_a_client_that_leaves_frees_its_slot_and_keeps_its_turn(pool, engines, updater, model):
    pool.serve()
    episode, before = pool.episode(ignore_eos=True), engines[0].stats()["generated_tokens"]
    with (
        client_of(episode) as client,
        client.chat.completions.create(model="m", messages=HELLO, stream=True) as stream,
    ):
        seen = next(stream).choices[0].delta.content
    wait_until(lambda: not engines[0].stats()["running"])
    assert engines[0].stats()["generated_tokens"] - before < 200
    [row] = episode.finish(0).unbind(0)
    sampled = row["tokens", "full"][row["masks", "all_assistant_mask"]]
    assert tokenizer().decode(sampled, skip_special_tokens=True).startswith(seen)
    assert row["finish_reason"] == "abort" and row_gap(row, {updater.last_report.version: model}) < 1e-3
