"""Runs the trials that are left on Ray Tune, and keeps the store in step with it."""

from __future__ import annotations

import functools
import json
import logging
import math
import os
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.schedulers import AsyncHyperBandScheduler, FIFOScheduler
from ray.tune.search import Searcher

from ..errors import ConfigError
from ..net import ray as cluster
from .launch import TrialSetup, run_trial
from .placement import Resources, slots
from .search import Search
from .store import DONE, FAILED, RUNNING, STOPPED, Store, TrialRecord

_START_SECONDS = 60.0  # A trial that has its resources is still pending while its actor starts.


class _Halving(AsyncHyperBandScheduler):
    """Remembers whom it stopped, and can learn the results of an earlier run."""

    def __init__(self, store: Store) -> None:
        space = store.space
        super().__init__(
            metric="score",
            mode=space.mode,
            max_t=space.max_t,
            grace_period=space.grace_period,
            reduction_factor=space.reduction_factor,
        )
        # HyperBand hedges: the trials take turns at brackets whose first cut comes later and later.
        first = self._brackets[0]
        self._brackets += [
            type(first)(space.grace_period, space.max_t, space.reduction_factor, s)
            for s in range(1, 1 if space.scheduler == "asha" else 3)
            if space.grace_period * space.reduction_factor**s <= space.max_t
        ]
        self.stopped: set[int] = set()
        for record in store.records.values():
            for step, value in enumerate(record.curve if record.score is not None else (), 1):
                earlier = types.SimpleNamespace(trial_id=f"earlier-{record.number}")
                self._bracket_for(record.number).on_result(earlier, step, self._metric_op * value)

    def _bracket_for(self, number: int) -> Any:
        return self._brackets[number % len(self._brackets)]

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._trial_info[trial.trial_id] = self._bracket_for(trial.config["number"])

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        if decision == self.STOP and result["training_iteration"] < self._max_t:
            self.stopped.add(trial.config["number"])
        return decision


class _Transient:
    """Tune snapshots its helpers by pickle. The store is what a sweep resumes from, so there is nothing to save."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class _Suggester(_Transient, Searcher):
    def __init__(self, store: Store, search: Search, numbers: list[int]) -> None:
        super().__init__(metric="score", mode=store.space.mode)
        self._store, self._search, self._numbers = store, search, numbers

    def suggest(self, trial_id: str) -> Any:
        if not self._numbers:
            return Searcher.FINISHED
        store, number = self._store, self._numbers.pop(0)
        if number in store.records:  # It was interrupted: the same parameters again.
            quantiles = store.records[number].quantiles
        else:
            quantiles = self._search.choose(number, [(r.quantiles, r.curve[-1]) for r in store.ranked()])
        record = TrialRecord(number, quantiles, self._search.parameters(number, quantiles))
        store.save(record)
        return {
            "number": number,
            "parameters": json.dumps(record.parameters),
            "folder": str(store.trial_folder(number)),
        }

    def on_trial_complete(self, *_: Any, **__: Any) -> None:
        pass

    def save(self, path: str) -> None:
        raise NotImplementedError


class _Recorder(_Transient, tune.Callback):
    def __init__(self, store: Store, scheduler: Any, changed: Callable[[TrialRecord], None]) -> None:
        self._store, self._scheduler, self._changed = store, scheduler, changed

    def _update(self, trial: Any, **changes: Any) -> None:
        record = self._store.records[trial.config["number"]]
        vars(record).update(changes)
        self._store.save(record)
        self._changed(record)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any) -> None:
        if "failure" in result:
            self._update(trial, status=FAILED, error=result["failure"])
        elif "score" in result:
            self._update(trial, curve=[*self._store.records[trial.config["number"]].curve, result["score"]])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        record, metric = self._store.records[trial.config["number"]], self._store.space.metric
        if record.status == FAILED:
            return
        if not record.curve:
            self._update(trial, status=FAILED, error=f"It never reported {metric!r}. See its metrics.jsonl.")
        elif not math.isfinite(record.curve[-1]):
            self._update(trial, status=FAILED, error=f"Its last {metric} was {record.curve[-1]}.")
        else:
            self._update(
                trial, status=STOPPED if record.number in getattr(self._scheduler, "stopped", ()) else DONE
            )

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._update(trial, status=FAILED, error="Its Ray worker died, or its node was lost.")


class _Deadlines(_Transient, tune.Callback, tune.Stopper):
    """Ends the sweep when its time is up, or when no trial has had resources for too long."""

    def __init__(self, job: TrialSetup, budget: float | None) -> None:
        self._job, self._end = job, time.monotonic() + (budget or math.inf)
        self._ran = self._said = time.monotonic()

    def on_step_end(self, iteration: int, trials: Any, **_: Any) -> None:
        now, states = time.monotonic(), {trial.status for trial in trials}
        if "RUNNING" in states or "PENDING" not in states:
            self._ran = self._said = now
        elif now - self._said > 30:
            self._said = now
            print(f"Waiting for Ray to provide a trial's {self._job.needs}.", flush=True)

    @property
    def starved(self) -> bool:
        return time.monotonic() - self._ran > max(self._job.resource_timeout, _START_SECONDS)

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._end

    def __call__(self, trial_id: str, result: Any) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.starved or self.out_of_time


def reserve_one_trial(job: TrialSetup) -> tuple[list[Resources], int]:
    """A trial's bundles, and how many trials can run at once. Waits until the cluster has had room for one."""
    bundles = job.needs.bundles(cluster.nodes_alive())
    if not slots(bundles, nodes := cluster.nodes_alive()):
        largest = {kind: max(node.get(kind, 0) for node in nodes) for kind in bundles[0]}
        what = f"a trial's {job.needs} (its first node needs {bundles[0]}, and the largest has {largest})"
        if cluster.is_private():
            raise ConfigError(f"This machine cannot hold {what}. Lower --num_cpus or --num_gpus.")
        with cluster.reserved(bundles, "PACK", what, job.resource_timeout):
            pass
    return bundles, max(1, slots(bundles, cluster.nodes_alive()))


