"""Prompts as rows: from JSON Lines and CSV, as editors and spreadsheets really save them, or from a data set."""

from __future__ import annotations

import contextlib
import csv
import json
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..rollouts.chat.messages import tidy_messages
from ..textfiles import nearest, read_text
from . import data_sets

logger = logging.getLogger("torchrl_vllm")

Row = dict[str, Any]
# Names under which the reward gets something else, and what such a column is called instead.
_RENAMED = {"completion": "reference_completion", "prompt": "original_prompt"}
_ENCODING_ADVICE = "Save it as UTF-8, or set encoding to the one that it has, such as cp1252 or cp1250."
_TOTAL = re.compile(
    r"(grand |sub-?)?(totals?|sum)( general| général)?|totale|totaal|summe|gesamt(summe|ergebnis)?|ergebnis"
    r"|zwischensumme|suma|somme|razem|celkem|итого|всего|合计|总计|合計|総計"
)
_FIGURE = re.compile(r"[\W\d]*(e[-+]?\d+)?", re.IGNORECASE)


class PromptFile(NamedTuple):
    """The rows, where each stands for messages, and the delimiter if it is a CSV file."""

    rows: list[Row]
    places: list[str]
    delimiter: str = ""
    spelling: tuple[tuple[str, str], ...] = ()
    """Each column's name in the rows, and as it was written."""
    totals: tuple[tuple[int, Row], ...] = ()
    """A spreadsheet's rows of totals, each with the number of rows above it. They are not among ``rows``."""
    is_data_set: bool = False

    @property
    def with_totals(self) -> list[Row]:
        rows = list(self.rows)
        for above, row in reversed(self.totals):
            rows.insert(above, row)
        return rows


def _tidy(name: object) -> str:
    return "_".join(str(name).lower().split())


def read_prompt_file(path: str, column: str, purpose: str = "train", encoding: str = "utf-8") -> PromptFile:
    """The rows have the prompt under ``prompt``. Column names are lower-cased, with ``_`` for spaces."""
    column = _tidy(column)
    if data_sets.is_data_set(path):
        data = data_sets.read_rows(path, purpose)
        places = [f"{path}, row {number}" for number in range(1, len(data) + 1)]
        found = PromptFile(data, places, is_data_set=True)
    else:
        text = read_text(path, encoding, _ENCODING_ADVICE)
        is_json = Path(path).suffix.lower() in (".jsonl", ".json", ".ndjson") or text.lstrip().startswith("{")
        found = _json_rows(path, text) if is_json else _csv_rows(path, text, column)
    if not found.rows:
        raise ConfigError(f"{path} holds no prompts.")
    rows: list[Row] = []
    warnings: dict[str, str] = {}  # Each with the first place that it is true of.
    for place, given in zip(found.places, found.rows, strict=True):
        row, notes = _tidy_row(place, given, column)
        rows.append(row)
        for note in notes:
            warnings.setdefault(note, place)
    for note, place in warnings.items():
        logger.warning("%s: %s", place, note)
    written = {key: None for row in found.rows for key in row}
    spelling = tuple((_tidy(key), str(key)) for key in written)
    totals = tuple((above, _tidy_row("", row, column)[0]) for above, row in found.totals if row[column])
    return found._replace(rows=rows, spelling=spelling, totals=totals)


def _tidy_row(place: str, given: Row, column: str) -> tuple[Row, list[str]]:
    """The row, and warnings about it."""
    row, notes = {_tidy(key): value for key, value in given.items()}, []
    if len(row) < len(given):
        names = [_tidy(key) for key in given]
        raise ConfigError(f"{place}: two keys read as {max(names, key=names.count)!r}. Rename one.")
    if column not in row:
        raise ConfigError(f"{place}: there is no {column!r}. {nearest(column, row)} Set prompt_column.")
    prompt = row.pop(column)
    for name, other in _RENAMED.items():
        if name in row:
            row.setdefault(other, row.pop(name))
            notes.append(f"the reward's {name!r} is not the column of that name, which it gets as {other!r}.")
    is_chat = isinstance(prompt, list) and all(
        isinstance(m, dict) and "role" in m and ("content" in m or "tool_calls" in m) for m in prompt
    )
    if is_chat and prompt and _tidy(prompt[-1]["role"]) == "assistant":
        row.setdefault("answer", _text_of(prompt[-1]))
        while prompt and _tidy(prompt[-1]["role"]) == "assistant":
            prompt = prompt[:-1]
        notes.append(
            "the chat ends with the assistant's answer, which is left out of the prompt. "
            "The reward gets it as 'answer', unless there is such a column."
        )
    if not prompt or not (is_chat or (isinstance(prompt, str) and prompt.strip())):
        raise ConfigError(f"{place}: the prompt must be text, or a list of role and content with a question.")
    return {**row, "prompt": prompt}, notes


