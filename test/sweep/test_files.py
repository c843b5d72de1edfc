"""Sweep files, flags and result files; nothing here starts Ray."""

import csv
import os
import re
import shutil
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from torchrl_vllm.cli import main
from torchrl_vllm.recipes.config import parse_arguments
from torchrl_vllm.sweep import page, results
from torchrl_vllm.sweep.launch import accelerate_environment
from torchrl_vllm.sweep.placement import Site, TrialNeeds, seats, slots
from torchrl_vllm.sweep.search import Search
from torchrl_vllm.sweep.space import Parameter, SearchSpace, read_space
from torchrl_vllm.sweep.store import DONE, Store, TrialRecord
from torchrl_vllm.textfiles import read_yaml

HEAD = "tune_config: {mode: max, metric: reward, num_samples: 2}\n"
TRAP = "=1+1 <script>document.title='ran'</script>, \"x\""


@given(st.floats(0, 1))
def test_strategies_stay_in_range_and_on_their_step(quantile):
    def at(strategy, *values):
        return Parameter("x", strategy, list(values)).at(quantile)

    assert at("quniform", 0.1, 0.7, 0.2) in (0.2, 0.4, 0.6)
    assert at("qloguniform", 1e-4, 3e-4, 1e-4) in (1e-4, 2e-4, 3e-4)
    assert at("qrandn", 0, 1, 0.5) % 0.5 == 0
    for value, allowed in (
        (at("randint", 1, 3), (1, 2)),
        (at("lograndint", 1, 4), (1, 2, 3)),
        (at("qrandint", 4, 8, 4), (4, 8)),
    ):
        assert type(value) is int and value in allowed


def test_what_trlx_takes_means_what_our_shorter_forms_do(tmp_path):
    short = {"loguniform": [1, 9], "qloguniform": [1, 9, 2], "lograndint": [1, 9], "qlograndint": [1, 9, 2]}
    nulls = dict.fromkeys(["search_alg", "scheduler", "max_concurrent_trials"])
    spaces = []
    for base, more in (
        ([], {"num_samples": 2}),
        ([10], {**nulls, "num_samples": "2", "reuse_actors": False}),
    ):
        entries = {name: {"strategy": name, "values": values + base} for name, values in short.items()}
        settings = {"mode": "max", "metric": "reward/mean", "time_budget_s": 60, **more}
        (tmp_path / "s.yml").write_text(yaml.safe_dump({"tune_config": settings, **entries}))
        spaces.append(read_space(tmp_path / "s.yml"))
    assert spaces[0] == spaces[1] and spaces[0].time_budget_s == 60


def test_sixteen_gpus_on_nodes_of_eight():
    nodes, needs = [{"CPU": 64, "GPU": 8}] * 4, TrialNeeds(ranks=15, cpus=64, gpus=16, engine=True)
    bundles = needs.bundles(nodes)
    assert bundles == [{"CPU": 8, "GPU": 2}, *[{"CPU": 4, "GPU": 1}] * 14] and slots(bundles, nodes) == 2
    assert TrialNeeds(7, 8, 8, True).bundles(nodes) == [{"CPU": 8, "GPU": 8}]
    sites = [Site("a", "", ["0", "1"]), Site("b", "", ["5"]), Site("a", "", ["3"])]
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    assert [(seat.bundle, *map(seat.env.get, names)) for seat in seats(sites, 3)] == [
        (0, "0", "0", "2", "0,3,1"),
        (2, "1", "1", "2", "0,3,1"),
        (1, "2", "0", "1", "5"),
    ]


def test_loguniform_is_uniform_in_the_logarithm():
    assert Parameter("x", "loguniform", [1e-6, 1e-2]).at(0.5) == pytest.approx(1e-4)


@pytest.mark.parametrize("algorithm", ["bayesopt", "bohb", "optuna"])
def test_model_based_searches_home_in(algorithm):
    space = SearchSpace("loss", [Parameter("x", "uniform", [0, 1])], "min", algorithm, num_samples=24)
    search, seen = Search(space), []
    for number in range(20):
        quantiles = search.choose(number, seen)
        seen.append((quantiles, abs(quantiles["x"] - 0.8)))
    assert sorted(loss for _, loss in seen[10:])[4] < 0.12


