"""JSON over HTTP with aiohttp: on an event loop, or in calls that block and that another thread can interrupt."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import json
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from .messages import Json, T
from .rpc import SilenceError
from .threads import background

_LONGEST_LINE = 1 << 28


class HTTPStatusError(OSError):
    """The server answered, with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text[:500]}")
        self.status = status


class HTTPClient:
    """For one server, never through a proxy. Every failure is an OSError."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
        self.url, self.api_key, self.host = url, api_key, parts.hostname
        self._interruptions: set[Future[None]] = set()

    def session(self, connections: int = 1) -> aiohttp.ClientSession:
        """It has no timeout of its own."""
        return aiohttp.ClientSession(
            # The server drops a connection after five idle seconds, perhaps just as it is used again.
            connector=aiohttp.TCPConnector(limit=connections, keepalive_timeout=2),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=_LONGEST_LINE // 2,
        )

    @contextlib.asynccontextmanager
    async def request(
        self,
        session: aiohttp.ClientSession,
        path: str,
        body: Json | None = None,
        timeout: float | None = None,
        headers: dict[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST if it has a body. Leaving the block early closes the connection."""
        method = "GET" if body is None else "POST"
        try:
            async with (
                asyncio.timeout(timeout) as limit,
                session.request(method, self.url + path, json=body, headers=headers) as response,
            ):
                if response.status >= 400:
                    raise HTTPStatusError(response.status, await response.text(errors="replace"))
                yield response
        except (aiohttp.ClientResponseError, json.JSONDecodeError) as error:
            raise ConnectionError(f"its answer is not vLLM's ({type(error).__name__})") from None
        except aiohttp.ClientError as error:
            refused = isinstance(error, OSError) and error.errno == errno.ECONNREFUSED
            raise (ConnectionRefusedError if refused else ConnectionError)(
                f"it is unreachable ({error})"
            ) from None
        except TimeoutError:
            if limit.expired():
                raise SilenceError(f"it was silent for {timeout:g} s") from None
            raise

    def get(self, path: str, timeout: float) -> Any:
        return self.run(self._call(path, None, timeout))

    def post(self, path: str, timeout: float | None, body: Json | None = None) -> Any:
        """Without a timeout, the caller must watch the server and :meth:`interrupt`."""
        return self.run(self._call(path, body or {}, timeout))

    async def _call(self, path: str, body: Json | None, timeout: float | None) -> object:
        async with self.session() as session, self.request(session, path, body, timeout) as response:
            return await (
                response.json() if "json" in response.content_type else response.text(errors="replace")
            )

    def run(self, work: Coroutine[object, object, T]) -> T:
        """On a thread, since the caller's own may be running an event loop."""
        interrupted: Future[None] = Future()

        async def until_interrupted() -> T:
            task = asyncio.create_task(work)
            either: list[asyncio.Future[Any]] = [task, asyncio.wrap_future(interrupted)]
            await asyncio.wait(either, return_when="FIRST_COMPLETED")
            if not task.done():
                raise ConnectionError("the call was interrupted")
            return task.result()

        self._interruptions.add(interrupted)
        try:
            return background(asyncio.run, until_interrupted()).result()
        finally:
            interrupted.cancel()
            self._interruptions.discard(interrupted)

    def interrupt(self) -> None:
        for interrupted in list(self._interruptions):
            with contextlib.suppress(InvalidStateError):
                interrupted.set_result(None)
