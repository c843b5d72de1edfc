"""The default reward, and the numbers in a file's ``answer`` column, with either decimal mark."""

from __future__ import annotations

import contextlib
import math
import re

from ..errors import ConfigError
from .prompts import PromptFile

# No number with a thousands separator starts with a zero.
_IN_TEXT = re.compile(r"-?(?:0,\d{3,}|\d+(?:,\d{3})*(?:\.\d+)?)")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d+)?"


def last_number(completion: str, answer: object) -> float:
    """The default reward: 1 if the last number in the completion is the row's ``answer``."""
    numbers = _IN_TEXT.findall(completion)
    last = (
        numbers[-1].replace(",", "." if numbers[-1].lstrip("-").startswith("0,") else "") if numbers else ""
    )
    readings = _readings(answer)
    return float(bool(last) and float(last) == readings.get(".", readings.get(",")))


def _readings(answer: object) -> dict[str, float]:
    """The answer's value for each decimal mark under which it is a number."""
    text, found = str(answer).strip(), {}
    for mark, separator in (".,", ",."):
        plain = text.replace(separator, "") if re.fullmatch(_GROUPED.format(separator, mark), text) else text
        with contextlib.suppress(ValueError):
            if separator not in plain and math.isfinite(number := float(plain.replace(mark, "."))):
                found[mark] = number
    return found


def numeric_answers(file: PromptFile) -> list[float]:
    """``1,200`` is read as the column's other numbers are. Where they do not tell, only ``;`` makes it doubtful."""
    answers = [row["answer"] for row in file.rows]
    readings = [
        _readings(a) if isinstance(a, str) else dict.fromkeys(".,", _readings(a).get(".")) for a in answers
    ]
    marks = {mark for found in readings if len(found) == 1 for mark in found}
    numbers = []
    for place, answer, found in zip(file.places, answers, readings, strict=True):
        values = set(found.values())
        if len(values) > 1:
            if len(marks) > 1 or (not marks and file.delimiter == ";" and "," in answer):
                raise ConfigError(
                    f"{place}: the answer {answer!r} could be {found[',']:g} or {found['.']:g}. Write it without "
                    "a thousands separator, and with other than three decimals."
                )
            values = {found[next(iter(marks), ".")]}
        if (number := next(iter(values), None)) is None:
            raise ConfigError(
                f"{place}: the default reward needs numbers as answers, not {answer!r}. Set reward to your own."
            )
        numbers.append(number)
    return numbers
