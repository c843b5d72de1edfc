"""Each route's fields, errors and events. ``test_clients`` holds them to the real clients."""

import pytest
import scripted
from chat_parts import CALL, END, MASK, SCHEMA, TOKENS, TOOLS, episode_of, events, post, texts, thinking, user
from scripted import ids, saying

CHAT, RESPONSES, MESSAGES, GENERATE = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
)
PLAIN = {
    CHAT: {"messages": [user("a")]},
    RESPONSES: {"input": "a"},
    MESSAGES: {"messages": [user("a")]},
    GENERATE: {"token_ids": [5]},
}


@pytest.fixture
def pool(scripted_pool):
    scripted_pool.serve()
    return scripted_pool


@pytest.mark.parametrize(
    "path, fields, name",
    [
        (CHAT, {"use_beam_search": True}, "use_beam_search"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (
            CHAT,
            {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}},
            "tool_choice",
        ),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": [user([{"type": "input_image"}])]}, "image"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"messages": [user([{"type": "image"}])]}, "image"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash"),
        (GENERATE, {"features": {"mm_hashes": {}}}, "features"),
        (GENERATE, {"sampling_params": {"temperatur": 1}}, "temperatur"),
        (GENERATE, {"token_ids": [10**6]}, "1000000"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(pool, path, fields, name):
    episode = episode_of(pool, max_tokens=1)
    refusal = post(episode, path, **{**PLAIN[path], **fields})
    assert refusal.status_code == 400 and name in refusal.json()["error"]["message"]
    assert refusal.json().get("type") == ("error" if path == MESSAGES else None)
    assert post(episode, path, **PLAIN[path], user="u", metadata={"k": "v"}).status_code == 200
    assert len(episode.finish(0)) == 1


OFF = "assistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    "template, path, fields, in_prompt",
    [
        ("qwen3", CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, OFF),
        ("qwen3", CHAT, {"reasoning_effort": "none"}, OFF),
        ("qwen3", MESSAGES, {"thinking": {"type": "disabled"}}, OFF),
        ("qwen3_thinking_2507", RESPONSES, {"reasoning": {"effort": "none"}}, "<think>\n</think>\n\n"),
        ("gptoss", CHAT, {"reasoning_effort": "low"}, "Reasoning: low"),
        ("gptoss", MESSAGES, {"output_config": {"effort": "high"}}, "Reasoning: high"),
        ("gemma4", MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "<|think|>"),
        (
            "qwen3",
            RESPONSES,
            {"instructions": "One.", "input": [{"role": "developer", "content": "Two."}, user("a")]},
            "system\nOne.\n\nTwo.",
        ),
        (
            "qwen2_5",
            MESSAGES,
            {"messages": [user("a"), {"role": "assistant", "content": "It is"}]},
            "assistant\nIt is!",
        ),
        ("qwen2_5", CHAT, {"add_generation_prompt": False}, f"a{END}\n!"),
    ],
)
def test_a_field_reaches_the_prompt(pool, template, path, fields, in_prompt):
    episode = episode_of(pool, template, saying("!"), max_tokens=1)
    post(episode, path, **{**PLAIN[path], **fields}).raise_for_status()
    assert in_prompt in texts(episode)[0][0]


def test_an_episodes_template_options_outrank_an_agents(pool, caplog):
    episode = episode_of(
        pool, script=saying("!"), variables={"enable_thinking": True, "reasoning_effort": None}, max_tokens=1
    )
    for effort in ("none", "high"):
        post(episode, CHAT, **PLAIN[CHAT], reasoning_effort=effort, verbosity="low").raise_for_status()
    assert [row.endswith("assistant\n!") for row, _ in texts(episode)] == [True, True]
    assert all(name in caplog.text for name in ("enable_thinking", "reasoning_effort", "verbosity"))


def test_responses_go_on_from_an_id_or_from_references(pool):
    script = saying(thinking("Hm.", CALL), **{"4711": thinking("So.", "Done.")})
    episode, asked = episode_of(pool, script=script), {"instructions": "Be brief."}
    asked["tools"] = [{"type": "function", **TOOLS[0]["function"]}]
    first = post(episode, RESPONSES, input="a", **asked).json()
    thought, call = first["output"]
    assert (thought["content"][0]["text"], call["name"], call["arguments"]) == ("Hm.", "f", '{"x": 1}')
    assert first["usage"]["output_tokens_details"]["reasoning_tokens"] == len(ids("<think>\nHm.\n</think>"))
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "4711"}
    second = post(episode, RESPONSES, input=[result], previous_response_id=first["id"], **asked).json()
    earlier, later = (
        [{"type": "item_reference", "id": item["id"]} for item in r["output"]] for r in (first, second)
    )
    third = post(
        episode,
        RESPONSES,
        input=[user("a"), *earlier, result, *later, user("b")],
        max_output_tokens=2,
        **asked,
    ).json()
    assert (third["status"], third["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    [(row, sampled)] = texts(episode)
    assert (
        sampled == thinking("Hm.", CALL) + thinking("So.", "Done.") + "<think>\n"
        and row.count("Be brief.") == 1
    )


def test_messages_lose_a_billing_line_and_are_counted_without_a_turn(pool):
    episode, messages = episode_of(pool, script=saying(thinking("Hm.", "One. Two."))), [user("a")]
    for turn in range(2):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: cch={turn};", "Be brief.")
        ]
        asked = {"system": system, "messages": messages, "tools": [{"name": "f", "input_schema": SCHEMA}]}
        counted = post(episode, f"{MESSAGES}/count_tokens", **asked).json()
        reply = post(episode, MESSAGES, **asked, stop_sequences=[" Two"]).json()
        assert (reply["stop_reason"], reply["stop_sequence"], reply["content"][1]["text"]) == (
            "stop_sequence",
            " Two",
            "One.",
        )
        assert counted["input_tokens"] == reply["usage"]["input_tokens"]
        messages = [*messages, {"role": "assistant", "content": reply["content"]}, user("b")]
    [(row, _)] = texts(episode)
    assert "billing" not in row and "system\nBe brief." in row


def test_too_long_a_prompt_is_refused_in_each_protocols_words(pool):
    episode, long = episode_of(pool), [user("a" * scripted.CONTEXT)]
    assert post(episode, RESPONSES, input=long).json()["error"]["code"] == "context_length_exceeded"
    assert (
        post(episode, GENERATE, token_ids=[5] * scripted.CONTEXT).json()["error"]["code"]
        == "context_length_exceeded"
    )
    assert (
        post(episode, MESSAGES, messages=long).json()["error"]["message"].startswith("prompt is too long: 16")
    )
    assert post(episode, f"{MESSAGES}/count_tokens", messages=long).json()["input_tokens"] > scripted.CONTEXT


def test_token_prompts_are_left_alone_and_extend_each_other(pool):
    episode, prompt, sampled = episode_of(pool, stop_token_ids=[], ignore_eos=True), ids("<s>a</s>"), []
    for stream in (False, True):
        answer = post(
            episode,
            GENERATE,
            token_ids=prompt,
            sampling_params={"max_tokens": 60, "logprobs": 1},
            stream=stream,
        )
        choices = [
            each["choices"][0] for each in (events(answer.iter_lines()) if stream else [answer.json()])
        ]
        tokens = [token for choice in choices for token in choice["token_ids"]]
        steps = [step for choice in choices for step in choice["logprobs"]["content"]]
        assert [step["token"] for step in steps] == [f"token_id:{token}" for token in tokens] and len(
            tokens
        ) == 60
        prompt, sampled = [*prompt, *tokens, 7], sampled + [step["logprob"] for step in steps]
    [row] = episode.finish(0).unbind(0)
    assert row[TOKENS].tolist() == prompt[:-1] and row["log_probs", "full"][
        row[MASK]
    ].tolist() == pytest.approx(sampled)


@pytest.mark.parametrize("path", PLAIN)
def test_an_episode_that_ends_under_a_stream_gives_an_error_event(pool, path):
    import httpx
    from chat_parts import request_of

    episode = episode_of(pool, script=saying("Long. " * 900))
    with httpx.Client(timeout=60, verify=False) as client:
        stream = events(
            client.send(request_of(episode, path, **PLAIN[path], stream=True), stream=True).iter_lines()
        )
        next(stream)
        episode.close()
        *_, last = stream
    assert "was closed" in last["error"]["message"]
    assert last.get("type") == ("error" if path in (RESPONSES, MESSAGES) else None)
