"""``torchrl-vllm sweep``: check everything, then start Ray and run the trials."""

from __future__ import annotations

import argparse
import ast
import contextlib
import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConfigError, require
from . import page, results
from .placement import TrialNeeds
from .search import SUBSTITUTES, Search
from .space import SearchSpace, read_space
from .store import RUNNING, Store, TrialRecord
from .trial import load_script

if TYPE_CHECKING:
    from .launch import TrialSetup

# By name only: the sweep knows no more of the recipe than of any user's script.
_RECIPE = "torchrl_vllm.recipes.grpo"
_TABLE_SECONDS = 10.0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchrl-vllm sweep", description="Search hyperparameters on Ray.")
    add = parser.add_argument
    add("script", nargs="?", help="a file with main(hparams); by default, torchrl-vllm train")
    add("--config", required=True, help="the sweep file")
    add("--accelerate_config", help="an Accelerate file for DDP, FSDP or ZeRO")
    add("--num_gpus", type=int, help="for each trial; by default 1 if this machine has a GPU")
    cpus = parser.add_mutually_exclusive_group().add_argument
    cpus("--num_cpus", type=float, help="for each trial; by default one for each rank, and one for an engine")
    cpus("--cpus_per_gpu", type=float, help="what trlx calls --num_cpus; without GPUs, for each rank")
    add("--num_workers", type=int, help="trainer ranks of a trial; by default one for each GPU")
    add("-y", "--assume_yes", action="store_true", help="do not ask before starting")
    add(
        "--server_address",
        help="a Ray cluster or its Ray Client port, as HOST:PORT; by default a private Ray",
    )
    add("--output_dir", default="runs/sweep", help="for the results; a sweep found there is resumed")
    add("--dry_run", action="store_true", help="print the trials and resources, and start nothing")
    add("--wandb_project", help="log each trial, and the report, to this Weights & Biases project")
    add("--trial_timeout", type=float, default=7 * 86400.0, help="seconds after which a trial fails")
    add("--resource_timeout", type=float, default=600.0, help="seconds to wait for a cluster to have room")
    return parser


def _check_script(script: str | None, space: SearchSpace, search: Search) -> str:
    if script is None:
        recipe = load_script(_RECIPE)
        if space.metric not in recipe.METRICS and not space.metric.startswith(recipe.METRIC_PREFIXES):
            raise ConfigError(
                f"tune_config.metric is {space.metric}, but train reports {', '.join(recipe.METRICS)}."
            )
        first = search.parameters(0, dict.fromkeys((p.key for p in space.parameters), 0.5))
        for parameter in space.parameters:
            for value in parameter.values if parameter.categorical else (parameter.at(0), parameter.at(1)):
                recipe.check({**first, parameter.key: value})
        return _RECIPE
    if not Path(script).is_file() and Path(as_file := f"{script.replace('.', '/')}.py").is_file():
        script = as_file  # trlx also takes a module's name.
    try:
        tree = ast.parse(Path(script).read_bytes(), script)
    except (OSError, SyntaxError) as error:
        raise ConfigError(f"Cannot read the script: {error}") from None
    # Read, not imported: importing may load a model.
    if not any(
        "main" in (getattr(node, key, None) for key in ("name", "asname", "id")) for node in ast.walk(tree)
    ):
        raise ConfigError(f"{script} has no function main(hparams).")
    return str(Path(script).resolve())


def _plan(space: SearchSpace, search: Search, store: Store, dry_run: bool) -> None:
    for name in (space.search_alg, space.scheduler):
        if name in SUBSTITUTES:
            print(SUBSTITUTES[name])
    if finished := sum(record.status != RUNNING for record in store.records.values()):
        print(f"Resuming {store.folder}: {finished} trials have finished.")
    if dry_run:
        trials = [[n, *search.parameters(n, search.choose(n, [])).values()] for n in range(len(search))]
        print(results.format_table([["trial", *(parameter.key for parameter in space.parameters)], *trials]))
        if space.search_alg != "random":
            print(f"These are examples: {space.search_alg} chooses each trial from the results so far.")


