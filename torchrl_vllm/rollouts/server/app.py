"""The routes. A request's key says which episode it speaks in."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import socket
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import uvicorn
import xxhash
from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...errors import EngineError, EpisodeError
from ...net.channel import Address, bind
from ...net.messages import Json
from ...net.threads import spawn
from ...protocol.engine import EngineInfo
from ..chat.encoding import ContextLengthError
from ..conversations import Reply
from ..dialogue import Dialogue
from ..episodes import Episodes
from . import anthropic, bodies, completions, responses, tokens
from .attempts import Attempt, Attempts
from .connections import IDLE_SECONDS, KEYED, TimedConnection
from .protocol import EpisodeContext, Failure, Protocol

_STOP_SECONDS = 5
_EXPECTED = (HTTPException, ValueError, TypeError, EpisodeError, EngineError, ClientDisconnect)
_MESSAGES = "/v1/messages"
_ROUTES: dict[str, type[Protocol]] = {
    "/v1/chat/completions": completions.ChatCompletion,
    "/v1/responses": responses.Response,
    _MESSAGES: anthropic.AnthropicMessages,
    "/inference/v1/generate": tokens.TokenRoute,
}
_COUNTED_CONTEXTS = 4  # A client counts tokens in order to learn by how much a prompt is too long.


@dataclass
class _AgentState:
    """What the server keeps for an episode, as long as that lives."""

    context: EpisodeContext
    attempts: Attempts = field(default_factory=Attempts)
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)


def _describe(error: BaseException) -> Failure:
    if isinstance(error, HTTPException):
        return Failure(error.status_code, error.detail)
    if isinstance(error, ContextLengthError):
        return Failure(400, str(error), (error.tokens, error.limit))
    if isinstance(error, EngineError):
        return Failure(503, str(error))
    return Failure(401 if isinstance(error, EpisodeError) else 400, str(error))


def _json(value: Json, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")


class AgentServer:
    """``info`` is an engine's."""

    def __init__(
        self, episodes: Episodes, info: EngineInfo, host: str, port: int, max_request_bytes: int
    ) -> None:
        self._episodes, self._info, self._limit = episodes, info, max_request_bytes
        self._clients: weakref.WeakKeyDictionary[Dialogue, _AgentState] = weakref.WeakKeyDictionary()
        self._socket = bind(host, port)  # It takes connections from here on.
        self.host, self.port = host, self._socket.getsockname()[1]
        public = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
        self.url = f"http://{Address(public, self.port, '').where}/v1"
        app = FastAPI(openapi_url=None)
        for path, protocol in _ROUTES.items():
            app.add_route(path, functools.partial(self._answer, protocol), methods=["POST"], name=path)
        app.add_route(f"{_MESSAGES}/count_tokens", self._count_tokens, methods=["POST"])
        app.add_route("/v1/models", self._models)
        for kind in _EXPECTED:
            app.add_exception_handler(kind, self._refuse)
        config = uvicorn.Config(
            app,
            http=TimedConnection,
            ws="none",
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=_STOP_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = spawn(self._server.run, [self._socket], name="server")

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(2 * _STOP_SECONDS)
        self._socket.close()

    async def _refuse(self, request: Request, error: Exception) -> Response:
        failure, path = _describe(error), request.url.path
        if failure.status == 404:
            routes = ", ".join(_ROUTES)
            failure = Failure(
                404, f"There is no {path:.200} here, but {routes}. Only OpenAI's clients need the /v1."
            )
        protocol = (
            anthropic.AnthropicMessages
            if _MESSAGES in path or "anthropic-version" in request.headers
            else Protocol
        )
        return _json(protocol.error(failure), failure.status)

    def _episode(self, request: Request) -> Dialogue:
        """An ``anthropic`` client may send both kinds of key, one of them from its environment."""
        bearer = request.headers.get("authorization", "").partition(" ")[2].strip()
        if (
            episode := self._episodes.find(bearer)
            or self._episodes.find(request.headers.get("x-api-key", ""))
        ) is None:
            raise HTTPException(
                401, "No open episode has this key: it is wrong, or its episode has ended or expired."
            )
        request.scope[KEYED] = True
        return episode

    def _client(self, episode: Dialogue) -> _AgentState:
        if (client := self._clients.get(episode)) is None:
            encoder = episode.planner.encoder
            client = self._clients[episode] = _AgentState(
                EpisodeContext(self._info.model, lambda token: encoder.decode([token]))
            )
        return client

    async def _models(self, request: Request) -> Response:
        """In OpenAI's shape and in Anthropic's at once."""
        self._episode(request)
        name = self._info.model
        model = {"id": name, "object": "model", "created": 0, "owned_by": "torchrl-vllm"}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        model |= {"lifecycle": "active", "max_model_len": self._info.max_model_len}
        return _json(
            {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}
        )

    async def _translate(
        self, kind: type[Protocol], request: Request, client: _AgentState
    ) -> tuple[Protocol, bytes]:
        """Also a digest of the body. An episode's large requests are read one at a time, which bounds its memory."""
        async with client.reading if bodies.is_large(request) else contextlib.nullcontext():
            body = await bodies.read_body(request, self._limit)
            protocol = kind(bodies.parse_body(body, self._info.max_model_len), client.context)
        bodies.check_costs(protocol.ask.sampling, protocol.ask.schema)
        return protocol, xxhash.xxh3_128_digest(body)

    async def _count_tokens(self, request: Request) -> Response:
        episode = self._episode(request)
        protocol, _ = await self._translate(anthropic.AnthropicMessages, request, self._client(episode))
        plan = await episode.plan(protocol.ask, _COUNTED_CONTEXTS * self._info.max_model_len)
        return _json({"input_tokens": len(plan.prompt)})

    async def _answer(self, kind: type[Protocol], request: Request) -> Response:
        client = self._client(episode := self._episode(request))
        protocol, digest = await self._translate(kind, request, client)
        attempt, lost = await client.attempts.begin(request.url.path, request.headers, digest)
        episode.retract(lost)
        protocol.name, news = attempt.name, asyncio.Queue[str | None]()
        turn = asyncio.create_task(_play(episode, protocol, attempt, news.put_nowait))
        leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnect can come.
        leaving.add_done_callback(lambda done: done.cancelled() or turn.cancel())
        turn.add_done_callback(lambda _: leaving.cancel())
        turn.add_done_callback(lambda _: attempt.ended.set())
        turn.add_done_callback(lambda _: news.put_nowait(None))
        # Nothing is sent before the first token, so that a refusal has its status.
        first = await news.get()
        if first is None:
            if turn.cancelled():
                raise ClientDisconnect
            turn.result()
            return _json(protocol.whole(attempt.replies))
        return StreamingResponse(_stream(turn, protocol, first, news), media_type="text/event-stream")


async def _play(episode: Dialogue, protocol: Protocol, attempt: Attempt, send: Callable[[str], None]) -> None:
    def on_growth(reply: Reply) -> None:
        attempt.replies = [reply]
        send("".join(map(protocol.encode, protocol.events([reply], is_last=False))))

    if not attempt.is_whole:
        attempt.replies = await episode.turn(protocol.ask, on_growth if protocol.streams else None)
        attempt.is_whole = True
    if protocol.streams:
        send("".join(map(protocol.encode, protocol.events(attempt.replies, is_last=True))))


async def _stream(
    turn: asyncio.Task[None], protocol: Protocol, text: str | None, news: asyncio.Queue[str | None]
) -> AsyncIterator[str]:
    try:
        while text is not None:
            yield text
            text = await news.get()
        if not turn.cancelled() and (error := turn.exception()):
            yield protocol.encode(protocol.error_event(_describe(error)))
    finally:
        turn.cancel()
    yield protocol.stream_end
