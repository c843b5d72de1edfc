"""JSON over HTTP, with calls that another thread can interrupt."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
from typing import Any
from urllib.parse import urlsplit


class HTTPStatusError(OSError):
    """The server answered, with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text[:500]}")
        self.status = status


class HTTPClient:
    """One connection for each call, never through a proxy. Every failure is an OSError."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
        self.url, self.api_key, self.host = url, api_key, parts.hostname
        self._parts = parts
        self._open: set[http.client.HTTPConnection] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return HTTPClient, (self.url, self.api_key)

    def get(self, path: str, timeout: float) -> Any:
        return self._request("GET", path, timeout, None)

    def post(self, path: str, timeout: float | None, body: Any = None) -> Any:
        """Without a timeout, the caller must watch the server and :meth:`interrupt`."""
        return self._request("POST", path, timeout, None if body is None else json.dumps(body))

    def _request(self, method: str, path: str, timeout: float | None, body: str | None) -> Any:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(self.host, self._parts.port, timeout=timeout or 30)
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        self._open.add(connection)
        try:
            connection.connect()
            connection.sock.settimeout(timeout)
            connection.request(method, self._parts.path.rstrip("/") + path, body, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
            if response.status >= 400:
                raise HTTPStatusError(response.status, text)
            is_json = "json" in response.getheader("Content-Type", "")
            return json.loads(text) if is_json else text
        except (http.client.HTTPException, json.JSONDecodeError) as error:
            raise ConnectionError(f"its answer is not vLLM's ({type(error).__name__})") from None
        finally:
            self._open.discard(connection)
            connection.close()

    def interrupt(self) -> None:
        for connection in list(self._open):
            with contextlib.suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)
