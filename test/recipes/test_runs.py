"""Whole runs in this process, on the shared server."""

import json
import sys

import learning
import pytest
import toy_task
from helpers import gap, load, run_python

from torchrl_vllm.cli import main
from torchrl_vllm.recipes import metrics
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.grpo import train
from torchrl_vllm.recipes.task import Task


@pytest.fixture
def keys(server, tied, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = {"engine.urls": server[0], "rollout.temperature": 1, "rollout.samples_per_prompt": 4}
    return {**toy_task.settings(tied, tmp_path), **own, "output_dir": str(tmp_path / "out")}


def completions(tmp_path):
    return [json.loads(line) for line in (tmp_path / "out" / "completions.jsonl").read_bytes().splitlines()]


def test_a_run_that_dies_trains_on_each_rollout_once_and_any_kept_checkpoint_is_a_model(
    keys, tmp_path, http_engine, capsys
):
    keys |= {
        "steps": 6,
        "checkpoint_every": 2,
        "keep_checkpoints": 2,
        "eval_every": 3,
        "rollout.stop": ["t", "e"],
    }
    config, out = (
        make_config(keys, {"optimizer": {"kl_coeff": 0.1, "mask_truncated": True}}),
        tmp_path / "out",
    )
    with pytest.raises(ZeroDivisionError):
        train(config, lambda line: 1 / (line["step"] - 3))
    lost = completions(tmp_path)
    train(config)
    records, lines, task = completions(tmp_path), learning.metrics(out), Task(config)
    assert len(lost) == 3 * 8 and records[: len(lost)] == lost
    assert [r["prompt"] for r in records[::4]] == [row["prompt"] for n in range(6) for row in task.batch(n)]
    assert {r["finish_reason"] for r in records} == {"stop", "length"}
    assert not any({"t", "e"} & set(record["completion"]) for record in records)
    assert all(r["rewards"] == {"letters": toy_task.letters(r["completion"])} for r in records)
    assert lines[2].keys() >= {*metrics.NAMES, "rewards/letters"} and "held_out_reward" not in lines[3]
    assert lines[0]["truncated"] == sum(r["finish_reason"] == "length" for r in records[:8]) / 8
    assert all(line["logprob_gap"] < 1e-4 for line in lines)
    assert f"-> {records[0]['completion']!r}" in capsys.readouterr().out
    assert sorted(path.name for path in out.glob("*-*") if path.is_dir()) == ["checkpoint-4", "checkpoint-6"]
    for step in (4, 6):
        assert main(["export", str(out / f"checkpoint-{step}"), str(tmp_path / f"at {step}")]) == 0
    assert gap(http_engine, load(tmp_path / "at 6")) < 1e-4 < gap(http_engine, load(tmp_path / "at 4"))
    assert main(["export", str(out), str(tmp_path / "at 4")]) == main(["export", str(tmp_path), "new"]) == 2


AGENT = """
import openai

async def talk(episode, row):
    if row["prompt"] == "say 0":
        raise RuntimeError("a broken episode")
    messages = [{"role": "user", "content": row["prompt"]}]
    messages += [await episode.chat(messages), {"role": "user", "content": "again"}]
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        reply = await client.chat.completions.create(model="policy", messages=messages)
    return sum(map(str.isalpha, reply.choices[0].message.content))
"""


def test_an_agent_of_two_turns_is_trained_with_lora(keys, tmp_path, http_engine, tied, caplog):
    (tmp_path / "talker.py").write_text(AGENT)
    keys |= {"reward": None, "agent": f"{tmp_path}/talker.py:talk", "lora.rank": 4, "sync.lora": "merge"}
    train(make_config(keys, {"steps": 2, "held_out": 0, "rollout.prompts_per_step": 5}))
    records, lines = completions(tmp_path), learning.metrics(tmp_path / "out")
    assert len(records) == 9 * 4 and "a broken episode" in caplog.text
    assert all("again" in record["completion"] for record in records)
    assert all(
        line["logprob_gap"] < 1e-4 < line["grad_norm"] and line["completion_length"] > 6 for line in lines
    )
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "merged")]) == 0
    assert gap(http_engine, load(tmp_path / "merged")) < 1e-4 < gap(http_engine, load(tied))


def test_a_full_disk_ends_in_one_line(keys, tmp_path):
    (tmp_path / "out").mkdir()
    small = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m tmpfs "$0" && exec "$@"',
        tmp_path / "out",
    ]
    flags = [f"--{key}={value}" for key, value in keys.items()]
    narrow = {"PYTHONIOENCODING": "ascii"}  # The completions that are shown have other characters.
    done = run_python(
        "-m", "torchrl_vllm", "train", *flags, "--steps=1", prefix=small, env=narrow, check=False
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr and "step   1/1" in done.stdout
    [said] = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    assert said.startswith(f"error: No space left on the disk of {tmp_path / 'out'}")
