"""One chat template of each style, against transformers. ``benchmarks/templates.py`` does so for all that TRL ships."""

import asyncio
import copy
import json

import pytest
import scripted
import templates
from chat_parts import CALL, END, TOOLS, chat, episode_of, texts, thinking, user
from helpers import CHAT_TEMPLATE
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import saying
from templates import Oracle, reply_with, results_for

from torchrl_vllm import EnginePool, EpisodeCollector
from torchrl_vllm.rollouts.chat.replies import Setting
from torchrl_vllm.rollouts.chat.template import Templates

CORE = ["qwen3", "llama3_1", "deepseekv3", "gptoss", "gemma4"]
OTHERS = ["qwen3_5_think", "glm4_7", "deepseekv4_1_flash", "mistral_medium_3_5", "lfm2_2_5_v3"]
OTHERS += ["olmo3_instruct", "inkling", "muse_glimmer"]
WITH_TOOLS = CORE + OTHERS
WITHOUT_TOOLS = ["smollm2", "idefics3", "cohere2", "olmo3_think"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.newest) for name in CORE]
    + [pytest.param(name, marks=pytest.mark.slow) for name in OTHERS]
    + WITHOUT_TOOLS,
)
def test_a_template_is_right_or_refuses_tools(scripted_pool, name):
    trial = templates.Trial(scripted_pool, name)
    asyncio.run(trial.run())
    assert {"text", "outside text"} <= set(trial.passed)
    assert ({"one call", "cut call"} <= set(trial.passed)) == (name in WITH_TOOLS)


def reader_of(name):
    return Templates(scripted.tokenizer()).of({"chat_template": scripted.source(name)}).reader


TEXTS = st.text("ab \n\t\"'\\,:=(){}[]<>/é", max_size=12)
WORDS = st.text("abc ", max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(0.5) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("kl"), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("name", [*WITH_TOOLS, "qwen3_coder_v2"])
def test_any_arguments_are_read_back_from_transformers_rendering(name):
    reader, oracle = reader_of(name), Oracle(name)

    @settings(max_examples=25)
    @given(TEXTS, st.lists(VALUES, max_size=2))
    def check(city, tags):
        arguments = {"city": city, "tags": tags, "zip": "75001"}
        script = oracle.script(reply_with(calls=[arguments]), templates.TOOLS)
        raw = scripted.tokenizer().decode(scripted.ids(script)[:-1])
        [call] = reader.read(raw, Setting(tools=templates.TOOLS), (), "").calls
        assert call.arguments == arguments

    check()


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "inkling", "muse_spark", "gemma4_v5", "laguna"])
def test_a_growing_reply_is_always_a_start_of_the_whole(name):
    reader, oracle = reader_of(name), Oracle(name, enable_thinking=True)
    tokens = scripted.ids(oracle.script(reply_with("It is <b>7</b>.", "Count\n first.")))[:-1]
    setting = Setting(reader.ends_in_reasoning(oracle.render([templates.QUESTION])))
    raw, specials = scripted.tokenizer().decode(tokens), ()
    whole = reader.read(raw, setting, specials, "")
    assert (whole.text, whole.reasoning) == ("It is <b>7</b>.", "Count\n first.")
    parts = [reader.read_so_far(raw[:end], setting, specials, []) for end in range(len(raw))]
    assert all(whole.text.startswith(p.text) and whole.reasoning.startswith(p.reasoning) for p in parts)
    assert len({part.text for part in parts}) > 5


@pytest.mark.parametrize(
    "name, reply, text",
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Well.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}<|call|>',
            "Well.",
        ),
        (
            "llama3_1",
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {"x": 1}}<|eot_id|>',
            None,
        ),
        ("qwen2_5", f'Well.<tool_call>{{"arguments": {{"x": 1}},\n "name": "f"}}</tool_call>{END}', "Well."),
        (
            "qwen3_coder",
            f"<tool_call><function=f><parameter=x>1</parameter></function></tool_call>{END}",
            None,
        ),
    ],
)
def test_what_models_write_beside_their_templates_form(scripted_pool, name, reply, text):
    got = chat(episode_of(scripted_pool, name), [user("a")], TOOLS, **saying(reply))
    assert templates.gist(got)[::2] == (text or "", ["f"]) and templates.gist(got)[3] == [{"x": 1}]


