"""Holds a reply to a demanded call or JSON answer, in the model's own form. These are xgrammar's structural tags."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ...net.messages import Json
from .form import ID, CallForm, Form, Keyed
from .literals import MOST_ALTERNATIVES, alternatives
from .rendering import NAME

_DEEPEST = 6  # Below this, a value with a model's own quotes is plain JSON. Schemas may refer to themselves.
_LINE_BREAKS = {"type": "regex", "pattern": r"\n{0,2}"}  # Many models begin an answer with them.
_ANSWER_TOKENS = 128  # Of the room for a reply, reasoning gets neither these nor a quarter of the rest.


def _sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements) or [_const("")]}


def _one_of(elements: list[Json]) -> Json:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def _const(text: str) -> Json:
    return {"type": "const_string", "value": text}


def _literal(text: str) -> Json:
    """As text, since xgrammar 0.2.8's cache takes one token for another where a grammar names them by id."""
    before, has_id, after = text.partition(ID)
    any_id = {"type": "regex", "pattern": "[a-zA-Z0-9]{9}"}
    return _sequence(_const(before), any_id, _literal(after)) if has_id else _const(text)


def _optional(content: Json) -> Json:
    return {"type": "optional", "content": content}


def _repeated(item: Json, separator: Json) -> Json:
    return _sequence(item, {"type": "star", "content": _sequence(separator, item)})


def _json(schema: Json, root: Json | None = None) -> Json:
    """A part of ``root`` takes its definitions along."""
    refers = root is not None and "$ref" in json.dumps(schema)
    definitions = {key: root[key] for key in ("$defs", "definitions") if refers and root and key in root}
    return {"type": "json_schema", "json_schema": {**definitions, **schema} or True, "max_whitespace_cnt": 1}


class Grammar:
    def __init__(self, form: Form) -> None:
        self._form, self._written = form, 0

    def of_reply(self, answers: list[Json], opened: bool | None, room: int) -> Json:
        """``structured_outputs`` for one of these answers, after any reasoning that leaves it room.

        ``opened`` says whether the prompt ends inside reasoning, and is None if it has closed that.
        """
        reply, reasoning = _sequence(_LINE_BREAKS, _one_of(answers)), self._form.reasoning
        if reasoning is not None and opened is not None:
            budget = max(0, room - _ANSWER_TOKENS) * 3 // 4
            budget -= budget % (1 << max(0, budget.bit_length() - 2))  # Few grammars, which engines cache.
            thought = {"type": "any_text", "max_tokens": budget}
            closed = _sequence(
                {"type": "tag", "begin": "", "content": thought, "end": reasoning.close},
                _literal(reasoning.joint.strip()),
            )
            if opened:
                reply = _sequence(closed if reasoning.is_always_closed else _optional(closed), reply)
            elif budget:
                reply = _sequence(_optional(_sequence(_literal(reasoning.open), closed)), reply)
        return {"structural_tag": json.dumps({"type": "structural_tag", "format": reply})}

    def json_answer(self, schema: Json) -> Json:
        return _sequence(_literal(self._form.text_openings[0]), _json(schema))

    def calls(self, functions: list[Json], parallel: bool) -> Json:
        form = self._form.calls
        assert form is not None
        calls = _one_of([self._call(form, form.opening, function) for function in functions])
        if parallel and form.between is not None:
            further = _one_of([self._call(form, form.between, function) for function in functions])
            calls = _sequence(calls, {"type": "star", "content": further})
        return _sequence(calls, _literal(form.closing))

    def _call(self, form: CallForm, before: str, function: Json) -> Json:
        schema = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
        arguments = (
            _json(self._in_order(schema))
            if form.keyed is None
            else self._keyed(form.keyed, schema, schema, 0)
        )
        head = (before + form.head).replace(NAME, function["name"])
        return _sequence(_literal(head), arguments, _literal(form.foot))

    def _alternatives(self, schema: object, root: Json) -> Iterator[Json]:
        for each in alternatives(schema, root):
            self._count(1)
            yield each

    def _count(self, values: int) -> None:
        self._written += values
        if self._written > MOST_ALTERNATIVES:
            raise ValueError("The parameters of the tools are too intricate for a tool_choice to bind them.")

    def _keyed(self, form: Keyed, schema: Json, root: Json, depth: int) -> Json:
        """In the schema's order."""
        separator, required, arguments = _literal(form.separator), schema.get("required", ()), {}
        for key, own in self._in_order(schema)["properties"].items():
            values = [self._value(form, each, root, depth) for each in self._alternatives(own, root)]
            arguments[key] = _sequence(_literal(form.key_open), _const(key), _one_of(values))
        later = [
            _sequence(separator, each) if key in required else _optional(_sequence(separator, each))
            for key, each in arguments.items()
        ]
        if not form.separator:
            return _sequence(*later)
        starts = []  # Whichever comes first has no separator before it.
        for index, (key, argument) in enumerate(arguments.items()):
            self._count(len(later) - index)
            starts.append(_sequence(argument, *later[index + 1 :]))
            if key in required:
                return _one_of(starts)
        return _optional(_one_of(starts)) if starts else _sequence()

    def _in_order(self, schema: Json) -> Json:
        if self._form.calls is None or not self._form.calls.sorts_keys:
            return schema
        return {
            **schema,
            "properties": dict(sorted(schema["properties"].items(), key=lambda item: item[0].lower())),
        }

    def _value(self, form: Keyed, schema: Json, root: Json, depth: int) -> Json:
        """With what stands between it and its key."""
        if form.quote or schema.get("type") != "string":
            value = self._quoted(form, schema, root, depth) if form.quote else _json(schema, root)
            return _sequence(_literal(form.value_open), value, _literal(form.value_close))
        return self._string(form.string_open, schema, form.string_close)

    def _quoted(self, form: Keyed, schema: Json, root: Json, depth: int) -> Json:
        """Python's quotes are for whole arguments. A model that has its own uses them at any depth."""
        kind, is_own = schema.get("type"), len(form.quote) > 1 and depth < _DEEPEST
        if kind == "string" and (is_own or (not depth and form.quote == "'" and not form.escapes)):
            return self._string(form.quote, schema, form.quote)
        if kind == "string" and not depth and form.quote == "'" and form.escapes:
            if "const" in schema:
                return _const("'" + repr(schema["const"] + '"')[1:-2] + "'")
            return {"type": "regex", "pattern": r"'([^'\\\n]|\\['\\nrt])*'"}
        if is_own and kind == "object" and schema.get("properties"):
            return _sequence(_const("{"), self._keyed(form, schema, root, depth + 1), _const("}"))
        if is_own and kind == "array":
            items = [
                self._quoted(form, each, root, depth + 1)
                for each in self._alternatives(schema.get("items"), root)
            ]
            listed = _repeated(_one_of(items), _const(","))
            return _sequence(
                _const("["), listed if schema.get("minItems") else _optional(listed), _const("]")
            )
        return _json(schema, root)

    def _string(self, opening: str, schema: Json, closing: str) -> Json:
        if "const" in schema:
            text = _const(schema["const"])
        elif "pattern" in schema:
            text = {"type": "regex", "pattern": schema["pattern"]}
        else:
            text = {"type": "any_text", "excludes": [closing.strip()], "max_chars": schema.get("maxLength")}
        return _sequence(_literal(opening), text, _literal(closing))