def unfinished(store: Store, search: Search) -> list[int]:
    return [n for n in range(len(search)) if n not in store.records or store.records[n].status == RUNNING]


def run_trials(
    store: Store,
    search: Search,
    job: TrialSetup,
    bundles: list[Resources],
    room: int,
    changed: Callable[[TrialRecord], None],
) -> None:
    # No further ahead than can run, so that each choice knows as many results as possible. On a cluster, asking for
    # more makes an autoscaler add nodes.
    at_once = store.space.max_concurrent_trials or room
    at_once = min(at_once, room) if cluster.is_private() else at_once
    numbers, deadlines = unfinished(store, search), _Deadlines(job, store.space.time_budget_s)
    scheduler = FIFOScheduler() if store.space.scheduler == "fifo" else _Halving(store)
    os.environ.update(
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_SIGINT_HANDLER="1",
        TUNE_DISABLE_STRICT_METRIC_CHECKING="1",
        TUNE_MAX_PENDING_TRIALS_PG=str(at_once),
    )
    # They warn that Tune's own files are missing. The store has the results, and resumes the search.
    for name in ("ray.tune.search.searcher", "ray.tune.analysis.experiment_analysis"):
        logging.getLogger(name).setLevel(logging.ERROR)
    trainable = tune.with_resources(
        functools.partial(run_trial, job=job), tune.PlacementGroupFactory(bundles)
    )
    with tempfile.TemporaryDirectory(prefix=".tune-", dir=store.folder) as storage:
        settings = tune.TuneConfig(
            search_alg=_Suggester(store, search, numbers),
            scheduler=scheduler,
            num_samples=len(numbers),
            max_concurrent_trials=at_once,
            trial_dirname_creator=lambda trial: trial.trial_id,
        )
        running = tune.RunConfig(
            name="sweep",
            storage_path=storage,
            verbose=0,
            callbacks=[_Recorder(store, scheduler, changed), deadlines],
            stop=deadlines,
        )
        tune.Tuner(trainable, tune_config=settings, run_config=running).fit()
    cut = [record for record in store.records.values() if record.status == RUNNING]
    if deadlines.out_of_time:
        print(f"The time_budget_s of {store.space.time_budget_s:g} s is used up.")
        for record in (record for record in cut if record.curve):
            record.status = STOPPED
            store.save(record)
    elif cut and deadlines.starved:
        raise ConfigError(
            f"Ray did not provide a trial's {job.needs} within {job.resource_timeout:g} s (--resource_timeout). "
            "Run the same command to resume."
        )
