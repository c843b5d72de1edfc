"""The values of arguments: JSON, Python's spelling of it, or JSON with bare keys and a model's own quotes."""

from __future__ import annotations

import ast
import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Iterator

from ...net.messages import Json

MOST_ALTERNATIVES = 10_000
"""A small schema that refers to itself can stand for any number."""
_JSON = json.JSONDecoder(strict=False)  # Models break lines inside strings.
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_BARE_KEY = re.compile(r"[^\s:,{}\[\]'\"][^:,{}\[\]]*(?=:)")
_WORD = re.compile(r"(True|False|None)\b")
_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number", "integer"}, type(None): {"null"}}
_TYPES |= {list: {"array"}, dict: {"object"}}


def _skip(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    assert space is not None
    return space.end()


def read_json(text: str, place: int) -> tuple[object, int]:
    return _JSON.raw_decode(text, _skip(text, place))


def read_literal(text: str, place: int, quote: str = "") -> tuple[object, int]:
    """The value at a place, and where it ends. Nothing is escaped between two of ``quote``. Raises ValueError."""
    place = _skip(text, place)
    if quote and text.startswith(quote, place):
        end = text.index(quote, place + len(quote))
        return text[place + len(quote) : end], end + len(quote)
    if text[place : place + 1] in _BRACKETS:
        return _read_items(text, place, quote)
    with contextlib.suppress(json.JSONDecodeError):
        return _JSON.raw_decode(text, place)
    if found := _STRING.match(text, place) or _WORD.match(text, place):
        with (
            contextlib.suppress(SyntaxError),
            warnings.catch_warnings(action="ignore"),
        ):  # Of unknown escapes.
            return ast.literal_eval(found[0].replace("\n", "\\n")), found.end()
    raise ValueError("There is no value here.")


def _read_items(text: str, place: int, quote: str) -> tuple[object, int]:
    closing, items, mapping = _BRACKETS[text[place]], [], {}
    place = _skip(text, place + 1)
    while not text.startswith(closing, place):
        if closing == "}":
            bare = None if quote and text.startswith(quote, place) else _BARE_KEY.match(text, place)
            key, place = (bare[0].strip(), bare.end()) if bare else read_literal(text, place, quote)
            mapping[str(key)], place = read_literal(text, _past(":", text, place), quote)
        else:
            item, place = read_literal(text, place, quote)
            items.append(item)
        place = _skip(text, place)
        if not text.startswith(closing, place):
            place = _skip(text, _past(",", text, place))
    return mapping if closing == "}" else items, place + 1


def _past(sign: str, text: str, place: int) -> int:
    if not text.startswith(sign, place := _skip(text, place)):
        raise ValueError(f"There is no {sign!r} here.")
    return place + 1


def alternatives(schema: object, root: Json, depth: int = 8) -> Iterator[Json]:
    """The schemas of one type each that a schema allows, with references into ``root`` followed."""
    if not isinstance(schema, dict) or not depth:
        yield {}
    elif isinstance(reference := schema.get("$ref"), str):
        target: object = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from alternatives(target, root, depth - 1)
    elif (
        isinstance(choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list)
        and choices
    ):
        for choice in choices:
            yield from alternatives(choice, root, depth - 1)
    elif (
        isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list) and listed
    ):
        yield from ({"const": item, "type": min(_TYPES.get(type(item), {"string"}))} for item in listed)
    else:
        types = schema.get("type")
        yield from (
            [{**schema, "type": name} for name in types] if isinstance(types, list) and types else [schema]
        )
        if schema.get("nullable"):
            yield {"type": "null"}


def typed(text: str, key: str, parameters: Json) -> object:
    """Where a template writes strings like other values, the tool's schema tells ``"3"`` from ``3``."""
    properties = parameters.get("properties")
    own = properties.get(key) if isinstance(properties, dict) else None
    schemas = list(itertools.islice(alternatives(own, parameters), MOST_ALTERNATIVES))
    types = {str(schema.get("type", "any")) for schema in schemas}
    if types != {"string"} and not any(schema.get("const") == text for schema in schemas):
        with contextlib.suppress(ValueError):
            value, end = read_literal(text, 0)
            fits = types & {"any", *_TYPES.get(type(value), ())}
            if fits and not isinstance(value, str) and not text[end:].strip():
                return value
    return text
