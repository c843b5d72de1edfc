"""Prompt files: JSON Lines and CSV, as editors and spreadsheets really save them."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..textfiles import nearest, read_text

Row = dict[str, Any]


def _tidy(name: object) -> str:
    return "_".join(str(name).lower().split())


def read_prompts(path: str, column: str) -> list[Row]:
    """The rows, with the prompt under ``prompt``. Column names are lower-cased, with ``_`` for spaces."""
    text, column = read_text(path), _tidy(column)
    is_json = Path(path).suffix.lower() in (".jsonl", ".json", ".ndjson") or text.lstrip().startswith("{")
    rows = []
    for line, found in _json_rows(path, text) if is_json else _csv_rows(path, text, column):
        row = {_tidy(key): value for key, value in found.items()}
        if column not in row:
            raise ConfigError(
                f"{path}, line {line}: there is no {column!r}. {nearest(column, row)} Set prompt_column."
            )
        prompt = row.pop(column)
        messages = isinstance(prompt, list) and all(
            isinstance(m, dict) and {"role", "content"} <= m.keys() for m in prompt
        )
        if not prompt or not (messages or (isinstance(prompt, str) and prompt.strip())):
            raise ConfigError(f"{path}, line {line}: the prompt must be text, or a list of role and content.")
        rows.append({**row, "prompt": prompt})
    if not rows:
        raise ConfigError(f"{path} holds no prompts.")
    return rows


def _json_rows(path: str, text: str) -> list[tuple[int, Row]]:
    """Objects one after another, on however many lines, or one array of them."""
    rows: list[tuple[int, Row]] = []
    decoder, position, line = json.JSONDecoder(), 0, 1
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return rows
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                raise ConfigError(f'{path}, line {line}: expected an object such as {{"prompt": "..."}}.')
            rows.append((line, item))
        line += text.count("\n", start, position)


def _csv_rows(path: str, text: str, column: str) -> list[tuple[int, Row]]:
    """The header is the first line that has the prompt column; it also tells the delimiter."""
    lines = text.split("\n")
    for skipped, header_line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = [
                _tidy(cell)
                for cell in next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if column in header:
                return _csv_body(path, "\n".join(lines[skipped + 1 :]), header, delimiter, skipped + 1)
    raise ConfigError(
        f"{path} has no column {column!r}; it starts with {lines[0][:80]!r}. Set prompt_column."
    )


def _csv_body(path: str, text: str, header: list[str], delimiter: str, above: int) -> list[tuple[int, Row]]:
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise ConfigError(f"{path} has two columns named {repeated!r}. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader, rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), []
    for raw in reader:
        cells, line = [cell.strip() for cell in raw], above + reader.line_num
        if not any(cells) or [_tidy(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise ConfigError(
                f"{path}, line {line}: {len(cells)} values for {len(header)} columns. "
                f"Put quotes around text that contains {delimiter!r}."
            )
        rows.append((line, {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return rows
