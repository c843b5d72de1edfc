"""A sweep's results as a table, ``results.csv`` and ``best.yaml``; and in Weights & Biases."""

from __future__ import annotations

import csv
import io
import json
import statistics
from typing import Any

import yaml

from ..disk import replace_text
from .store import Store, TrialRecord


def text_of(value: Any) -> str:
    return (
        f"{value:.4g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    )


def rows(store: Store) -> list[list[Any]]:
    """A header, and a row for each trial."""
    keys = [parameter.key for parameter in store.space.parameters]
    table: list[list[Any]] = [["trial", *keys, store.space.metric, "reports", "status", "error"]]
    for number, record in sorted(store.records.items()):
        last = record.curve[-1] if record.curve else ""
        table.append(
            [
                number,
                *(record.parameters[key] for key in keys),
                last,
                len(record.curve),
                record.status,
                record.error,
            ]
        )
    return table


def format_table(table: list[list[Any]]) -> str:
    cells = [
        ["".join(c if c.isprintable() else " " for c in text_of(cell))[:70] for cell in row] for row in table
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(c.ljust(w) for c, w in zip(row, widths, strict=True)).rstrip() for row in cells
    )


def _csv_cell(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    # A spreadsheet would run it as a formula.
    return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value


class _Dumper(yaml.SafeDumper):
    """Quotes all text, so that none can be read back as a number, a date or a boolean."""


_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def write_files(store: Store) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_csv_cell(cell) for cell in row] for row in rows(store))
    replace_text(store.folder / "results.csv", text.getvalue())
    if ranked := store.ranked():
        replace_text(
            store.folder / "best.yaml", yaml.dump(ranked[0].parameters, Dumper=_Dumper, sort_keys=False)
        )


def importance(store: Store) -> dict[str, float]:
    """For each parameter, the share of the metric's variance that grouping the trials by it explains.

    Numbers are grouped in thirds. The share is adjusted for the number of groups (epsilon squared).
    """
    trials, shares = store.ranked(), {}
    scores = [record.curve[-1] for record in trials]
    for parameter in store.space.parameters:
        values = [record.parameters[parameter.key] for record in trials]
        groups: dict[Any, list[float]] = {}
        for value, score in zip(values, scores, strict=True):
            label = (
                json.dumps(value) if parameter.categorical else 3 * sorted(values).index(value) // len(values)
            )
            groups.setdefault(label, []).append(score)
        shares[parameter.key] = 0.0
        if 1 < len(groups) < len(trials) and (total := statistics.variance(scores)):
            within = sum(len(group) * statistics.pvariance(group) for group in groups.values())
            shares[parameter.key] = max(0.0, 1 - within / (len(trials) - len(groups)) / total)
    return shares


def log_trial_to_wandb(store: Store, record: TrialRecord, project: str) -> None:
    import wandb

    with wandb.init(
        project=project,
        group=store.folder.name,
        name=f"trial-{record.number}",
        config=record.parameters,
        dir=store.folder,
    ) as run:
        reported = store.trial_folder(record.number) / "metrics.jsonl"
        for line in reported.read_text().splitlines() if reported.exists() else ():
            run.log(json.loads(line))
        run.summary["status"] = record.status


def log_report_to_wandb(store: Store, project: str) -> None:
    import wandb

    header, *body = rows(store)
    with wandb.init(project=project, group=store.folder.name, name="report", dir=store.folder) as run:
        table = wandb.Table(columns=header, data=[[text_of(cell) for cell in row] for row in body])
        run.log(
            {"results": table, "report": wandb.Html((store.folder / "report.html").read_text(), inject=False)}
        )
