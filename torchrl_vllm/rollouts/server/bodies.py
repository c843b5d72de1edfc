"""Reads a request's JSON, and refuses what would take long or much memory before it does."""

from __future__ import annotations

import asyncio

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request

from ...net.messages import Json

_BODY_SECONDS = 60.0
LARGE_BYTES = 1 << 20
# Each JSON value becomes an object of dozens of bytes. A prompt that fits has few of them for each token.
_VALUES, _VALUES_PER_TOKEN = 200_000, 4
# An engine goes through these for each token of each request in its batch.
_MOST_WORDS, _LONGEST_WORD, _LONGEST_GRAMMAR = 256, 1024, 1 << 20


def is_large(request: Request) -> bool:
    return int(request.headers.get("content-length", LARGE_BYTES)) >= LARGE_BYTES


async def read_body(request: Request, limit: int) -> bytearray:
    too_large = HTTPException(413, f"A request may have {limit} bytes (max_request_bytes).")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"The request did not arrive within {_BODY_SECONDS:g} s.") from None
    return body


def parse_body(body: bytearray, context: int) -> Json:
    most = _VALUES + _VALUES_PER_TOKEN * context
    if len(body) > most and sum(map(body.count, b",[{")) > most:
        raise ValueError(
            f"The request has over {most} commas and brackets, too many for the engine's limit of {context} tokens."
        )
    try:
        fields = pydantic_core.from_json(body, allow_inf_nan=False)  # It stops at 200 levels of nesting.
    except ValueError as error:
        raise ValueError(f"The request is no valid JSON, or is nested too deep: {error}.") from None
    if not isinstance(fields, dict):
        raise ValueError("A request is a JSON object.")
    return fields


def check_costs(sampling: Json, schema: Json | None) -> None:
    """Options with which one request would hold up an engine."""
    for name in ("stop", "bad_words"):
        words = [given] if isinstance(given := sampling.get(name), str) else given
        if isinstance(words, list) and (
            len(words) > _MOST_WORDS or any(len(str(w)) > _LONGEST_WORD for w in words)
        ):
            raise ValueError(f"{name} may have {_MOST_WORDS} texts of {_LONGEST_WORD} characters.")
    if len(repr((sampling.get("structured_outputs"), schema))) > _LONGEST_GRAMMAR:
        raise ValueError(f"A schema or a grammar may have {_LONGEST_GRAMMAR} characters.")
    if isinstance(n := sampling.get("n"), int) and n > 128:
        raise ValueError("n may be 128 at most.")
