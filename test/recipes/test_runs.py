"""Whole runs in this process, on the shared server."""

import collections
import itertools
import json
import re
import statistics
import tarfile
from pathlib import Path

import learning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import toy_task
from helpers import gap, load, perturb, run_python, tokenizer
from recipe_parts import completions, write_prompts
from transformers import AutoConfig

from torchrl_vllm import ConfigError, EpisodeError, vLLMRemoteWeightUpdater
from torchrl_vllm.cli import main
from torchrl_vllm.recipes import metrics, plots
from torchrl_vllm.recipes.config import make_config
from torchrl_vllm.recipes.grpo import train
from torchrl_vllm.recipes.position import Position
from torchrl_vllm.recipes.task import Task


def prompts_in_order(config, count):
    with Task(config) as task:
        position = Position(config, task, [], None)
    return [position.training[v.name].row["prompt"] for v in itertools.islice(position.upcoming(), count)]


def dying_after(step):
    return lambda line: 1 / (line["step"] - step)


def with_code(keys, tmp_path, key, source):
    """The function ``f`` in ``source`` as the reward or the agent."""
    path = tmp_path / f"code_{tmp_path.name}.py"
    path.write_text(f"import asyncio, itertools, os, pathlib, sys, time\n{source}")
    return {**keys, "reward": None, key: f"{path}:f"}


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
        train(config, dying_after(3))
    lost = completions(tmp_path / "out")
    train(config)
    records, lines = completions(out), learning.metrics(out)
    assert len(lost) == 3 * 8 and records[: len(lost)] == lost
    assert [r["prompt"] for r in records[::4]] == prompts_in_order(config, 12)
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
    records, lines = completions(tmp_path / "out"), learning.metrics(tmp_path / "out")
    failed = [record for record in records if record["prompt"] == "say 0"]
    assert len(records) == 10 * 4 and "a broken episode" in caplog.text
    assert [(r["error"], r["reward"]) for r in failed] == [("RuntimeError: a broken episode", None)] * 4
    assert sorted(line["failed"] for line in lines) == [0, 0.2]
    assert all("again" in record["completion"] for record in records if record not in failed)
    assert all(
        line["logprob_gap"] < 1e-4 < line["grad_norm"] and line["completion_length"] > 6 for line in lines
    )
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "merged")]) == 0
    assert gap(http_engine, load(tmp_path / "merged")) < 1e-4 < gap(http_engine, load(tied))


REASONING = """
def f(completion, prompt, data_source):
    return 1 if data_source == "../easy" else len(completion.encode()) % 2 + sum(completion.encode()) / 1e6
def centred(rewards):
    return [reward - sum(rewards) / len(rewards) for reward in rewards]
"""