@pytest.mark.parametrize(
    "name, text",
    [
        ("qwen2_5", "<tool_call>{oops}</tool_call>"),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": {"x": ' + "[" * 99 + "]" * 99 + "}}</tool_call>"),
        ("llama3_1", 'Write {"name": "f", "parameters": {"x": 1}} to call it.'),
        ("llama3_1", '{"name": "Ada"}'),
    ],
)
def test_what_is_no_call_stays_text(scripted_pool, name, text):
    got = chat(episode_of(scripted_pool, name), [user("a")], TOOLS, **saying(f"{text}</s>"))
    assert got == {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3", "gemma4", "rounds"])
def test_a_long_conversation_is_what_transformers_renders(scripted_pool, name):
    """Past its first turns, the template sees only an outline of it. One that counts its rounds must see all."""
    oracle = Oracle("qwen2_5" if name == "rounds" else name)
    replies = [reply_with("Seven."), reply_with(calls=[templates.SECOND] * 2)]
    scripts = [oracle.script(reply, templates.TOOLS) for reply in replies]
    source = oracle.options["chat_template"].replace("<think>\\n", "")
    if name == "rounds":
        source = source.replace(
            "+ message.role +", "+ message.role ~ (loop.index if message.role == 'user') +"
        )
    oracle.options["chat_template"] = source
    episode, messages, plain = episode_of(scripted_pool, source), [user("Weather?")], [user("Weather?")]
    for turn in range(24):
        calls = turn in (3, 20, 22)
        messages.append(chat(episode, messages, templates.TOOLS, **saying(scripts[calls])))
        messages, plain = (
            messages + results_for(messages[-1]),
            [*plain, replies[calls], *results_for(replies[calls])],
        )
    chat(episode, messages, templates.TOOLS, **saying("!"), max_tokens=1)
    [(row, _)] = texts(episode)
    wanted = oracle.render(plain, templates.TOOLS) + "!"
    if name == "deepseekv3":  # It forgets to open each turn with calls but the first.
        call = "<\uff5ctool\u2581call\u2581begin\uff5c>"
        opening = wanted.partition(call)[0].rpartition("Thanks.")[2]
        wanted = wanted.replace(f"Thanks.\n{call}", f"Thanks.{opening}{call}")
    assert row == wanted and ("user47" in row) == (name == "rounds")


def test_a_message_that_the_template_would_lose_is_refused_or_begins_a_row(scripted_pool, caplog):
    episode, messages = episode_of(scripted_pool, "deepseekv3_v4", saying("Yes.</s>")), [user("a")]
    messages += [chat(episode, messages), {"role": "system", "content": "Be brief."}, user("b")]
    chat(episode, messages)
    assert ["Be brief." in row for row, _ in texts(episode)] == [False, True]
    assert "puts a new message before the last reply" in caplog.text
    episode, messages = episode_of(scripted_pool, "gemma4", saying("Yes.<turn|>")), [user("a")]
    with pytest.raises(ValueError, match="leaves out a message of the role 'tool'"):
        chat(episode, [*messages, chat(episode, messages), {"role": "tool", "content": "4711"}])


def test_a_template_without_calls_takes_tools_with_a_named_parser(scripted_engine, scripted_pool):
    with pytest.raises(ValueError, match=r"tools cannot be used.*tool_parser"):
        chat(episode_of(scripted_pool, CHAT_TEMPLATE), [user("a")], TOOLS)
    with EnginePool(scripted_engine, tokenizer=scripted.tokenizer(), tool_parser="hermes") as pool:
        for choice in ("auto", "required"):
            episode, messages = episode_of(pool, CHAT_TEMPLATE, saying(CALL + END)), [user("a")]
            messages.append(chat(episode, messages, TOOLS, tool_choice=choice))
            chat(episode, messages + results_for(messages[-1]), TOOLS)
            [(row, _)] = texts(episode)
            assert f"{CALL}{END}\n<|im_start|>tool\n4710{END}" in row


def test_a_response_template_reads_calls_of_an_unknown_form(scripted_engine):
    call = "RUN {{ c.function.name }} {{ c.function.arguments | tojson | replace('\"', '~') }};"
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    template, own = (
        CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls),
        copy.deepcopy(scripted.tokenizer()),
    )
    with EnginePool(scripted_engine, tokenizer=own) as pool, pytest.raises(ValueError, match="unknown form"):
        chat(episode_of(pool, template), [user("a")], TOOLS)
    field = {"open_pattern": r"RUN (?P<name>\w+) ", "close": ";" + END, "repeats": True, "content": "json"}
    field["content_args"] = {"string_delims": [["~", "~"]]}
    field["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    own.response_template = {
        "start_anchor": "assistant\n",
        "fields": {"tool_calls": field, "content": {"close": END}},
    }
    with EnginePool(scripted_engine, tokenizer=own) as pool:
        episode, messages = episode_of(pool, template, saying(f"RUN f {{~x~: 1}};{END}")), [user("a")]
        messages.append(chat(episode, messages, TOOLS))
        chat(episode, messages + results_for(messages[-1]), TOOLS)
        [(row, _)] = texts(episode)
    assert f"RUN f {{~x~: 1}};{END}\n<|im_start|>tool\n4710{END}" in row


