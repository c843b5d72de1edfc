"""``torchrl-vllm train`` with real engines, on a tiny model."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import learning
import psutil
import pytest
import torch
import toy_task
import yaml
from helpers import is_gone, load, run_python, torchrun, wait_until
from safetensors.torch import load_file
from store_parts import same
from warm import COLD

from torchrl_vllm.cli import main
from torchrl_vllm.replay.protocol import CLAIM_SECONDS
from torchrl_vllm.store.reader import StoreReader

pytestmark = pytest.mark.slow


@pytest.fixture
def arguments(untied, tmp_path):
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({**toy_task.settings(untied, tmp_path), "output_dir": str(tmp_path / "out")})
    )
    return ["-m", "torchrl_vllm", "train", str(tmp_path / "config.yaml")]


@contextlib.contextmanager
def started(tmp_path, *arguments, cold=False):
    env = {
        **os.environ,
        **(COLD if cold else {}),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "WANDB_MODE": "offline",
    }
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=env,
            stdout=log,
            stderr=log,
            # A shell's background job ignores Ctrl-C, and so would its children.
            preexec_fn=(lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) if cold else None,
        )

    def reach(steps):
        def reached():
            assert process.poll() is None, (tmp_path / "log").read_text()[-6000:]
            return len(metrics(tmp_path)) >= steps

        wait_until(reached, 400)

    try:
        yield process, reach
    finally:
        process.kill()
        process.wait()


def metrics(tmp_path):
    return learning.metrics(tmp_path / "out")


def rise(lines):
    first, last = learning.quarters(lines)
    return last - first


def test_it_learns_cleans_up_on_ctrl_c_and_resumes(arguments, tmp_path, untied, capsys):
    out = tmp_path / "out"
    with started(tmp_path, *arguments, "--steps=1000", "--checkpoint_every=4", cold=True) as (process, reach):
        reach(5)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    wait_until(lambda: all(is_gone(child.pid) for child in family), 10)
    kept = metrics(tmp_path)[: json.loads((out / "checkpoint.json").read_text())["step"]]
    run_python(*arguments, "--steps=24", "--loggers=csv,tensorboard,wandb", env={"WANDB_MODE": "offline"})
    lines = metrics(tmp_path)
    assert lines[: len(kept)] == kept
    assert [line["step"] for line in lines] == list(range(1, 25))
    assert [line["weight_version"] for line in lines] == sorted({line["weight_version"] for line in lines})
    assert all(line["logprob_gap"] < 1e-4 and line["sync_seconds"] > 0 for line in lines)
    assert rise(lines) > 0.3
    assert not load(out / "model").lm_head.weight.equal(load(untied).lm_head.weight)
    for pattern in (
        "reward.png",
        "timeline.png",
        "csv/**/reward.csv",
        "tensorboard/**/events*",
        "wandb/**/*.wandb",
    ):
        assert list(out.glob(pattern)), pattern
    assert main([*arguments[2:], "--lora.rank=4"]) == 2 and "another output_dir" in capsys.readouterr().err


def test_async_on_ray_outlives_an_engine_a_collector_and_the_node(arguments, tmp_path, capsys):
    arguments += [f"--store={tmp_path / 'store'}"]
    with started(tmp_path, *arguments, "--mode=async", "--steps=40", "--ray_address=local") as (
        process,
        reach,
    ):
        reach(1)
        learning.kill_each_role(tmp_path / "out", process)
        assert process.wait(300) == 0, (tmp_path / "log").read_text()[-6000:]
    lines = metrics(tmp_path)
    assert len(lines) == 40 and rise(lines) > 0.3
    assert 0 < max(line["staleness"] for line in lines) <= 2
    assert main(["audit", str(tmp_path / "out")]) == 0
    assert (
        "Nothing is broken" in (said := capsys.readouterr().out)
        and "Staleness:" in said
        and "Numerics:" not in said
    )


def test_a_run_outlasts_a_pause_that_is_longer_than_a_claim(arguments, tmp_path):
    """The trainer stops itself inside its third ``take``, and then everything else stops with it."""
    script = """
import os, signal, sys
from torchrl_vllm.cli import main
from torchrl_vllm.recipes import stored_groups

unpack, calls = stored_groups.unpack, []
def pausing(batch):
    calls.append(0)
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGSTOP)
    return unpack(batch)
stored_groups.unpack = pausing
sys.exit(main(sys.argv[1:]))
"""
    with started(tmp_path, "-c", script, *arguments[2:], "--steps=6", "--mode=async") as (process, _):
        trainer = psutil.Process(process.pid)
        wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED, 400)
        time.sleep(CLAIM_SECONDS + 2)
        family = trainer.children(recursive=True)
        for member in family:
            member.suspend()
        time.sleep(3)
        for member in (*family, trainer):
            member.resume()
        assert process.wait(200) == 0, (tmp_path / "log").read_text()[-6000:]
    assert [line["step"] for line in metrics(tmp_path)] == list(range(1, 7))


def test_lora_under_torchrun_with_fsdp2(arguments, tmp_path, untied, capsys):
    torchrun(*arguments, "--steps=4", "--lora.rank=8", f"--store={tmp_path / 'store'}")
    assert main(["audit", str(tmp_path / "out")]) == 0 and "Nothing found" in capsys.readouterr().out
    assert [line["logprob_gap"] < 1e-4 for line in metrics(tmp_path)] == [True] * 4
    before, after = (
        load(path).model.layers[0].mlp.up_proj.weight for path in (untied, tmp_path / "out" / "model")
    )
    assert 0 < (after - before).svd().S.gt(1e-5).sum() <= 8


def test_zero3_under_accelerate_launch(arguments, tmp_path, untied, port):
    launch = ["-m", "accelerate.commands.launch", "--use_deepspeed", "--zero_stage=3", "--num_processes=2"]
    launch += [
        "--deepspeed_multinode_launcher=standard",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={port}",
    ]
    run_python(
        *launch, *arguments, "--steps=3", f"--store={tmp_path / 'store'}", env={"DS_ACCELERATOR": "cpu"}
    )
    stored = StoreReader(tmp_path / "store").rebuild(4).tensors()
    assert same(stored, load_file(tmp_path / "out" / "model" / "model.safetensors"))
    assert [line["logprob_gap"] < 1e-4 for line in metrics(tmp_path)] == [True] * 3
    assert json.loads((tmp_path / "out" / "checkpoint.json").read_text())["layout"] == "zero3 on 2 ranks"
    trained = load(tmp_path / "out" / "model")
    assert not trained.lm_head.weight.equal(load(untied).lm_head.weight)
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "exported")]) == 0
    torch.testing.assert_close(load(tmp_path / "exported").state_dict(), trained.state_dict(), rtol=0, atol=0)
