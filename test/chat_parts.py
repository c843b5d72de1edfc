"""Episodes on the scripted engine, and plain HTTP requests to them."""

import asyncio
import json

import httpx
import scripted
from templates import Oracle

TOKENS, MASK = ("tokens", "full"), ("masks", "all_assistant_mask")
SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
END = "<|im_end|>"


def user(text):
    return {"role": "user", "content": text}


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}{END}"


def episode_of(pool, template="qwen3", script=None, variables=None, **options):
    """``template`` is the name of one of TRL's, or a template."""
    is_name = "{" not in template
    ends = [scripted.ids(end)[0] for end in Oracle(template if is_name else "qwen3").ends]
    given = {"chat_template": scripted.source(template) if is_name else template, **(variables or {})}
    return pool.episode(chat_template_kwargs=given, **{"stop_token_ids": ends, **(script or {}), **options})


def chat(episode, messages, tools=None, **options):
    return asyncio.run(episode.chat(messages, tools, **options))


def texts(episode):
    """Finishes it. For each row, its text and that of what was sampled."""
    decode = scripted.tokenizer().decode
    return [(decode(row[TOKENS]), decode(row[TOKENS][row[MASK]])) for row in episode.finish(0).unbind(0)]


def post(episode, path, headers=None, **body):
    with httpx.Client(timeout=60, verify=False) as client:
        return client.send(request_of(episode, path, headers, **body))


def request_of(episode, path, headers=None, **body):
    url, key = episode.base_url.removesuffix("/v1") + path, {"authorization": f"Bearer {episode.api_key}"}
    return httpx.Request("POST", url, json=body, headers=key | (headers or {}))


def events(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
