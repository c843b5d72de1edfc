"""``report.html``: one file, with no script and nothing to fetch."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from ..disk import replace_text
from .results import importance, rows, text_of
from .store import Store, TrialRecord

_WIDTH, _HEIGHT, _LEFT, _MARGIN = 860, 320, 90, 36
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #222 }
svg { width: 100%; height: auto; overflow: visible } text { font-size: 12px; fill: #444 } line { stroke: #bbb }
polyline { fill: none; stroke-width: 1.8; opacity: .8 } polyline:hover { stroke-width: 4; opacity: 1 }
table { border-collapse: collapse } td, th { padding: .25em .7em; border-bottom: 1px solid #ddd; text-align: left }
div { overflow-x: auto }
"""


def _scale(values: Sequence[float], start: float, stop: float, log: bool = False) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log if log else float
    low, high = warp(min(values)), warp(max(values))
    return lambda value: start + (stop - start) * ((warp(value) - low) / (high - low) if high > low else 0.5)


def _text(x: float, y: float, value: Any, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text_of(value)[:40])}</text>'


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _trace(points: list[tuple[float, float]], record: TrialRecord, ranked: list[TrialRecord]) -> str:
    """From dark blue for the best trial to pale for the worst."""
    colour = f"hsl(212,75%,{25 + 55 * ranked.index(record) / max(1, len(ranked) - 1):.0f}%)"
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    label = escape(f"trial {record.number}: {json.dumps(record.parameters, ensure_ascii=False)}")
    end = f'<circle cx="{points[-1][0]:.1f}" cy="{points[-1][1]:.1f}" r="3" fill="{colour}"/>'
    return f'<polyline points="{path}" stroke="{colour}"><title>{label}</title></polyline>{end}'


def _svg(name: str, parts: list[str], height: float = _HEIGHT) -> str:
    return f'<svg id="{name}" viewBox="0 0 {_WIDTH} {height}">{"".join(parts)}</svg>'


def _curves(ranked: list[TrialRecord]) -> str:
    values = [value for record in ranked for value in record.curve if math.isfinite(value)]
    steps, bottom = max(len(record.curve) for record in ranked), _HEIGHT - _MARGIN
    x, y = _scale([1, steps], _LEFT, _WIDTH - _MARGIN), _scale(values, bottom, 10)
    parts = [_line(_LEFT, 10, _LEFT, bottom), _line(_LEFT, bottom, _WIDTH - _MARGIN, bottom)]
    parts += [_text(_LEFT - 8, y(value) + 4, value, "end") for value in {min(values), max(values)}]
    parts += [_text(x(step), bottom + 18, step) for step in {1, steps}] + [
        _text(_WIDTH / 2, _HEIGHT - 2, "report")
    ]
    for record in reversed(ranked):
        parts.append(
            _trace([(x(i), y(v)) for i, v in enumerate(record.curve, 1) if math.isfinite(v)], record, ranked)
        )
    return _svg("curves", parts)


def _parallel(store: Store, ranked: list[TrialRecord]) -> str:
    axes = [(p.key, p, [record.parameters[p.key] for record in ranked]) for p in store.space.parameters]
    columns: list[Any] = [*axes, (store.space.metric, None, [record.curve[-1] for record in ranked])]
    x, bottom, labels, heights = _scale([0, len(axes)], _LEFT, _WIDTH - _LEFT), _HEIGHT - _MARGIN, [], []
    for index, (name, parameter, values) in enumerate(columns):
        if parameter is not None and parameter.categorical:
            known = [json.dumps(value) for value in parameter.values]
            y = _scale(range(len(known)), bottom, _MARGIN)
            heights.append([y(known.index(json.dumps(value))) for value in values])
            ticks = [(y(i), value) for i, value in enumerate(parameter.values)]
        else:
            y = _scale(values, bottom, _MARGIN, log=parameter is not None and "log" in parameter.strategy)
            heights.append([y(value) for value in values])
            ticks = [(y(value), value) for value in {min(values), max(values)}]
        labels += [
            _line(x(index), _MARGIN, x(index), bottom),
            _text(x(index), 12 if index % 2 else _HEIGHT - 8, name),
        ]
        labels += [_text(x(index) + 6, height - 4, value, "start") for height, value in ticks]
    traces = [
        _trace([(x(i), h[k]) for i, h in enumerate(heights)], record, ranked)
        for k, record in enumerate(ranked)
    ]
    return _svg("parallel", [*reversed(traces), *labels])


def _importance(store: Store) -> str:
    shares, parts = sorted(importance(store).items(), key=lambda item: -item[1]), []
    for index, (name, share) in enumerate(shares):
        top, width = 26 * index, share * (_WIDTH - 320)
        parts += [_text(250, top + 15, name, "end"), _text(268 + width, top + 15, f"{share:.0%}", "start")]
        parts.append(f'<rect x="260" y="{top}" width="{max(width, 1):.1f}" height="20" fill="#2a78b5"/>')
    return _svg("importance", parts, 26 * len(shares))


def write_page(store: Store) -> None:
    ranked, (header, *body), space = store.ranked(), rows(store), store.space
    table = "".join(
        f"<tr>{''.join(f'<{tag}>{escape(text_of(cell))}</{tag}>' for cell in row)}</tr>"
        for tag, row in [("th", header), *(("td", row) for row in body)]
    )
    sections = ["<p>No trial has a result.</p>"]
    if ranked:
        sections = [
            f"<p>Best: trial {ranked[0].number}, at {text_of(ranked[0].score)}. Darker lines are better trials.</p>",
            f"<h2>Learning curves</h2>{_curves(ranked)}",
            f"<h2>Parallel coordinates</h2>{_parallel(store, ranked)}",
            "<h2>Parameter importance</h2><p>The share of the metric's variance that each parameter explains on its "
            f"own. With few trials this is rough.</p>{_importance(store)}",
        ]
    title = escape(f"Sweep: {space.mode} {space.metric}")
    replace_text(
        store.folder / "report.html",
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
        f"<h1>{title}</h1>{''.join(sections)}<h2>Trials</h2><div><table>{table}</table></div></html>",
    )
