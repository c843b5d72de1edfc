"""Prompts that the ``datasets`` library reads: Parquet, a saved data set, a folder of data files, or the Hub."""

from __future__ import annotations

import glob
import re
import tempfile
from pathlib import Path
from typing import Any

from ..errors import ConfigError, require

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?P<rest>(?::[\w.\[\]%-]+){0,2})")
_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_SPLITS = {"train": ("train",), "validation": ("validation", "test", "dev")}


def is_data_set(source: str) -> bool:
    path = Path(source)
    if path.is_file():
        with open(path, "rb") as file:
            return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"
    return path.is_dir() or (bool(_HUB_NAME.fullmatch(source)) and path.suffix.lower() not in _FILE_SUFFIXES)


def read_rows(source: str, purpose: str) -> list[dict[str, Any]]:
    """Of several splits, the one that suits the ``purpose``: train or validation."""
    require("datasets", "datasets")
    import datasets

    datasets.disable_progress_bars()
    path = Path(source)
    try:
        # Or each file would leave a copy behind.
        with tempfile.TemporaryDirectory(prefix="trv-data-") as cache:
            if path.is_file():
                data = datasets.Dataset.from_parquet(glob.escape(str(path.resolve())), cache_dir=cache)
            elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
                data = datasets.load_from_disk(source)
            elif path.is_dir():
                data = datasets.load_dataset(str(path.resolve()), cache_dir=cache)
            else:
                data = _from_hub(source)
            return _split(source, data, purpose).to_list()
    except ConfigError:
        raise
    except Exception as error:  # The library has no common base for them.
        what = "it" if path.exists() else "it as a data set on the Hub, and there is no such file"
        why = (str(error.__cause__ or error).splitlines() or [type(error).__name__])[0]
        raise ConfigError(f"{source}: cannot read {what}. {why}") from None


def _from_hub(source: str) -> Any:
    """``NAME``, ``NAME:CONFIG``, ``NAME:SPLIT`` or ``NAME:CONFIG:SPLIT``."""
    import datasets

    name, *rest = source.split(":")
    is_config = len(rest) == 2 or (rest and rest[0] in datasets.get_dataset_config_names(name))
    return datasets.load_dataset(name, rest.pop(0) if is_config else None, split=next(iter(rest), None))


def _split(source: str, data: Any, purpose: str) -> Any:
    if not isinstance(data, dict):
        return data
    if len(data) == 1:
        return next(iter(data.values()))
    if name := next((name for name in _SPLITS[purpose] if name in data), None):
        return data[name]
    raise ConfigError(
        f"{source} has the splits {', '.join(data)}, and none for {purpose}. Name one: its folder, or NAME:SPLIT."
    )