def _text_of(message: Row) -> object:
    """Its content, with any parts of text joined."""
    if isinstance(content := message.get("content"), list):
        with contextlib.suppress(ValueError):
            return tidy_messages([message])[0]["content"]
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if found[key] != value:
            raise KeyError(key)
    return found


def _json_rows(path: str, text: str) -> PromptFile:
    """Objects one after another, on however many lines, or one array of them."""
    found = PromptFile([], [])
    decoder, position, line = json.JSONDecoder(object_pairs_hook=_without_repeats), 0, 1
    while True:
        start = position
        while start < len(text) and text[start].isspace():
            start += 1
        if start == len(text):
            return found
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        except KeyError as error:
            raise ConfigError(f"{path}, line {line}: the key {error} has two values. Remove one.") from None
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{path}, line {line}" + (f", item {number}" if isinstance(value, list) else "")
            if not isinstance(item, dict):
                raise ConfigError(f'{place}: expected an object such as {{"prompt": "..."}}.')
            found.rows.append(item)
            found.places.append(place)
        line += text.count("\n", start, position)


def _csv_rows(path: str, text: str, column: str) -> PromptFile:
    """The header is the first line that has the prompt column; it also tells the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = text.split("\n")
    for skipped, header_line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            header = [
                _tidy(cell)
                for cell in next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if column in header:
                return _csv_body(path, lines[skipped + 1 :], header, delimiter, skipped + 1)
    raise ConfigError(
        f"{path} has no column {column!r}; it starts with {lines[0][:80]!r}. Set prompt_column."
    )


def _csv_body(path: str, lines: list[str], header: list[str], delimiter: str, above: int) -> PromptFile:
    if repeated := next((name for name in header if name and header.count(name) > 1), None):
        raise ConfigError(f"{path} has two columns named {repeated!r}. Rename one.")
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    found, first = PromptFile([], [], delimiter), 0
    for raw in reader:
        cells, place = [cell.strip() for cell in raw], f"{path}, line {above + first + 1}"
        _check_quotes(place, lines[first : reader.line_num], delimiter, len(header))
        first = reader.line_num
        if not any(cells) or [_tidy(cell) for cell in cells] == header:
            continue
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise ConfigError(
                f"{place}: {len(cells)} values for {len(header)} columns. "
                f"Put quotes around text that contains {delimiter!r}."
            )
        found.rows.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
        found.places.append(place)
    return _without_totals(found)


def _without_totals(file: PromptFile) -> PromptFile:
    """Such a row begins with a word like Total, and then has only figures. Above the last row, it must have some."""
    kept, totals = PromptFile([], [], file.delimiter), []
    for row, place in zip(file.rows, file.places, strict=True):
        label, *others = [cell for cell in row.values() if cell] or [""]
        is_labelled = _TOTAL.fullmatch(label.lower().rstrip(": ")) and all(map(_FIGURE.fullmatch, others))
        if is_labelled and (others or row is file.rows[-1]):
            logger.warning("%s: leaving out the row %r, which holds a spreadsheet's totals.", place, label)
            totals.append((len(kept.rows), row))
        else:
            kept.rows.append(row)
            kept.places.append(place)
    return kept._replace(totals=tuple(totals))


def _check_quotes(place: str, lines: list[str], delimiter: str, columns: int) -> None:
    """For the lines of one record. Left alone, a stray quote swallows the rows below it."""
    if '"' not in lines[0]:
        return
    spaces_after_quote = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    trimmed = [spaces_after_quote.sub('"', line) + "\n" for line in lines]
    try:
        list(csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise ConfigError(
            f"{place}: a quote is not closed, or text follows the closing one. "
            'Put the whole value in quotes, and write a quote inside it as "".'
        ) from None
    if len(lines) > 2 and columns > 1 and all(line.count(delimiter) == columns - 1 for line in lines):
        logger.warning(
            "%s: a quoted value spans %d lines that look like rows of their own.", place, len(lines)
        )
