"""Generation on a ``vllm serve``: any number of requests on one event loop."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import io
import json
import time
from collections.abc import AsyncIterator, Callable

import aiohttp
import numpy as np
import torch

from ..errors import EngineError
from ..net.http import HTTPClient, HTTPStatusError
from ..net.messages import Json
from ..net.rpc import SilenceError
from ..protocol.engine import EngineStatus
from ..protocol.generation import Generate, Prompt, SampleEnd, SamplePiece, about_prompt, sampling_of_each
from ..protocol.state import SALT, UNSETTLED, Condition, ServingState
from ..worker.server_controls import RELABEL_SECONDS

GENERATE = "/inference/v1/generate"
_CONNECTIONS = 512  # Well within the usual limit on open files. Further requests wait their turn.
_POLL_SECONDS, _QUICK_POLL_SECONDS = 0.25, 0.05


class _ServerRequest:
    """One request to the server, which names its tokens' versions only at the end.

    Versions only rise. So what arrived before a poll that still finds the label that the request began
    under is of that version, and can be passed on.
    """

    def __init__(
        self,
        index: int,
        state: ServingState,
        context: int,
        prompt: list[int],
        deliver: Callable[[list[SamplePiece]], None],
    ) -> None:
        self.state, self.context, self.prompt = state, context, prompt
        self.token_ids: list[int] = []
        self.steps: list[Json] = []
        self.text = ""
        self.delivered = 0
        self.alternatives = False
        self._index, self._deliver = index, deliver

    def add(self, choice: Json) -> None:
        self.token_ids += choice["token_ids"] or ()
        self.steps += (choice["logprobs"] or {}).get("content") or ()
        self.text += choice.get("text") or ""

    def deliver(
        self, stop: int, states: list[ServingState] | None = None, ending: SampleEnd | None = None
    ) -> None:
        start, self.delivered = self.delivered, stop
        steps, tokens = self.steps[start:stop], self.token_ids[start:stop]
        states = [self.state] * (stop - start) if states is None else states[start:stop]
        versions = [state.version for state in states]
        age = max((state.age_of(self.context) for state in set(states)), default=0)
        logprobs = [step["logprob"] for step in steps]
        piece = SamplePiece(
            self._index, tokens, logprobs, versions, None, self.prompt, ending, self.context, age
        )
        if self.alternatives:
            piece.top_logprobs = [
                [(entry["token_id"], entry["logprob"]) for entry in (step, *step["top_logprobs"])]
                for step in steps
            ]
        self._deliver([piece])


class HTTPStream:
    """The server tells nothing unasked, so its label is polled: one poll serves all who wait for it."""

    stuck = 0.0
    _state: ServingState

    def __init__(self, client: HTTPClient, timeout: float) -> None:
        self._client, self._timeout = client, timeout
        self._heard = time.monotonic()
        self._wanted = asyncio.Event()
        self._next_poll: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._attempts: set[_ServerRequest] = set()
        self._hurried = 0
        self._lost: BaseException | None = None
        self._ready = asyncio.Event()

    @property
    def silent(self) -> float:
        return time.monotonic() - self._heard

    async def run(self, on_status: Callable[[EngineStatus], None]) -> None:
        """The polls bound every request."""
        polled = self._next_poll
        try:
            async with self._client.session(_CONNECTIONS) as self._session, self._client.session() as polls:
                while True:
                    self._wanted.clear()
                    polled, self._next_poll = self._next_poll, asyncio.get_running_loop().create_future()
                    on_status(await self._poll(polls))
                    polled.set_result(None)
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_QUICK_POLL_SECONDS if self._hurried else _POLL_SECONDS):
                            await self._wanted.wait()
        except BaseException as error:
            self._lost = error if isinstance(error, OSError) else SilenceError("it stopped answering")
            for waited in (polled, self._next_poll):
                if not waited.done():
                    waited.set_result(None)
            raise

    async def _poll(self, session: aiohttp.ClientSession) -> EngineStatus:
        arrived = {attempt: len(attempt.token_ids) for attempt in self._attempts}
        patience = time.monotonic() + RELABEL_SECONDS
        while True:
            try:
                async with self._client.request(session, "/weight_info", timeout=self._timeout) as response:
                    text = (await response.json())["weight_version"] or ""
                break
            except HTTPStatusError as error:
                if error.status != 500 or time.monotonic() > patience:
                    raise
                await asyncio.sleep(0.02)
        self._state, self._heard = ServingState.from_label(text), time.monotonic()
        for attempt, count in arrived.items():
            if attempt in self._attempts and attempt.state == self._state and count > attempt.delivered:
                attempt.deliver(count)
        self._ready.set()
        return EngineStatus(self._state, unsettled=text.endswith(UNSETTLED))

    def refresh(self) -> asyncio.Future[None]:
        self._wanted.set()
        return asyncio.shield(self._next_poll)

    async def catch_up(self) -> None:
        await self.refresh()

    @contextlib.asynccontextmanager
    async def _posting(
        self, path: str, body: Json, episode: str | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """If the block is left early, the server aborts the request."""
        if self._lost is not None:
            raise self._lost
        headers = {"X-Session-ID": episode} if episode else None
        try:
            async with self._client.request(self._session, path, body, headers=headers) as response:
                yield response
        except ConnectionError as error:
            raise self._lost or error from None

    async def _post(self, path: str, body: Json) -> Json:
        async with self._posting(path, body) as response:
            return await response.json()

    async def _serving(self) -> ServingState:
        deadline = time.monotonic() + self._timeout
        if not self._ready.is_set():
            await self.refresh()
        while (
            self._lost is None and self._state.condition is Condition.UPDATING and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.02)
            await self.refresh()
        if self._lost is not None:
            raise self._lost
        self._state.check_serving()
        return self._state

    async def generate(self, request: Generate, deliver: Callable[[list[SamplePiece]], None]) -> None:
        each = sampling_of_each(request.sampling)

        async def sample(index: int) -> None:
            number, copy = divmod(index, len(each))
            try:
                await self._sample(index, request.prompts[number], each[copy], request, deliver)
            except ValueError as error:
                raise about_prompt(error, number, len(request.prompts)) from None

        tasks = [asyncio.create_task(sample(index)) for index in range(len(request.prompts) * len(each))]
        hurried = int(request.every is not None and request.every < _QUICK_POLL_SECONDS)
        self._hurried += hurried
        try:
            await asyncio.gather(*tasks)
        finally:
            self._hurried -= hurried
            for task in tasks:
                task.cancel()

    async def _sample(
        self,
        index: int,
        prompt: Prompt,
        sampling: Json,
        request: Generate,
        deliver: Callable[[list[SamplePiece]], None],
    ) -> None:
        await self._serving()
        if isinstance(prompt, str):
            prompt = list((await self._post("/tokenize", {"prompt": prompt}))["tokens"])
        # In text mode, a server names the alternatives by their text, which is ambiguous.
        wants_text = sampling.get("detokenize", True)
        alternatives = bool(sampling.get("logprobs") or sampling.get("logprob_token_ids"))
        scores_prompt = sampling.get("prompt_logprobs") is not None or sampling.get(
            "prompt_logprob_token_ids"
        )
        body = {
            "token_ids": prompt,
            "sampling_params": {"max_tokens": 16, **sampling},
            "output_mode": "text" if wants_text and not alternatives else "tokens",
            "stream": request.every is not None and not scores_prompt,
        }
        deadline = time.monotonic() + self._timeout
        while True:
            if self._state.max_age:  # Or it might get the salt of a version that is over.
                await self.refresh()
            state = await self._serving()
            attempt = _ServerRequest(index, state, state.context_for(request.context), prompt, deliver)
            attempt.alternatives = alternatives
            try:
                reply, choice = await self._send(attempt, body, request.episode)
            except HTTPStatusError as error:
                await self._forgive(error, deadline)
                continue
            spans = [
                (ServingState.from_label(s["version"]), s["end"] - s["start"])
                for s in choice["weight_versions"] or ()
            ]
            # A request that was queued across a sync may have run with or without the wrong adapter.
            if all(state.serving and state.adapter == attempt.state.adapter for state, _ in spans):
                break
            if attempt.delivered:
                raise EngineError("a sync broke the request off")
            await self.refresh()
        if wants_text and alternatives:
            attempt.text = await self._text(attempt, sampling, choice)
        states = [state for state, count in spans for _ in range(count)]
        attempt.deliver(len(states), states, _ending(attempt, sampling, reply, choice))

    async def _text(self, attempt: _ServerRequest, sampling: Json, choice: Json) -> str:
        """What text mode gives: without the token or the string that stopped it, and without special tokens."""
        tokens, stop = attempt.token_ids, choice.get("stop_reason")
        keeps_stop = sampling.get("include_stop_str_in_output")
        if choice["finish_reason"] == "stop" and not isinstance(stop, str) and not keeps_stop:
            tokens = tokens[:-1]
        if not tokens:
            return ""
        options = {
            k: sampling[k] for k in ("skip_special_tokens", "spaces_between_special_tokens") if k in sampling
        }
        body: Json = {
            "generate_responses": [{"choices": [{"index": 0, "token_ids": tokens}]}],
            "prompt_token_ids": [attempt.prompt[-8:]],  # They tell whether the text starts with a space.
            "completion_request": {"prompt": "-", **options},
        }
        text = (await self._post("/v1/completions/derender", body))["choices"][0]["text"]
        if isinstance(stop, str) and (place := text.rfind(stop)) >= 0:
            return text[: place + len(stop) if keeps_stop else place]
        return text

    async def _send(self, attempt: _ServerRequest, body: Json, episode: str | None) -> tuple[Json, Json]:
        """The last reply, and its one choice."""
        if attempt.state.adapter:
            body = {**body, "model": attempt.state.adapter_name}
        if attempt.state.max_age:
            body = {**body, "cache_salt": f"{SALT}{attempt.context}"}
        async with self._posting(GENERATE, body, episode) as response:
            if not body["stream"]:
                reply = await response.json()
                attempt.add(reply["choices"][0])
                return reply, reply["choices"][0]
            self._attempts.add(attempt)
            try:
                async for line in response.content:
                    if not line.startswith(b"data: {"):
                        continue
                    reply = json.loads(line[6:])
                    if "error" in reply:
                        if attempt.delivered:
                            raise EngineError(f"it broke the request off ({reply['error']['message']})")
                        raise HTTPStatusError(reply["error"]["code"], reply["error"]["message"])
                    for choice in reply["choices"]:
                        attempt.add(choice)
                        if choice["finish_reason"]:
                            self._attempts.discard(attempt)
                            await response.read()  # So that the connection can be used again.
                            return reply, choice
            finally:
                self._attempts.discard(attempt)
        raise ConnectionError("its answer ended early")

    async def _forgive(self, error: HTTPStatusError, deadline: float) -> None:
        """Raises unless the request is worth sending again."""
        if error.status in (400, 422):
            raise ValueError(str(error)) from None
        await asyncio.sleep(0.05)
        await self.refresh()
        if error.status == 500 and self._lost is None and self._state.serving:  # It would fail anywhere.
            raise ValueError(f"The server cannot serve this request. {error}") from None
        # 404: the adapter was replaced just now. 503: newer servers refuse requests while paused.
        if error.status not in (404, 503) or time.monotonic() > deadline:
            raise error


def _ending(attempt: _ServerRequest, sampling: Json, reply: Json, choice: Json) -> SampleEnd:
    ending = SampleEnd(choice["finish_reason"], attempt.text, attempt.state.version)
    if scored := reply.get("prompt_logprobs"):
        tops = [(token, top) for token, top in zip(attempt.prompt, scored, strict=True) if top]
        ending.prompt_logprobs = [top[str(token)]["logprob"] for token, top in tops]
        if sampling.get("prompt_logprobs"):
            ending.top_prompt_logprobs = [
                [(int(token), entry["logprob"]) for token, entry in top.items()] for _, top in tops
            ]
    if experts := choice.get("routed_experts"):
        ending.routed_experts = torch.from_numpy(np.load(io.BytesIO(base64.b64decode(experts))))
    return ending