def test_a_template_of_ones_own_that_lists_its_tools_after_the_question(scripted_pool):
    listed = "{% if loop.first and tools %} Tools: {{ tools | tojson }}{% endif %}"
    call = "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>"
    calls = "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
    episode = episode_of(
        scripted_pool, CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + listed + calls)
    )
    got = chat(episode, [user("a")], TOOLS, **saying(f'Well.<call>f{{"x": 1}}</call>{END}'))
    assert templates.gist(got) == ("Well.", "", ["f"], [{"x": 1}])


def test_a_template_that_wants_ids_of_nine_characters(scripted_pool):
    template = (
        "{% for m in messages %}{% for c in m.tool_calls or [] %}"
        "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] }}"
        ', "id": "{{ c.id }}"}{{ \']\' if loop.last }}'
        "{% endfor %}{{ {'user': '[INST]%s[/INST]', 'tool': '[TOOL_RESULTS]%s[/TOOL_RESULTS]', 'assistant': '%s</s>'}"
        "[m.role] % (m.get('tool_call_id', '') + m.content) }}{% endfor %}"
    )
    reply = '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcDEF123"}]</s>'
    episode, messages = episode_of(scripted_pool, template, saying(reply)), [user("a")]
    messages.append(chat(episode, messages, TOOLS))
    chat(episode, messages + results_for(messages[-1]), TOOLS)
    assert texts(episode) == [
        (f"[INST]a[/INST]{reply}[TOOL_RESULTS]abcDEF1234710[/TOOL_RESULTS]{reply}", reply * 2)
    ]


def test_a_demanded_call_leaves_room_for_reasoning_and_yields_to_the_episode(scripted_pool):
    reply = thinking("Hm.", CALL)
    episode = episode_of(scripted_pool, script=saying(reply))
    got = chat(episode, [user("a")], TOOLS, tool_choice={"type": "function", "function": {"name": "f"}})
    assert templates.gist(got) == ("", "Hm.", ["f"], [{"x": 1}]) and texts(episode)[0][1] == reply
    pinned = episode_of(scripted_pool, structured_outputs={"choice": ["No."]})
    assert chat(pinned, [user("a")], TOOLS, tool_choice="required")["content"] == "No."
    with pytest.raises(ValueError, match="no such tool"):
        chat(pinned, [user("a")], TOOLS, tool_choice={"type": "function", "function": {"name": "g"}})


@pytest.mark.parametrize("name", ["gemma4", "qwen3_coder", "lfm2_2_5_v4", "olmo3_instruct"])
def test_a_demanded_call_keeps_to_a_nested_schema(scripted_pool, name):
    point = {
        "type": "object",
        "properties": {"c": {"enum": ["it's", "b"]}},
        "required": ["c"],
        "additionalProperties": False,
    }
    properties = {"p": {"$ref": "#/$defs/Point"}, "q": {"anyOf": [{"const": "it's"}, {"type": "null"}]}}
    schema = {"type": "object", "properties": properties, "required": ["p", "q"], "$defs": {"Point": point}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    episode = episode_of(scripted_pool, name, variables={"enable_thinking": False})
    for seed in range(3):
        got = chat(
            episode,
            [user("a")],
            tools,
            tool_choice="required",
            parallel_tool_calls=False,
            seed=seed,
            max_tokens=127,
        )
        [arguments] = templates.gist(got)[3]
        assert arguments["p"] in ({"c": "it's"}, {"c": "b"}) and arguments["q"] in ("it's", None)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss"])
def test_a_json_answer_comes_after_the_reasoning_and_leaves_tools_free(scripted_pool, name):
    oracle, answer = Oracle(name), {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2]]}}}
    got = chat(episode_of(scripted_pool, name), [user("a")], response_format=answer, max_tokens=200)
    assert json.loads(got["content"]) in ([1], [2])
    script = oracle.script(reply_with(thought="Hm.", calls=[templates.SECOND]), templates.TOOLS)
    got = chat(
        episode_of(scripted_pool, name),
        [user("a")],
        templates.TOOLS,
        response_format=answer,
        **saying(script),
    )
    assert templates.gist(got) == ("", "Hm.", ["get_weather"], [templates.SECOND])


def test_a_reward_gets_an_answer_without_reasoning_that_only_special_tokens_mark(scripted_pool):
    oracle = Oracle("gptoss")
    sampling = {"chat_template_kwargs": oracle.options, "stop_token_ids": scripted.ids("<|return|>")}
    sampling |= saying(oracle.script(reply_with("Seven.", "Count.")))
    collector = EpisodeCollector(
        scripted_pool, rows=["a"], prompt=str, reward=lambda _: [0], sampling=sampling
    )
    [group] = collector.groups()
    collector.shutdown()
    assert group.episodes[0].completion == "Seven."
