"""Reads text, YAML and our own JSON records, with errors that say where."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from bs4 import UnicodeDammit

from .errors import ConfigError

# No Western word has so many accents in a row. Cyrillic, Greek or CJK bytes do, when they are read as cp1252.
_GARBLED = re.compile(
    r"(?=[¡-ÿ]{0,4}[À-ÿ])[¡-ÿ]{5}|(?<![A-Za-z])(?:[À-ÿ]{4}|[À-ÿ]{3,} [À-ÿ]{2,})(?![A-Za-z])"
)


def read_text(path: str | Path) -> str:
    """UTF-8, anything with a byte-order mark, or cp1252, which Excel and Notepad wrote for years."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) < 4 and not data.strip(
        b"\xef\xbb\xbf\xff\xfe"
    ):  # Empty, which the library calls undecodable.
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"])
    text = (decoded.unicode_markup or "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text or decoded.contains_replacement_characters:
        raise ConfigError(
            f"{path} is not a text file, or is UTF-16 without a byte-order mark. Save it as UTF-8."
        )
    if not (decoded.original_encoding or "utf").startswith("utf"):
        garbled = _GARBLED.search(text)
        if garbled or decoded.original_encoding != "cp1252":
            line = text.count("\n", 0, garbled.start() if garbled else 0) + 1
            raise ConfigError(f"{path}, line {line}: its encoding cannot be told. Save it as UTF-8.")
    return text


def read_record(path: Path, version: int, *keys: str) -> dict[str, Any]:
    """A JSON file that we wrote, in format ``version`` and with these keys."""
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError:
        record = None
    if isinstance(record, dict) and record.get("format", version) != version:
        raise ConfigError(f"{path} has format {record['format']}; this release reads {version}.")
    if not isinstance(record, dict) or not {"format", *keys} <= record.keys():
        raise ConfigError(f"{path} is damaged, or is not ours. Restore it, or name another output_dir.")
    return record


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.MarkedYAMLError(problem=f"{repeated} appears twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-5 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_yaml(path: str | Path) -> dict[str, Any]:
    text = read_text(path).replace("\u00a0", " ")
    try:
        value = parse_yaml(re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        hint = " Indent with spaces, not tabs." if "\t" in text else ""
        raise ConfigError(
            f"{path}, line {mark.line + 1 if mark else '?'}: {getattr(error, 'problem', error)}.{hint}"
        ) from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold lines of the form key: value.")
    return value


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence to put after "unknown key"."""
    known = list(known)
    tails = [key for key in known if key.rpartition(".")[2] == word]
    match = tails or difflib.get_close_matches(str(word).lower(), known, n=1, cutoff=0.5)
    return f"Did you mean {match[0]}?" if match else f"The choices are {', '.join(known)}."
