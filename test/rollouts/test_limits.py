"""One client cannot hurt the others."""

import json
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import long_episodes
import pytest
from chat_parts import TOOLS, chat, episode_of, post, user

from torchrl_vllm.rollouts.server import connections

CHAT, MIB = "/v1/chat/completions", 1 << 20
DEEP = "[" * 100_000 + "]" * 100_000


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}],
    }


def hostile():
    """Paths, bodies, and a word of each refusal."""
    long, hello = "a b " * (2 * MIB), [user("a")]
    for message in (
        user(long),
        user("<s>" * 2 * MIB),
        {"role": "assistant", "content": long},
        calling(json.dumps({"x": long})),
    ):
        yield CHAT, {"messages": [user("a"), message, user("b")]}, "limit"
    yield CHAT, {"messages": [user("a")] * 300_000}, "limit"
    yield CHAT, {"messages": [user("a")] * 10_000}, "4096 messages"
    yield (
        CHAT,
        {"messages": hello, "tools": [{"function": {"name": "f", "description": "<s>" * 2 * MIB}}]},
        "limit",
    )
    yield CHAT, {"messages": hello, "metadata": [[]] * 3 * MIB}, "commas and brackets"
    yield CHAT, {"messages": [user("a"), calling(DEEP)]}, "nested"
    yield CHAT, '{"messages": [{"role": "user", "content": "a", "x": ' + DEEP + "}]}", "nested"
    yield CHAT, {"messages": hello, "stop": ["a"] * 100_000}, "stop"
    yield CHAT, {"messages": hello, "chat_template_kwargs": {"x": "<s>" * 2 * MIB}}, "chat_template_kwargs"
    yield "/v1/responses", {"input": long}, "limit"
    yield "/v1/messages", {"messages": hello, "system": "\n" * 4 * MIB}, "too long"
    yield "/v1/messages/count_tokens", {"messages": [user(long)]}, "too long"
    yield "/inference/v1/generate", {"token_ids": [5] * 4 * MIB}, "limit"


def test_hostile_requests_are_refused_under_a_cap_on_memory_while_others_go_on(scripted_engine):
    command = [
        sys.executable,
        Path(__file__).with_name("capped_server.py"),
        pickle.dumps(scripted_engine).hex(),
    ]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        ) as server,
        httpx.Client(timeout=20, verify=False) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        url, good, bad = json.loads(next(line for line in server.stdout if line.startswith('["http')))

        def send(key, path, body):
            content = body if isinstance(body, str) else json.dumps(body)
            return client.post(url.removesuffix("/v1") + path, content=content, headers={"x-api-key": key})

        for path, body, word in hostile():
            refusing = thread.submit(send, bad, path, body)
            assert send(good, CHAT, {"messages": [user("a")]}).status_code == 200
            refusal = refusing.result()
            assert refusal.status_code == 400 and word in refusal.json()["error"]["message"], refusal.text[
                :500
            ]
            assert len(refusal.text) < 1000


def test_arguments_that_are_nested_too_deep_are_refused_without_a_server(scripted_pool):
    nested = []
    for _ in range(100_000):
        nested = [nested]
    for arguments in (DEEP, {"x": nested}):
        with pytest.raises(ValueError, match="nested more than"):
            chat(episode_of(scripted_pool), [user("a"), calling(arguments)], TOOLS)


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/messages HTTP/1.1\r\nHost:", b"GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\nGET"]
)
def test_a_connection_without_a_key_is_closed_and_one_with_a_key_is_not(scripted_pool, monkeypatch, sent):
    monkeypatch.setattr(connections, "KEYLESS_SECONDS", 0.1)
    where, episode = urlsplit(scripted_pool.serve()), episode_of(scripted_pool, max_tokens=1)
    asking = f"GET /v1/models HTTP/1.1\r\nHost: a\r\nx-api-key: {episode.api_key}\r\n\r\n".encode()
    with (
        socket.create_connection((where.hostname, where.port), 20) as keyed,
        socket.create_connection((where.hostname, where.port), 20) as keyless,
    ):
        keyed.sendall(asking)
        keyless.sendall(sent)
        assert b"200 OK" not in keyless.makefile("rb").read()
        keyed.sendall(asking.replace(b"Host", b"Connection: close\r\nHost"))
        assert keyed.makefile("rb").read().count(b"200 OK") == 2
    assert post(episode, CHAT, messages=[user("a")]).status_code == 200


@pytest.mark.parametrize("route", ["responses", "tokens"])
def test_an_episodes_memory_is_linear_in_its_turns(scripted_pool, route):
    scripted_pool.serve()
    few, many = long_episodes.kibibytes(scripted_pool, route, "qwen3", (15, 60))
    assert 2 < many / few < 4.2