@pytest.mark.slow
def test_dapo_replaces_groups_and_resumes_and_evaluation_samples(keys, tmp_path, capsys):
    keys, out = with_code(keys, tmp_path, "reward", REASONING), tmp_path / "out"
    rows = [{"prompt": f"say {n}", "data_source": "hard" if n % 2 else "../easy"} for n in range(40)]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    keys |= {"prompts": str(tmp_path / "p.jsonl"), "advantage": keys["reward"].removesuffix("f") + "centred"}
    keys |= {"steps": 4, "checkpoint_every": 2, "eval_every": 1, "loggers": "csv"}
    options = {"optimizer": {"loss": "dapo", "minibatches": 2}, "evaluation.samples_per_prompt": 3}
    config = make_config(keys, options)
    with pytest.raises(ZeroDivisionError):
        train(config, dying_after(3))
    lost = completions(out)
    train(config)
    records, lines = completions(out), learning.metrics(out)
    assert records[: len(lost)] == lost and all(line["logprob_gap"] < 1e-4 for line in lines)
    assert sorted(r["prompt"] for r in records[::4]) == sorted(prompts_in_order(config, len(records) // 4))
    assert all(record.get("replaced", False) == (record["data_source"] != "hard") for record in records)
    assert sum(line["replaced"] for line in lines) == len(records) // 4 - 4 * 2 > 0
    mean = statistics.mean(record["reward"] for record in records[:4])
    assert [r["advantage"] for r in records[:4]] == pytest.approx([r["reward"] - mean for r in records[:4]])
    first = [record for record in records if record["step"] == 1]
    assert lines[0]["reward"] == pytest.approx(statistics.mean(record["reward"] for record in first))
    assert lines[0]["reward/hard"] == pytest.approx(statistics.mean(record["reward"] for record in first[:8]))

    held_out = [json.loads(line) for line in (out / "evaluations.jsonl").read_bytes().splitlines()]
    assert [record["step"] for record in held_out] == [step for step in range(5) for _ in range(8 * 3)]
    passes = [[record["reward"] >= 1 for record in held_out[at : at + 3]] for at in range(96, 120, 3)]
    for k in (1, 2, 3):
        chances = [any(some) for own in passes for some in itertools.combinations(own, k)]
        assert lines[-1][f"held_out_pass@{k}"] == pytest.approx(statistics.mean(chances))
    assert len({record["completion"] for record in held_out[:3]}) > 1
    summary = json.loads((out / "summary.json").read_text())
    assert summary["before"]["held_out_pass@1/../easy"] == summary["after"]["held_out_reward/../easy"] == 1
    assert summary["held_out_before"] == pytest.approx(statistics.mean(r["reward"] for r in held_out[:24]))
    assert list(out.glob("csv/*/scalars/reward/_/easy.csv")) and not list(out.glob("csv/*/scalars/easy.csv"))
    said = capsys.readouterr()
    assert re.search(r"step   3/4 .* \d\d:\d\d left\n", said.out) and "\r" not in said.out + said.err


def test_a_run_that_cannot_fit_is_refused_before_it_loads_and_one_that_is_tight_recomputes(
    keys, tmp_path, capsys
):
    AutoConfig.for_model("qwen3", num_hidden_layers=900).save_pretrained(tmp_path / "huge")
    tokenizer().save_pretrained(tmp_path / "huge")
    with pytest.raises(ConfigError, match=r"needs about .* GB .* set lora.rank, or start several ranks"):
        train(make_config(keys, {"model": str(tmp_path / "huge")}))
    tight = {"trainer.memory_gb": 0.011, "steps": 1, "held_out": 0, "optimizer.micro_batch_tokens": 220}
    train(make_config(keys, tight))
    assert "gradient checkpointing on" in capsys.readouterr().out


@pytest.mark.slow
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


WILFUL = """
async def f(episode, row):
    options = {"structured_outputs": {"regex": "=[a-e]{1,4}"}, "top_p": 0.5, "seed": 7, "temperature": 0}
    said = (await episode.chat([{"role": "user", "content": row["prompt"]}], **options))["content"]
    if said.endswith("e"):
        raise ValueError("no e")
    return {"score": said.count("a"), "length": len(said)}
"""


def test_the_gradient_is_the_one_computed_by_hand_whatever_the_agent_asks_for(keys, tmp_path, tied, caplog):
    keys = with_code(keys, tmp_path, "agent", WILFUL) | {"engine.urls": [], "steps": 1, "held_out": 0}
    rollout = {"temperature": 0.7, "samples_per_prompt": 24, "failure_reward": -1, "max_new_tokens": 9}
    train(make_config(keys, {"rollout": rollout, "optimizer.max_grad_norm": 1e9}))
    records, model, terms = completions(tmp_path / "out"), load(tied), []
    for record in records:
        chat = [{"role": "user", "content": record["prompt"]}]
        prompt = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(prompt + tokenizer().encode(record["completion"]))
        log_probs = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(-1, ids[1:, None])
        chosen = log_probs[len(prompt) :][:4]  # The grammar forces the sign, and the end after four letters.
        rewards = [other["reward"] for other in records if other["group"] == record["group"]]
        advantage = (record["reward"] - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
        terms.append(-advantage * chosen.mean())
    torch.stack(terms).mean().backward()
    moments = {name: {"exp_avg": torch.empty_like(p)} for name, p in model.named_parameters()}
    dcp.load({"optimizer": {"state": moments}}, checkpoint_id=tmp_path / "out" / "checkpoint-1", no_dist=True)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(moments[name]["exp_avg"] / 0.1, parameter.grad, rtol=1e-3, atol=1e-5)
    [line], failed = learning.metrics(tmp_path / "out"), [r for r in records if "error" in r]
    assert line["logprob_gap"] < 1e-4 and line["clip_fraction"] == 0 and line["grad_norm"] > 0.1
    assert line["failed"] == len(failed) / 48 > 0 and line["rewards/agent/length"] > 1
    assert all(r["reward"] == -1 and r["transcript"][-1]["content"].endswith("e") for r in failed)
    assert caplog.text.count("Overriding") == 1 and "disagree" not in caplog.text


def test_fresh_rollouts_that_disagree_with_the_trainer_are_named(keys, http_engine, tied, caplog):
    with vLLMRemoteWeightUpdater(http_engine, perturb(load(tied))) as updater:
        updater.push_weights()
    train(make_config(keys, {"steps": 1, "held_out": 0, "sync.enabled": False}))
    assert re.search("At step 1, .* disagree with the trainer's .* likely causes", caplog.text)


def test_a_server_that_reports_other_log_probabilities_is_refused(keys):
    with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
        train(make_config(keys, {"rollout.temperature": 0.7}))


@pytest.mark.slow
def test_an_agent_of_many_rows(keys, tmp_path):
    source = """
async def f(episode, row):
    row["prompt"] += "!"
    asked = [[{"role": "user", "content": f"{row['prompt']} {n}"}] for n in range(150)]
    return sum(len(reply["content"]) for reply in await asyncio.gather(*map(episode.chat, asked)))
"""
    rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 1}
    keys = with_code(keys, tmp_path, "agent", source)
    train(make_config(keys, {"steps": 1, "held_out": 0, "checkpoint_every": 1, "rollout": rollout}))
    [line] = learning.metrics(tmp_path / "out")
    assert line["completion_length"] == line["rows_per_episode"] == 150 and line["logprob_gap"] < 1e-4
    assert not any("!" in record["prompt"] for record in completions(tmp_path / "out"))


@pytest.mark.slow
def test_an_agents_tools_are_read_by_the_parser_that_is_named(keys, tmp_path):
    source = """
async def f(episode, row):
    call, tools = '<tool_call>{"name": "f", "arguments": {}}</tool_call>', [{"function": {"name": "f"}}]
    reply = await episode.chat([{"role": "user", "content": "a"}], tools, structured_outputs={"choice": [call]})
    return len(reply["tool_calls"])
"""
    keys = with_code(keys, tmp_path, "agent", source) | {
        "steps": 1,
        "held_out": 0,
        "rollout.max_new_tokens": 80,
    }
    with pytest.raises(ConfigError, match=r"rollout\.tool_parser: vLLM has no tool parser 'hermez'"):
        train(make_config(keys, {"rollout.tool_parser": "hermez"}))
    train(make_config(keys, {"rollout.tool_parser": "hermes"}))
    assert {record["reward"] for record in completions(tmp_path / "out")} == {1}


@pytest.mark.slow
def test_an_agent_that_never_succeeds_ends_the_run(keys, tmp_path):
    keys = with_code(keys, tmp_path, "agent", "def f(episode, row): sys.exit()")
    with pytest.raises(EpisodeError, match="16 episodes in a row failed, the last with SystemExit"):
        train(make_config(keys, {"steps": 2, "held_out": 0}))
    assert len(completions(tmp_path / "out")) == 16


@pytest.mark.slow
def test_a_reward_with_state_gets_the_completions_in_the_order_of_their_lines(keys, tmp_path):
    keys = with_code(
        keys, tmp_path, "reward", "def f(completion, calls=itertools.count()): return next(calls)"
    )
    rollout = {"prompts_per_step": 8, "max_new_tokens": 40, "stop": ["t1"]}  # So they end in any order.
    train(make_config(keys, {"steps": 2, "rollout": rollout}))
    assert [record["reward"] for record in completions(tmp_path / "out")] == list(range(2, 66))


SLEEPY = """
def f(solution_str, prompt):
    if prompt == "say 3" and not (mark := pathlib.Path(__file__).with_name("sleeping")).exists():
        mark.touch()
        time.sleep(600)
    return len(solution_str)
"""


@pytest.mark.slow
def test_async_steps_go_on_beside_a_sleeping_reward_and_a_resumed_run_trains_on_each_prompt_once(
    keys, tmp_path
):
    keys = with_code(keys, tmp_path, "reward", SLEEPY) | {"mode": "async", "checkpoint_every": 3}
    keys |= {"prompts": write_prompts(tmp_path / "p.jsonl", range(24)), "held_out": 0, "steps": 12}
    with pytest.raises(ZeroDivisionError):
        train(make_config(keys), dying_after(5))
    train(make_config(keys))
    counts, lines = (
        collections.Counter(r["prompt"] for r in completions(tmp_path / "out")),
        learning.metrics(tmp_path / "out"),
    )
    assert counts == {f"say {n}": 4 for n in range(24)} and (tmp_path / "sleeping").exists()
    assert all(line["staleness"] <= 2 and not line["unscored"] for line in lines)


@pytest.mark.slow
def test_what_a_reward_raises_in_a_collector_reaches_the_user(keys, tmp_path, cold):
    keys = with_code(keys, tmp_path, "reward", "def f(completion): return {}['lost']")
    with pytest.raises(EpisodeError, match=r"(?s)The reward f raised.*KeyError: 'lost'"):
        train(make_config(keys, {"mode": "async", "held_out": 0}))


@pytest.mark.slow
def test_a_run_that_resumes_with_more_prompts_and_larger_steps(keys, tmp_path):
    source = "def f(completion, prompt):\n print(prompt, file=open(__file__ + '.seen', 'a'), flush=True)\n return 0"
    keys = with_code(keys, tmp_path, "reward", source) | {"checkpoint_every": 1}
    train(make_config(keys, {"prompts": write_prompts(tmp_path / "p.jsonl", range(20)), "steps": 3}))
    more = {"prompts": write_prompts(tmp_path / "p.jsonl", range(22)), "rollout.prompts_per_step": 4}
    train(make_config(keys, more, {"steps": 6}))
    seen = next(tmp_path.glob("*.seen")).read_text().splitlines()
    trained = [record["prompt"] for record in completions(tmp_path / "out")[::4]]
    assert set(seen[:4]) == set(seen[-4:])
    assert sorted(trained + seen[-4:]) == sorted(f"say {n}" for n in range(22))


@pytest.mark.slow
def test_a_run_holds_its_folder_and_is_unfinished_until_its_last_output(keys, tmp_path, monkeypatch, capsys):
    config, out = make_config(keys, {"steps": 1}), tmp_path / "out"

    def interrupted(*_):
        with pytest.raises(ConfigError, match="A run is writing"):
            train(config)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(plots, "timeline", interrupted)
        train(config)
    assert (out / "summary.json").exists() and not json.loads((out / "checkpoint.json").read_text()).get(
        "exported"
    )
    train(config)
    assert "has finished" not in capsys.readouterr().out and (out / "timeline.png").exists()
    train(config)
    assert "has finished" in capsys.readouterr().out


@pytest.mark.parametrize("run", ["first", "second", "second_async"])
@pytest.mark.slow
def test_runs_of_earlier_releases_resume(keys, tmp_path, monkeypatch, tied, run):
    """``format_1.tar.xz`` has what the first two releases left after 3 of 8 steps; ``order`` is their prompts'."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(tied)
    order, lines = json.loads((tmp_path / "order.json").read_text()), (tmp_path / "sums.csv").read_text()
    arguments = ["train", "run.yaml", "--output_dir", run, "--engine.urls", keys["engine.urls"]]
    pointer = json.loads((tmp_path / run / "checkpoint.json").read_text())
    if run == "second_async":  # As it is when a later batch has overtaken an earlier one.
        pointer["batches"] = {"below": 2, "others": [3]}
        (tmp_path / run / "checkpoint.json").write_text(json.dumps(pointer))
    if run != "first":
        (tmp_path / "sums.csv").write_text(lines + "one more,1\n")
        assert main(arguments) == 2
        (tmp_path / "sums.csv").write_text(lines)
    assert main([*arguments, "--rollout.prompts_per_step=1", "--steps=13"]) == 0
    done = pointer.get("batches", {"below": 3, "others": []})
    rest = [
        p for n, batch in enumerate(order) if n >= done["below"] and n not in done["others"] for p in batch
    ]
    trained = [record["prompt"] for record in completions(tmp_path / run) if record["step"] > 3][::2]
    assert sorted(trained) == sorted(rest[:10])  # What was left of the first epoch.
    assert [line["step"] for line in learning.metrics(tmp_path / run)] == list(range(1, 14))
    assert main(["export", run, "exported"]) == 0


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-11, True), (1e-3, False)])
def test_a_run_says_when_its_steps_are_rounded_away(keys, rate, is_lost, caplog, capsys):
    lines = []
    train(make_config({**keys, "steps": 3, "optimizer.lr": rate}), lines.append)
    assert (
        all((line["changed_share"] < 0.05) == is_lost for line in lines)
        and "%  log-prob" in capsys.readouterr().out
    )
    assert ("Steps are being rounded away" in caplog.text) == is_lost


def test_only_the_built_in_task_has_the_demos_learning_rate():
    given = [{}, {"prompts": "mine.jsonl"}, {"optimizer": {"lr": 1e-5}}]
    assert [make_config(keys).optimizer.lr for keys in given] == [2e-5, 1e-5, 1e-5]
