"""The examples and tutorials run, and print what they promise."""

import contextlib
import json
import re
import runpy

import first_gpu
import pytest
from helpers import ROOT, gap, load, logprobs, run_python, snippets
from objective_parts import mixed_rows
from recipe_parts import rewards_of

import torchrl_vllm
from torchrl_vllm.cli import main
from torchrl_vllm.recipes.config import parse_arguments
from torchrl_vllm.recipes.task import Task


def example(name, *arguments, **options):
    return run_python(ROOT / "examples" / f"{name}.py", *arguments, **options).stdout


def test_the_readmes_example_is_the_one_that_runs_from_an_installed_wheel():
    script = (ROOT / "examples" / "quickstart.py").read_text()
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert all(line in script for line in snippet.splitlines() if not line.startswith("name ="))


def test_the_vllm_serve_example(server, tied):
    assert "verified" in example("vllm_serve", tied, server[0], env={"VLLM_API_KEY": "secret"})


@pytest.mark.slow
def test_the_ray_example(tied):
    assert re.findall(r"versions: (.*)", example("ray_collectors", tied)) == ["[0, 0]", "[1, 1]", "[2, 2]"]


def test_the_torchrl_loop(engines, tied, capsys):
    runpy.run_path(str(ROOT / "examples" / "torchrl_loop.py"))["train"](tied, engines[0])
    versions = [int(v) for v in re.findall(r"version (\d+)", capsys.readouterr().out)]
    assert versions == list(range(engines[0].version - 2, engines[0].version + 1))
    assert gap(engines[0], load(tied)) > 1e-4


def test_the_rpc_example():
    assert "consumed 120 rows from 3 collectors" in example("replay_rpc", 3)


TUTORIALS = {
    "plot_1_weight_sync": r"SyncReport\(version=4",
    "plot_2_replay": r"\('from collector \d', \d\)",
    "plot_3_grpo": r"(?s)sync reward: 0\.\d+ -> (0\.[89]|1\.0).*async reward: 0\.\d+ -> (0\.[6-9]|1\.0)",
    "plot_4_lora_sharded": r"adapter: \d+ bytes.*\nmerge: \d+ bytes",
    "plot_5_sweep": r'"optimizer.lr": 0\.\d+',
    # Untrained, it gets about 0.1. Which episodes meet which version is a matter of timing.
    "plot_6_agent": r"reward: 0\.[0-4]\d* -> (0\.3[5-9]|0\.[4-9]|1\.0)",
    "plot_7_own_loop": r"reward: 0\.[0-4]\d* -> (0\.[6-9]|1\.0)",
    "plot_8_audit": r"(?s)\[\]\n.*\['staleness'\]\n.*top_k=5.*are those of version 3",
}


@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("plot_*.py")), ids=lambda path: path.stem)
@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_tutorial(path):
    env, command = {"MPLBACKEND": "Agg"}, [path]
    if "import agents" in path.read_text():  # Another maker's client gets a network of its own.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        for kind in (AutoModelForCausalLM, AutoTokenizer):
            kind.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        env["HF_HUB_OFFLINE"], command = "1", [ROOT / "test" / "clients" / "offline.py", path]
    assert re.search(TUTORIALS[path.stem], run_python(*command, env=env, timeout=1100).stdout)


def test_the_manuals_agent(engines, model):
    with torchrl_vllm.vLLMRemoteWeightUpdater(engines[0], model) as updater:
        updater.push_weights()
        exec(snippets("rollouts", "python")[0], names := {"engine": engines[0]})
        exec(snippets("rollouts", "python")[1], names)
    assert [len(group) for group in names["groups"]] == [4, 4] and len(names["group"].rows()) == 4


def test_the_manuals_loop(tied):
    exec(snippets("objectives", "python")[0], names := {"model": load(tied), "rows": mixed_rows()})
    assert names["share"] == 1 and names["model"].lm_head.weight.grad.any()


def test_the_manuals_store_and_audit(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets("store", "python")[0], names := {"model": model, "engines": []})
    assert names["tensors"]["model.norm.weight"].equal(model.model.norm.weight.bfloat16())
    model.save_pretrained("rounded")
    reported = logprobs(load(tmp_path / "rounded", dtype="bfloat16"), tokens := list(range(5, 25))).tolist()
    names["rows"] = torchrl_vllm.Completion("", tokens[1:], reported, 1, [1] * 19, "stop", tokens[:1], None)
    exec(snippets("audit", "python")[0], names)
    assert names["report"].causes == ["numerics"]


def test_moving_from_trl(engines, tied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torchrl_vllm, "LocalEngine", lambda _: contextlib.nullcontext(engines[0]))
    exec(snippets("migrating", "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", tied), {})
    assert gap(engines[0], load(tmp_path / "runs" / "trl" / "checkpoint-2")) < 1e-4


def test_moving_from_verl(server, tied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    (tmp_path / "gsm.py").write_text(snippets("migrating", "python")[1])
    (tmp_path / "verl.yaml").write_text(snippets("migrating", "yaml")[0])
    runpy.run_path("gsm.py", run_name="__main__")
    assert main(["train", "verl.yaml", "--model", tied, "--engine.urls", server[0]]) == 0
    last = json.loads((tmp_path / "runs" / "verl" / "metrics.jsonl").read_text().splitlines()[1])
    assert last["rewards/compute_score/length"] > 0 and "held_out_reward" in last


def test_the_manuals_snippets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exec(snippets("replay", "python")[0], names := {})
    assert names["batch"]["weight_version"].min() >= 5
    (tmp_path / "rewards.py").write_text(snippets("training", "python")[0])
    (tmp_path / "config.yaml").write_text(snippets("training", "yaml")[0])
    (tmp_path / "questions.csv").write_text("prompt,answer\nCapital of France?,Paris\n")
    with Task(parse_arguments(["config.yaml"])) as task:
        assert rewards_of(task, ["It is paris."]) == [1]
    (tmp_path / "sweep.yml").write_text(snippets("sweeps", "yaml")[0])
    assert main(["sweep", "--config", "sweep.yml", "--dry_run"]) == 0


def test_the_first_gpus_command_names_each_file_whose_gpu_tests_need_no_engine():
    marked = re.compile(r"mark\.gpu\(|def test_\w+\([^)]*\bdevice\b")
    texts = {str(path.relative_to(ROOT)): path.read_text() for path in (ROOT / "test").rglob("test_*.py")}
    files = {name for name, text in texts.items() if marked.search(text) and "start_engines" not in text}
    assert files == first_gpu.TESTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpu_pause", "gpu_step"])
def test_the_gpus_benchmarks_end(name):
    assert json.loads(run_python("-c", first_gpu.ON_A_GPU, name).stdout.splitlines()[-1])
