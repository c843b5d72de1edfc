"""Our own time for a turn, and an episode's memory, as it grows from 40 turns to 400.

    python benchmarks/long_episodes.py [--routes chat,completions,responses,messages,tokens] [--template qwen3]

The time is this process's CPU time, less the client's. The engine is another process. Each figure is the median of
the ten turns up to that one. Memory is that of the objects which an episode of that length holds, or the server for it.
"""

import argparse
import asyncio
import contextlib
import gc
import http.client
import json
import statistics
import sys
import tempfile
import time
from types import FunctionType
from urllib.parse import urlsplit

import scripted

from torchrl_vllm import EnginePool, LocalEngine
from torchrl_vllm.rollouts.chat.encoding import Encoder
from torchrl_vllm.rollouts.chat.template import Template, Templates
from torchrl_vllm.rollouts.dispatcher import Dispatcher
from torchrl_vllm.rollouts.episodes import Episodes

TURNS = (40, 400)
SHARED = (
    type,
    FunctionType,
    asyncio.AbstractEventLoop,
    EnginePool,
    Dispatcher,
    Episodes,
    Templates,
    Template,
    Encoder,
)
PATHS = {
    "completions": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "tokens": "/inference/v1/generate",
}


class Agent:
    """``history`` is what it sends, and ``own`` the time that it has spent itself."""

    def __init__(self, episode, route):
        self.episode, self.route, self.history, self.own = episode, route, [], 0.0
        self.connection = http.client.HTTPConnection(urlsplit(episode.base_url).netloc, timeout=60)

    async def turn(self, number):
        question = {"role": "user", "content": f"Go {number}"}
        self.history += list(range(60, 85)) if self.route == "tokens" else [question]
        if self.route == "chat":
            return self.history.append(await self.episode.chat(self.history))
        began, key = (
            time.thread_time(),
            {"responses": "input", "tokens": "token_ids"}.get(self.route, "messages"),
        )
        headers = {"authorization": f"Bearer {self.episode.api_key}"}
        self.connection.request("POST", PATHS[self.route], json.dumps({key: self.history}), headers)
        match self.route, json.load(self.connection.getresponse()):
            case "completions", {"choices": [{"message": message}]}:
                self.history.append(message)
            case "responses", {"output": items}:
                self.history += items
            case "messages", {"content": content}:
                self.history.append({"role": "assistant", "content": content})
            case _, answer:
                self.history += answer["choices"][0]["token_ids"]
        self.own += time.thread_time() - began


async def play(pool, route, template, turns):
    """An agent whose episode is still open, and our time before its first turn and after each."""
    options = {"chat_template_kwargs": {"chat_template": scripted.source(template)}, "max_tokens": 4}
    agent = Agent(pool.episode(**options, allowed_token_ids=scripted.ids("abcdefgh")), route)
    clock = [time.process_time()]
    with contextlib.closing(agent.connection):
        for number in range(turns):
            await agent.turn(number)
            clock.append(time.process_time() - agent.own)
    return agent, clock


def milliseconds(pool, route, template):
    agent, clock = asyncio.run(play(pool, route, template, TURNS[-1]))
    assert len(agent.episode.finish(0)) == 1
    return [
        1000 * statistics.median(clock[n] - clock[n - 1] for n in range(turn - 9, turn + 1)) for turn in TURNS
    ]


def bytes_within(*roots):
    """Of all objects that can be reached from these, short of those that episodes share."""
    sizes, waiting = {}, list(roots)
    while waiting:
        each = waiting.pop()
        if id(each) not in sizes and not isinstance(each, SHARED):
            sizes[id(each)] = sys.getsizeof(each)
            waiting += gc.get_referents(each)
    return sum(sizes.values())


def kibibytes(pool, route, template, turns=TURNS):
    def held(count):
        with asyncio.run(play(pool, route, template, count))[0].episode as episode:
            return bytes_within(episode, pool._server._clients.get(episode.dialogue)) / 1024

    return list(map(held, turns))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--routes", default=",".join(["chat", *PATHS]))
    parser.add_argument("--template", default="qwen3")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalEngine(scripted.save_model(folder), dtype="float32", max_model_len=scripted.CONTEXT) as engine,
        EnginePool(engine, tokenizer=scripted.tokenizer()) as pool,
    ):
        pool.serve()
        print(
            "| Route | ms at turn 40 | at 400 | Ratio | KiB at 40 | at 400 | Ratio |\n|---|---|---|---|---|---|---|"
        )
        for route in arguments.routes.split(","):
            cells = [route]
            for early, late in (
                measure(pool, route, arguments.template) for measure in (milliseconds, kibibytes)
            ):
                cells += [f"{early:.1f}", f"{late:.1f}", f"{late / early:.1f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
