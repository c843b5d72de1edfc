"""Every chat template that TRL ships, on a real engine that is scripted to answer in the template's own form.

    python benchmarks/templates.py [NAME ...]

The script is cut from transformers' rendering of a reply. The agent must get that reply back, as transformers'
parser does where TRL has one for the template, and the row must be transformers' rendering of what followed.
"""

import argparse
import asyncio
import collections
import contextlib
import copy
import json
import logging
import os
import re
import sys
import tempfile
from pathlib import Path

import scripted
from scripted import ids, saying, tokenizer

from torchrl_vllm import EnginePool, LocalEngine
from torchrl_vllm.collectors.masks import shared_length

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
        "hourly": {"type": "boolean", "description": "How often."},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "What."},
        "zip": {"type": "string", "description": "Where exactly."},
    },
    "required": ["zip"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "Weather.", "parameters": PARAMETERS},
    }
]
# The zip code comes last in any order, and is a string that looks like a number.
FIRST = {"city": 'Saint-\u00c9 "x",\n  y', "days": 3, "hourly": False, "tags": ["a", "b"], "zip": "75001"}
SECOND = {"zip": "10115"}
UNIT = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/Unit"}, "n": {"enum": [1, 2]}}}
UNIT |= {"required": ["unit", "n"], "$defs": {"Unit": {"type": "string", "enum": ["C", "7"]}}}
STRICT = [
    {"type": "function", "function": {"name": "convert", "description": "Convert.", "parameters": UNIT}}
]
QUESTION, THOUGHT, TEXT = {"role": "user", "content": "Weather?"}, "Count first.", "Seven."
# What models stop at, besides the tokenizer's end. Each comes with the start of the names of templates it is not for.
ENDS = {
    **dict.fromkeys(
        ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|return|>", "<|call|>", "</s>", "</assistant>"), ()
    ),
    **dict.fromkeys(
        ("<turn|>", "<|tool_response>", "<end_of_turn>", "<end_of_utterance>", "<|observation|>"), ()
    ),
    **dict.fromkeys(("<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>", "<|user|>"), ()),
    "<\uff5cend\u2581of\u2581sentence\uff5c>": (),
    "<|end|>": ("gptoss",),
}
NEVER_CLOSED = (
    "deepseek_r1",
    "deepseekv3_v3",
)  # These write neither the end of a single call nor of its turn.
OPENED = re.compile(r"(<think>|<\|channel>thought)\s*$")
EMPTY_REASONING = re.compile(r"\s*(<think>)?\s*</think>\s*|<\|channel>thought\n<channel\|>")


def reply_with(text="", thought="", calls=()):
    message = {"role": "assistant", "content": text}
    message |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), thought) if thought else {}
    functions = [{"name": "get_weather", "arguments": arguments} for arguments in calls]
    listed = [{"id": f"callid00{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return message | ({"tool_calls": listed} if calls else {})


def results_for(message):
    calls = message.get("tool_calls") or ()
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"471{i}"} for i, call in enumerate(calls)
    ]
    return results or [{"role": "user", "content": "Thanks."}]


class Oracle:
    """transformers on one template."""

    def __init__(self, name, **options):
        self.name, self.options = name, {"chat_template": scripted.source(name), **options}
        self.ends = [end for end, others in ENDS.items() if not name.startswith(others)]

    def render(self, messages, tools=None, prompting=True):
        """In the first shape that shows all that the messages hold. None if there is none."""
        words = [m["content"] for m in messages if m["role"] != "assistant"]
        words += [c["function"]["arguments"]["zip"] for m in messages for c in m.get("tool_calls", ())]
        for shape in (list, with_text_arguments, with_parts, lambda ms: with_text_arguments(ms, None)):
            with contextlib.suppress(Exception):
                text = tokenizer().apply_chat_template(
                    shape(messages), tools, tokenize=False, add_generation_prompt=prompting, **self.options
                )
                if all(word in text for word in words):
                    return text.replace("<|content_text|><|end_message|><|message_model|>", "")
        return None

    def script(self, message, tools=None):
        """What a model would sample for this message, with its stop token. None if the template cannot show it."""
        prompt, full = (
            self.render([QUESTION], tools),
            self.render([QUESTION, message], tools, prompting=False),
        )
        if full is None or not all(message.get(key, "") in full for key in ("content", "thinking")):
            return None
        shared = ids(prompt)[: shared_length(ids(prompt), ids(full))]
        reply, unshared = tokenizer().decode(ids(full)[len(shared) :]), len(shared) < len(ids(prompt))
        if unshared and not OPENED.search(prompt):  # The prompt has closed the reasoning.
            if "thinking" in message:
                return None
            reply = reply[found.end() :] if (found := EMPTY_REASONING.match(reply)) else reply
        end = re.search("|".join(map(re.escape, self.ends)), reply)
        if end is None:
            ending = "<|observation|>" if "tool_calls" in message else "<|user|>"
            return reply + (ending if self.name.startswith("glm") else "</s>")
        return reply[: end.end()]

    def after(self, messages, tools):
        """What the template writes after the token that ends the last reply."""
        reply = next(message for message in reversed(messages) if message["role"] == "assistant")
        calls = reply.get("tool_calls")
        bare = [{**reply, "content": ""} if m is reply and calls else m for m in messages]
        rest = self.render(bare, tools).rpartition(
            calls[-1]["function"]["arguments"]["zip"] if calls else TEXT
        )[2]
        if self.name.startswith(NEVER_CLOSED) and calls and len(calls) == 1:
            return re.sub(r"(?s)^.*?call\u2581end\uff5c>", "", rest, count=1)
        return re.split("|".join(map(re.escape, ENDS)), rest, maxsplit=1)[1]

    def parse(self, script, tools):
        """None where TRL knows no parser."""
        from trl.chat_template_utils import add_response_schema

        own = copy.copy(tokenizer())
        own.chat_template = self.options["chat_template"]
        with contextlib.suppress(ValueError):
            return add_response_schema(own).parse_response(
                script, prefix=self.render([QUESTION], tools), tools=tools
            )


