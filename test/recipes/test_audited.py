"""A run with a store: each version is there under the engines' number, and the audit reads the run."""

import json
import re
import shutil

import pytest
from helpers import gap, load, logprobs

from torchrl_vllm import ConfigError
from torchrl_vllm.cli import main
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.grpo import train
from torchrl_vllm.store.reader import StoreReader


def found_by(capsys, *arguments):
    capsys.readouterr()
    assert main(["audit", *map(str, arguments)]) == 0
    return re.findall(r"^  (\w[\w ]+?) +[\d.]+ +\d+%$", capsys.readouterr().out, re.MULTILINE)


def test_a_run_that_dies_and_moves_has_nothing_to_find(keys, tmp_path, http_engine, capsys):
    out = tmp_path / "out"
    config = make_config(keys, {"steps": 4, "checkpoint_every": 2, "store": str(out / "weights")})
    with pytest.raises(ZeroDivisionError):
        train(config, lambda line: 1 / (line["step"] - 3))
    train(config)
    last, rows = http_engine.version, (out / "audit_rows.jsonl").read_text().splitlines()
    assert list(StoreReader(config.store).newest_first()) == list(range(last, last - 7, -1))
    # The rollouts of step 3 outlived the first start, whose versions no longer count.
    assert [json.loads(row)["step"] for row in rows] == sorted([1, 2, 4] * 8)
    assert (
        main(["export", config.store, str(tmp_path / "last")]) == 0
        and gap(http_engine, load(tmp_path / "last")) < 1e-4
    )
    (moved := shutil.move(out, tmp_path / "moved")).joinpath("audit.png").write_text("mine")
    assert found_by(capsys, moved) == []
    assert (moved / "audit.png").read_text() == "mine" and (moved / "audit_2.png").stat().st_size
    # As if each row had been trained on one step later.
    later = list(map(json.loads, rows))
    for row in later:
        assert row["trainer_log_probs"] == pytest.approx(row["log_probs"], abs=1e-4)
        row["trainer_version"] += 1
    assert (
        main(
            [
                "export",
                str(moved / "weights"),
                str(tmp_path / "second"),
                "--version",
                str(later[0]["trainer_version"]),
            ]
        )
        == 0
    )
    for row in later[:8]:
        row["trainer_log_probs"] = [0, *logprobs(load(tmp_path / "second"), row["tokens"]).tolist()]
    (moved / "audit_rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in later) + '{"cut')
    assert found_by(capsys, moved, "--step", 1) == ["staleness"]
    for arguments, message in [
        ([moved, "--step", 9], "steps 1 to 4, and none of step 9"),
        ([moved, "--store", tmp_path], "There is no version at"),
        ([moved, "--plot", moved / "audit.png"], "must be a new file"),
        ([moved, "--device", "gpu"], "no device 'gpu'"),
        ([tmp_path], "trained without a store"),
    ]:
        assert main(["audit", *map(str, arguments)]) and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_versions": 3}, "Set store too"),
        ({"store": "a", "sync.enabled": False}, "no versions to store"),
        ({"store": "s3://me:secret@bucket"}, "no password"),
    ],
)
def test_a_store_that_makes_no_sense_is_refused_at_once(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_config(settings)