def run(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    space = read_space(options.config)
    search = Search(space)
    script = _check_script(options.script, space, search)
    store = Store(Path(options.output_dir).resolve(), space, script)
    if options.wandb_project and importlib.util.find_spec("wandb") is None:
        raise ConfigError("--wandb_project needs Weights & Biases: pip install wandb")
    import torch

    from .launch import TrialSetup, accelerate_environment

    env, processes = (
        accelerate_environment(options.accelerate_config) if options.accelerate_config else ({}, 1)
    )
    gpus = int(torch.cuda.is_available()) if options.num_gpus is None else options.num_gpus
    # The recipe keeps one GPU of several for its engine.
    ranks = options.num_workers or (max(1, gpus - (script == _RECIPE)) if gpus else processes)
    cpus = ranks + (script == _RECIPE) if options.num_cpus is None else options.num_cpus
    cpus = cpus if options.cpus_per_gpu is None else options.cpus_per_gpu * (gpus or ranks)
    if ranks < 1 or cpus <= 0 or gpus < 0 or 0 < gpus < ranks:
        raise ConfigError(
            "--num_workers and --num_cpus must be positive, and each rank needs a GPU if any has one."
        )
    if not gpus and env.get("ACCELERATE_USE_FSDP") and script != _RECIPE:
        raise ConfigError(
            "Accelerate runs FSDP only on GPUs, and would silently use DDP here. Pass --num_gpus."
        )
    needs = TrialNeeds(ranks, cpus, gpus, engine=script == _RECIPE)
    job = TrialSetup(
        script, os.getcwd(), space.metric, needs, env, options.trial_timeout, options.resource_timeout
    )
    _plan(space, search, store, options.dry_run)
    print(f"{len(search)} trials, each with {needs}.", flush=True)
    if options.dry_run:
        return 0
    if (
        not options.assume_yes
        and sys.stdin.isatty()
        and input("Start? [y/N] ").strip().lower() not in ("y", "yes")
    ):
        return 1
    _on_ray(store, search, job, options.server_address, options.wandb_project)
    store = Store(store.folder, space, script)
    print(results.format_table(results.rows(store)))
    if not store.ranked():
        print(f"error: no trial has a result. Their logs are in {store.folder}.", file=sys.stderr)
        return 1
    print(
        f"Best: trial {store.ranked()[0].number}. See best.yaml, results.csv and report.html in {store.folder}"
    )
    return 0


def _on_ray(
    store: Store, search: Search, job: TrialSetup, address: str | None, wandb_project: str | None
) -> None:
    require("ray", "sweeps")
    from ..net.ray import resolve, start_ray

    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
    address = address and resolve(address)
    through_client = (address or "").startswith("ray://")
    started = start_ray(address, log_to_driver=through_client)
    import ray

    try:
        if through_client:  # Tune cannot run behind Ray Client, so the sweep itself moves to the cluster.
            store.folder.mkdir(parents=True, exist_ok=True)
            remote = ray.remote(_on_cluster).options(num_cpus=0, max_retries=0)
            # Its waits have deadlines.
            if refusal := ray.get(remote.remote(store, search, job, wandb_project)):
                raise ConfigError(refusal)
        else:
            _execute(store, search, job, wandb_project)
    finally:
        if started:
            ray.shutdown()


def _on_cluster(store: Store, search: Search, job: TrialSetup, wandb_project: str | None) -> str | None:
    if not store.folder.is_dir():
        return f"The cluster has no {store.folder}. It must share --output_dir with this machine."
    try:
        _execute(store, search, job, wandb_project)
    except ConfigError as error:
        return str(error)
    return None


def _execute(store: Store, search: Search, job: TrialSetup, wandb_project: str | None) -> None:
    from . import tuner

    shown = time.monotonic()

    def changed(record: TrialRecord) -> None:
        nonlocal shown
        if record.status != RUNNING:
            results.write_files(store)
            if wandb_project:
                results.log_trial_to_wandb(store, record, wandb_project)
        if record.status != RUNNING or time.monotonic() - shown > _TABLE_SECONDS:
            print(f"\n{results.format_table(results.rows(store))}\n", flush=True)
            shown = time.monotonic()

    left = tuner.unfinished(store, search)
    placed = tuner.reserve_one_trial(job) if left else None
    with contextlib.ExitStack() as stack:
        store.open()
        stack.callback(store.close)
        stack.callback(page.write_page, store)
        stack.callback(results.write_files, store)
        if placed is not None:
            tuner.run_trials(store, search, job, *placed, changed)
    if wandb_project:
        results.log_report_to_wandb(store, wandb_project)