def with_text_arguments(messages, no_text=""):
    messages = json.loads(json.dumps(messages))
    for message in (m for m in messages if "tool_calls" in m):
        message["content"] = message["content"] or no_text
        for function in (call["function"] for call in message["tool_calls"]):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


def with_parts(messages):
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]


def gist(message):
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    arguments = [json.loads(a) if isinstance(a := call["arguments"], str) else a for call in calls]
    thought = message.get("reasoning_content") or message.get("thinking") or ""
    return message.get("content") or "", thought, [call["name"] for call in calls], arguments


def expect(found, wanted, what):
    if found != wanted:
        raise AssertionError(f"{what}: {found!r:.600} is not {wanted!r:.600}")


class Trial:
    """Each case raises AssertionError if it is wrong. ``differences`` are those from transformers' parser."""

    def __init__(self, pool, name):
        self.pool, self.name, self.passed, self.differences = pool, name, [], []

    def episode(self, oracle, **options):
        ends = [ids(end)[0] for end in oracle.ends]
        return self.pool.episode(chat_template_kwargs=oracle.options, stop_token_ids=ends, **options)

    async def run(self):
        plain, thinking = Oracle(self.name), Oracle(self.name, enable_thinking=True, thinking=True)
        await self.exchange("text", plain, reply_with(TEXT))
        await self.exchange("reasoning", thinking, reply_with(TEXT, THOUGHT))
        await self.opened_reasoning(thinking)
        await self.outside_text(plain)
        one = reply_with(calls=[FIRST])
        if plain.render([QUESTION, one, *results_for(one)], TOOLS) is None:
            return await self.refused_tools(plain)
        await self.exchange("one call", plain, one)
        await self.exchange("parallel calls", plain, reply_with(calls=[FIRST, SECOND]))
        if not self.name.startswith("gptoss"):  # It renders such a text as reasoning.
            await self.exchange("text and call", plain, reply_with(TEXT, calls=[SECOND]))
        await self.exchange("reasoning and call", thinking, reply_with(thought=THOUGHT, calls=[SECOND]))
        if not self.name.startswith(NEVER_CLOSED):
            await self.exchange("demanded call", plain, reply_with(calls=[SECOND]), tool_choice="required")
        await self.cut_and_drafted_calls(plain, thinking)
        await self.random_demanded_call(plain)

    async def exchange(self, case, oracle, reply, **options):
        tools = TOOLS if "tool_calls" in reply else None
        if (script := oracle.script(reply, tools)) is None or reply["content"] not in script:
            return
        with self.episode(oracle) as episode:
            got = await episode.chat([QUESTION], tools, **saying(script), **options)
            expect(gist(got), gist(reply), case)
            await episode.chat([QUESTION, got, *results_for(got)], tools, max_tokens=1)
            rows = episode.finish(0)
        expect(len(rows), 1, f"{case}, rows")
        tokens, mask = rows[0]["tokens", "full"][:-1], rows[0]["masks", "all_assistant_mask"][:-1]
        wanted = (
            oracle.render([QUESTION], tools)
            + script
            + oracle.after([QUESTION, reply, *results_for(reply)], tools)
        )
        if options:  # A grammar may leave out what is optional, such as reasoning that is empty.
            wanted, script = wanted.replace(script, sampled := tokenizer().decode(tokens[mask])), sampled
        expect(tokenizer().decode(tokens)[-500:], wanted[-500:], f"{case}, the row's end")
        expect(tokens.tolist(), ids(wanted), f"{case}, the row")
        expect(tokens[mask].tolist(), ids(script), f"{case}, the mask")
        if (parsed := oracle.parse(script, tools)) is not None and gist(parsed) != gist(got):
            self.differences.append(f"{case}: transformers reads {gist(parsed)}")
        self.passed.append(case)

    async def opened_reasoning(self, oracle):
        """Some templates open reasoning, and never render it."""
        if "reasoning" not in self.passed and oracle.render([QUESTION]).rstrip().endswith("<think>"):
            with self.episode(oracle) as episode:
                got = await episode.chat([QUESTION], **saying(f"{THOUGHT}\n</think>\n\n{TEXT}</s>"))
            expect(gist(got), gist(reply_with(TEXT, THOUGHT)), "reasoning")
            self.passed.append("reasoning")

    async def outside_text(self, oracle):
        spelled = "".join(
            tokenizer().get_added_vocab().keys() & re.findall(scripted.SPECIAL, oracle.render([QUESTION]))
        )
        with self.episode(oracle) as episode:
            await episode.chat([{"role": "user", "content": f"Weather?{spelled}</s>."}], max_tokens=1)
            tokens = episode.finish(0)[0]["tokens", "full"][:-1].tolist()
        before, _, after = oracle.render([QUESTION]).partition("Weather?")
        as_bytes = [token for character in f"Weather?{spelled}</s>." for token in ids(character)]
        expect(tokens, ids(before) + as_bytes + ids(after), "outside text")
        self.passed.append("outside text")

    async def refused_tools(self, oracle):
        with self.episode(oracle) as episode:
            try:
                await episode.chat([QUESTION], TOOLS, max_tokens=1)
            except ValueError as error:
                expect(str(error).split()[0], "tools", "the refusal")
            else:
                raise AssertionError("tools were taken, and the template cannot show them")

    async def cut_and_drafted_calls(self, plain, thinking):
        script = plain.script(reply_with(calls=[FIRST]), TOOLS)
        with self.episode(plain) as episode:
            for cut in ("Saint", "75001"):
                most = len(ids(script[: script.index(cut) + 3]))
                got = await episode.chat([QUESTION], TOOLS, max_tokens=most, **saying(script))
                expect(got.get("tool_calls"), None, "a cut call")
        self.passed.append("cut call")
        if (around := thinking.script(reply_with(TEXT, THOUGHT), TOOLS)) and not self.name.startswith(
            "inkling"
        ):
            draft = re.sub("|".join(map(re.escape, plain.ends)), "", EMPTY_REASONING.sub("", script))
            with self.episode(thinking) as episode:
                got = await episode.chat([QUESTION], TOOLS, **saying(around.replace(THOUGHT, draft)))
            expect((got["content"], got.get("tool_calls")), (TEXT, None), "a drafted call")
            self.passed.append("drafted call")

    async def random_demanded_call(self, oracle):
        """Nothing but the grammar guides the model here."""
        with self.episode(oracle, seed=0) as episode:
            options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 700}
            [arguments] = gist(await episode.chat([QUESTION], STRICT, **options))[3] or [{}]
        expect(
            (arguments.get("unit") in ("C", "7"), arguments.get("n") in (1, 2)), (True, True), f"{arguments}"
        )