def test_values_keep_their_types_and_grids_multiply(tmp_path, capsys):
    text = HEAD + "a: {strategy: grid, values: [null, false, running, '1e-5', 1e-5, [1, 2]]}\n"
    (tmp_path / "s.yml").write_text(text)
    assert read_space(tmp_path / "s.yml").parameters[0].values == [
        None,
        False,
        "running",
        "1e-5",
        1e-5,
        [1, 2],
    ]
    (tmp_path / "script.py").write_text("def main(hparams): ...")
    flags = [
        "--config",
        str(tmp_path / "s.yml"),
        "--output_dir",
        str(tmp_path / "out"),
        "--num_gpus=4",
        "--num_cpus=8",
    ]
    assert main(["sweep", *flags, "--dry_run", str(tmp_path / "script.py")]) == 0
    assert "12 trials, each with 4 ranks, 8 CPUs and 4 GPUs" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "seed: {strategy: loguniform, values: [0, 1]}", "seed: loguniform needs low above 0"),
        (HEAD + "seed: {strategy: unifrom, values: [0, 1]}", "Did you mean uniform?"),
        (HEAD + "seed: {strategy: quniform, values: [0, 1]}", "[low, high, step]"),
        (HEAD + "seed: {strategy: choice, value: [1]}", "seed needs exactly a strategy and values"),
        (
            HEAD + "seed: {strategy: grid, values: [1]}\nseed: {strategy: grid, values: [2]}",
            "seed appears twice",
        ),
        (HEAD + "optimiser.lr: {strategy: grid, values: [1]}", "Did you mean optimizer.lr?"),
        ("tune_config: {mode: max, metric: reward, scheduler: ash}", "tune_config.scheduler cannot be 'ash'"),
        ("seed: {strategy: grid, values: [1]}", "tune_config.metric"),
    ],
)
def test_mistakes_are_reported_by_key(tmp_path, text, message, capsys):
    (tmp_path / "s.yml").write_text(text)
    assert main(["sweep", "--config", str(tmp_path / "s.yml"), "--dry_run"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"distributed_type": "MULTI_GPU", "mixed_precision": "bf16"},
            {"ACCELERATE_MIXED_PRECISION": "bf16"},
        ),
        (
            {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}},
            {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"},
        ),
        (
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}},
            {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"},
        ),
    ],
)
def test_accelerate_files(tmp_path, settings, expected):
    common = {
        "compute_environment": "LOCAL_MACHINE",
        "num_processes": 2,
        "mixed_precision": "no",
        "use_cpu": False,
    }
    (tmp_path / "a.yml").write_text(yaml.safe_dump({**common, **settings}))
    env, processes = accelerate_environment(str(tmp_path / "a.yml"))
    assert processes == 2 and env.items() >= expected.items()


@pytest.fixture
def store(tmp_path):
    parameters = [
        Parameter("optimizer.lr", "loguniform", [1e-6, 1]),
        Parameter("system_prompt", "choice", ["1e-5", TRAP]),
    ]
    store = Store(tmp_path, SearchSpace("reward", parameters), "script.py")
    for n in range(9):
        store.save(
            TrialRecord(
                n,
                {},
                {"optimizer.lr": 10.0 ** (n / 2 - 5), "system_prompt": parameters[1].values[n % 2]},
                DONE,
                [0, n / 2, n],
            )
        )
    results.write_files(store)
    page.write_page(store)
    return store


def test_users_text_stays_text_and_train_takes_best_yaml(store):
    table = list(csv.DictReader((store.folder / "results.csv").read_text().splitlines()))
    assert (len(table), table[1]["system_prompt"], table[8]["reward"]) == (9, f"'{TRAP}", "8")
    assert read_yaml(store.folder / "best.yaml") == {"optimizer.lr": 0.1, "system_prompt": "1e-5"}
    assert parse_arguments([str(store.folder / "best.yaml")]).optimizer.lr == 0.1
    shares = results.importance(store)
    assert shares["optimizer.lr"] > 0.8 > 0.1 > shares["system_prompt"]


@pytest.mark.browser
def test_the_report_opens_in_a_browser(store):
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-sync",
    ]
    quiet += [
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [
        shutil.which("chromium") or "chrome",
        "--headless",
        *quiet,
        f"--user-data-dir={store.folder / 'profile'}",
    ]
    dom = subprocess.check_output(
        [*command, "--dump-dom", (store.folder / "report.html").as_uri()], text=True, timeout=120
    )
    assert "<title>Sweep: max reward</title>" in dom and "<script" not in dom and "&lt;script&gt;" in dom
    assert re.findall(r'<svg id="(\w+)"', dom) == ["curves", "parallel", "importance"]
    assert dom.count("<polyline") == 18 and "http" not in dom
