"""A seeded campaign of faults in every phase and transport, with real engines generating throughout.

    python benchmarks/chaos.py --faults 200 --kills 6 --soak 500
    python benchmarks/chaos.py --hosts --faults 100 --kills 4 --rank-kills 6

Two of the modes change few values, and so send deltas, patch and keep the cache under running requests.
It fails on a hang, on a completion that does not come from the weights that it is labelled with, and on a
survivor that did not finish the sync. With --hosts, three engines on hosts of their own relay to each other, and
then ranks of a sharded trainer are killed.
"""

import argparse
import collections
import contextlib
import copy
import faulthandler
import itertools
import json
import logging
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faults
import gpu_layout
import hosts

if __name__ == "__main__" and "--hosts" in sys.argv:
    hosts.enter()

import psutil
import roles
import torch

from torchrl_vllm import EngineError, LocalEngine, vLLMRemoteWeightUpdater

sys.path.append(str(Path(__file__).parent.parent / "test"))
from helpers import SMALL, completion_gap, gap, kept_gap, load, perturb, perturb_few, save_tiny

TIMEOUT = 3.0
KEEPING = {"cache": "keep", "in_flight": "keep", "max_context_age": 2}
SPARSE = ("delta", "patch")
MODES = {
    "auto": {},
    "tcp": {"transport": "tcp"},
    "delta": {"transport": "tcp", **KEEPING},
    "patch": KEEPING,
    "gloo": {"transport": "gloo"},
    "pulled stream": {"transport": "tcp", "staging": "none"},
}
SHARED = list(range(3, 133))  # A block of the cache, which no later version may reuse.
ACTIONS = {"raise": 8, "cut": 8, "freeze": 2, "hang": 1}


class Campaign:
    """``replace`` starts a new engine in place of a killed one."""

    def __init__(self, engines, path, folder, replace, seed, timeout=TIMEOUT):
        self.engines, self.folder, self.replace, self.timeout = list(engines), folder, replace, timeout
        self.model, self.rng = load(path), random.Random(seed)
        self.versions, self.completions, self.stop = {}, [], threading.Event()
        self.injected, self.costs = collections.Counter(), collections.defaultdict(float)

    def client(self, index):
        while not self.stop.wait(0.05):
            with contextlib.suppress(EngineError):
                prompt = SHARED * random.randrange(2) + [random.randrange(3, 300) for _ in range(3)]
                samples = self.engines[index].generate([prompt], max_tokens=6, ignore_eos=True)
                self.completions += [sample for sample in samples if sample.finish_reason != "abort"]

    def push(self, updater, sparse):
        if sparse:
            for parameter in self.model.parameters():
                parameter.data.view(-1)[self.rng.randrange(50) :: 50] += self.rng.choice([-0.05, 0.05])
        else:
            perturb(self.model, 0.004)
        faulthandler.dump_traceback_later(40 * self.timeout, exit=True, file=sys.__stderr__)  # A hang.
        report = updater.push_weights()
        faulthandler.cancel_dump_traceback_later()
        assert report.version not in self.versions
        self.versions[report.version] = copy.deepcopy(self.model)
        for engine in set(self.engines) - set(report.failed):
            assert engine.version == report.version and gap(engine, self.model) < 1e-4
        return report

    def heal(self, updater):
        """A thawed engine may need a moment before it is in step again."""
        assert any(not self.push(updater, sparse=False).failed for _ in range(10))

    def inject(self, mode, kill):
        phase = self.rng.choice(faults.PHASES)
        actions = {**ACTIONS, "flip": 8 * (phase == "receive")}
        if phase != "load":
            del actions["hang"]  # Elsewhere it is a freeze that takes longer to notice.
        action = "kill" if kill else self.rng.choices(list(actions), list(actions.values()))[0]
        index = self.rng.randrange(len(self.engines))
        victim = self.engines[index]
        worker = self.rng.choice(faults.worker_pids(self.folder, victim.pid))
        self.rng.shuffle(order := list(self.engines))
        with vLLMRemoteWeightUpdater(
            order, self.model, timeout=self.timeout, bucket_bytes=200_000, **MODES[mode]
        ) as updater:
            if phase != "agree":
                self.heal(updater)
                for _ in range(self.rng.randrange(3) if mode in SPARSE else 0):
                    self.push(updater, sparse=True)
            faults.arm(self.folder, worker, phase, action)
            report = self.push(updater, sparse=mode in SPARSE)
            fired = faults.disarm(self.folder, worker, phase)  # Only one worker on a host receives.
            faults.thaw(self.folder, worker)
            assert set(report.failed) <= ({victim} if fired and action != "flip" else set()), (
                mode,
                phase,
                action,
                report,
            )
            if fired:
                self.injected[f"{mode} {phase} {action}"] += 1
                self.costs[action] = max(self.costs[action], report.seconds)
            if fired and kill:
                updater.remove_engine(victim)
                victim.close()
                self.engines[index] = self.replace(victim.tensor_parallel_size)
                updater.add_engine(self.engines[index])
                assert gap(self.engines[index], self.model) < 1e-4
            elif report.failed:
                self.heal(updater)
        return fired

    def kill_a_rank(self, cluster, path):
        """One of two FSDP2 ranks dies before the seal, or while it serves. Engines end on one whole version."""
        ranks, (victim, phase) = (
            cluster.trainer(2),
            self.rng.choice([*itertools.product((0, 1), ("capture", "serve"))]),
        )
        hosts.everywhere(ranks, "build", path, "fsdp2")
        hosts.everywhere(ranks, "connect", self.engines, timeout=self.timeout, bucket_bytes=20_000)
        old, model = hosts.everywhere(ranks, "push")[0]["version"], load(path)
        self.versions[old] = copy.deepcopy(model)
        roles.change(model)
        hosts.everywhere(ranks, "change")
        ranks[victim].call("plant", self.folder).result()
        faults.arm(self.folder, ranks[victim].process.pid, phase, "kill")
        began, pushes = time.monotonic(), [rank.call("push") for rank in ranks]
        outcome = pushes[1 - victim].result(40 * self.timeout)
        assert "error" in outcome and pushes[victim].exception(10), outcome
        self.costs["kill a rank"] = max(self.costs["kill a rank"], time.monotonic() - began)
        self.injected[f"rank {victim} {phase} kill"] += 1
        ranks[1 - victim].close()
        for engine in self.engines:
            assert engine.version == old and gap(engine, self.versions[old]) < 1e-4

    def is_right(self, completion):
        """Only one that went on from a kept cache may have several versions."""
        if completion.context_age:
            return kept_gap(completion, self.versions) < 1e-4
        has_one_version = len(set(completion.token_versions)) <= 1
        return has_one_version and completion_gap(completion, self.versions[completion.version]) < 1e-4

    def run(self, count, kills, then=lambda: None):
        with vLLMRemoteWeightUpdater(self.engines, self.model) as updater:
            self.push(updater, sparse=False)
        lethal = set(self.rng.sample(range(count), kills))
        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(self.client, index) for index in range(len(self.engines))]
            try:
                for number in range(count):
                    while not self.inject(list(MODES)[number % len(MODES)], number in lethal):
                        pass
                then()
            finally:
                self.stop.set()
        for client in clients:
            client.result()
        # An engine fresh from its checkpoint serves version 0 until it is added.
        checked = [completion for completion in self.completions if completion.version]
        wrong = sum(not self.is_right(completion) for completion in checked)
        return {
            "faults": self.injected.total(),
            "kinds": len(self.injected),
            "completions": len(checked),
            "from_kept_cache": sum(completion.context_age > 0 for completion in checked),
            "wrong": wrong,
            "slowest_sync_seconds": {action: round(cost, 2) for action, cost in self.costs.items()},
        }