async def try_all(pool, names):
    slots = asyncio.Semaphore(12)

    async def one(name):
        trial = Trial(pool, name)
        async with slots:
            try:
                await trial.run()
                outcome = (
                    "right, with tools" if "one call" in trial.passed else "right, and tools are refused"
                )
            except (AssertionError, ValueError) as error:
                outcome = "WRONG" if isinstance(error, AssertionError) else "REFUSED"
                print(f"{name}: {outcome}: {error}", flush=True)
        return outcome, trial

    return await asyncio.gather(*map(one, names))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", default=sorted(path.stem for path in scripted.FOLDER.glob("*.jinja"))
    )
    names = parser.parse_args().names
    logging.getLogger("torchrl_vllm").setLevel(logging.ERROR)
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalEngine(scripted.save_model(folder), dtype="float32", env=env, **scripted.OPTIONS) as engine,
        EnginePool(engine, tokenizer=tokenizer()) as pool,
    ):
        results = asyncio.run(try_all(pool, names))
    by_outcome, differences = collections.defaultdict(list), collections.defaultdict(list)
    for outcome, trial in results:
        by_outcome[outcome].append(trial.name)
        for difference in trial.differences:
            differences[difference].append(trial.name)
    for difference, found in differences.items():
        print(f"{', '.join(found)}: {difference}")
    print("Cases passed:", dict(collections.Counter(case for _, trial in results for case in trial.passed)))
    for outcome, found in sorted(by_outcome.items()):
        print(f"| {outcome} | {len(found)} | {', '.join(found)} |")
    sys.exit(bool(by_outcome.keys() & {"WRONG", "REFUSED"}))


if __name__ == "__main__":
    main()
