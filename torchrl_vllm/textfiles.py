"""Reads text, YAML and our own JSON records, with errors that say where."""

from __future__ import annotations

import codecs
import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from .errors import ConfigError

_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's.
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}


def read_text(path: str | Path, encoding: str = "utf-8", advice: str = "Save it as UTF-8.") -> str:
    """In the encoding that its byte-order mark gives, or else in ``encoding``."""
    try:
        data = Path(path).read_bytes()
        encoding = next(
            (name for marks, name in _BYTE_ORDER_MARKS.items() if data.startswith(marks)), encoding
        )
        text = data.decode(encoding)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: this is not {encoding.upper()}. {advice}") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not a text file, or is UTF-16 without a byte-order mark. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def read_record(path: Path, version: int, *keys: str) -> dict[str, Any]:
    """A JSON file that we wrote, in a format up to ``version`` and with these keys."""
    try:
        record = json.loads(read_text(path))
    except json.JSONDecodeError:
        record = None
    if isinstance(record, dict) and record.get("format", version) not in range(1, version + 1):
        raise ConfigError(f"{path} has format {record['format']}; this release reads up to {version}.")
    if not isinstance(record, dict) or not {"format", *keys} <= record.keys():
        raise ConfigError(f"{path} is damaged, or is not ours. Restore it, or name another output_dir.")
    return record


class _YAMLLoader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise yaml.MarkedYAMLError(problem=f"{repeated} appears twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-5 for text.
_YAMLLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _YAMLLoader)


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
