"""Text files: read in any common encoding, replaced whole, and as YAML with errors that say where."""

from __future__ import annotations

import codecs
import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from .errors import ConfigError


def read_text(path: str | Path) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")  # What Excel and Notepad wrote for years.
    if "\0" in text:
        raise ConfigError(
            f"{path} is not a text file, or is UTF-16 without a byte-order mark. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def replace_text(path: Path, text: str) -> None:
    """A reader finds the old text or the new, never a part."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    draft.replace(path)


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