def soak(engine, model, syncs):
    """Growth in the trainer and the engine from the twentieth sync to the last, in each mode."""

    def usage():
        time.sleep(0.3)
        family = [psutil.Process(), own := psutil.Process(engine.pid), *own.children(recursive=True)]
        return {
            "mb": sum(process.memory_info().rss for process in family) >> 20,
            "descriptors": sum(process.num_fds() for process in family),
            "threads": sum(process.num_threads() for process in family),
            "segments": sum(
                "memfd:torchrl" in m.path for process in family for m in process.memory_maps(False)
            ),
        }

    growth = {}
    for mode in ("auto", "tcp", "gloo", *SPARSE):
        with vLLMRemoteWeightUpdater(engine, model, **MODES[mode]) as updater:
            for number in range(20 + syncs):
                if number == 20:
                    before = usage()
                updater.push_weights(perturb_few(model) if mode in SPARSE else perturb(model, 0.001))
            growth[mode] = {key: value - before[key] for key, value in usage().items()}
    return growth


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in (("--faults", 200), ("--kills", 6), ("--soak", 500), ("--seed", 0)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--hosts", action="store_true")
    parser.add_argument("--rank-kills", type=int, default=6)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("torchrl_vllm").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor() as starter,
    ):
        path = save_tiny(Path(folder) / "model", tie_word_embeddings=True)

        cluster = stack.enter_context(hosts.Cluster()) if options.hosts else None

        def start(size):
            settings = faults.options(folder)
            if size > 1:  # The other has its weights packed, and is not patched.
                settings["env"][gpu_layout.VARIABLE] = "1"
            if cluster is None:
                return stack.enter_context(LocalEngine(path, size, dtype="float32", **SMALL, **settings))
            engine, pid = cluster.host().call("engine", path, size, **settings).result()
            engine.pid = pid
            return engine

        def kill_ranks():
            for _ in range(options.rank_kills if cluster else 0):
                campaign.kill_a_rank(cluster, path)

        fleet = starter.map(start, (1, 2, 1) if cluster else (1, 2))
        campaign = Campaign(fleet, path, folder, start, options.seed)
        outcome = campaign.run(options.faults, options.kills, kill_ranks)
        print(json.dumps(outcome), flush=True)
        if cluster is None:
            print(json.dumps(soak(campaign.engines[1], campaign.model, options.soak)))
    raise SystemExit(outcome["wrong"] > 0)
