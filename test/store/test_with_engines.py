"""Engines that are served from a store alone, held to transformers."""

import copy
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from helpers import gap, load, perturb, perturb_few, save_tiny, wait_until
from safetensors.torch import load_file
from store_parts import pid_of, same
from transformers import AutoTokenizer

from torchrl_vllm import ParameterServer, StoreError
from torchrl_vllm.cli import main
from torchrl_vllm.store.reader import StoreReader


def test_followers_serve_what_was_published_and_nothing_damaged(engines, model, tmp_path, caplog):
    subscriber, puller = engines
    with ParameterServer(store=tmp_path) as writer:
        writer._floor = max(engine.version for engine in engines)  # They are shared with other tests.
        writer.publish(model)
        with ParameterServer([subscriber], follow=tmp_path, transport="tcp") as follower:
            for change in (perturb, perturb_few, perturb_few):
                version = writer.publish(change(model))
                wait_until(lambda version=version: subscriber.version == version)
                assert gap(subscriber, model) < 1e-4
            assert follower.pull(puller) == version and gap(puller, model) < 1e-4
            served, process = copy.deepcopy(model), pid_of(follower)
            os.kill(process, signal.SIGSTOP)
            try:
                for _ in range(2):
                    last = writer.publish(perturb_few(model))
                writer.close()
                part = tmp_path / StoreReader(tmp_path).record(last).name.part("delta", 0)
                part.write_bytes((good := part.read_bytes())[::-1])
            finally:
                os.kill(process, signal.SIGCONT)
            with pytest.raises(StoreError, match=f"{part} is damaged"):
                follower.pull(puller)
            assert all(engine.version == version and gap(engine, served) < 1e-4 for engine in engines)
            part.write_bytes(good)
            assert follower.pull(puller) == last and gap(puller, model) < 1e-4
    assert subscriber.version == last and gap(subscriber, model) < 1e-4


@pytest.mark.slow
def test_the_command_keeps_a_server_on_the_newest_version_through_kills(server, http_engine, model, s3):
    command = [sys.executable, "-m", "torchrl_vllm", "follow", s3.url, server[0], "--api_key", "secret"]
    with ParameterServer(store=s3.url) as writer:
        writer._floor = http_engine.version
        first, served = writer.publish(model), copy.deepcopy(model)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
            try:
                assert follower.stdout.readline().startswith("Following s3://")
                wait_until(lambda: http_engine.version == first)
                reading, gate = threading.Event(), threading.Event()
                s3.before = lambda method, path: (
                    method == "GET" and "/parts/" in path and (reading.set(), gate.wait(30))
                )
                writer.publish(perturb(model))
                assert reading.wait(30)
                for process in (*psutil.Process(follower.pid).children(), follower):
                    process.kill()
                gate.set()
            finally:
                follower.kill()
        assert http_engine.version == first and gap(http_engine, served) < 1e-4
        for _ in range(2):
            last = writer.publish(perturb_few(model))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline() and follower.stdout.readline().endswith(
                f"serves version {last}\n"
            )
        finally:
            follower.terminate()
    assert follower.returncode == 0 and gap(http_engine, model) < 1e-4


@pytest.mark.slow
def test_an_engine_that_was_lost_need_not_wait_for_the_next_version(engines, model, tmp_path, caplog):
    engine = engines[0]
    with ParameterServer(store=tmp_path) as writer, ParameterServer([engine], follow=tmp_path, timeout=2):
        writer._floor = engine.version
        os.kill(engine.pid, signal.SIGSTOP)
        try:
            version = writer.publish(model)
            wait_until(lambda: f"Version {version} did not reach engine 0" in caplog.text)
        finally:
            os.kill(engine.pid, signal.SIGCONT)
        wait_until(lambda: engine.version == version)
    assert gap(engine, model) < 1e-4


def test_a_writer_takes_back_an_engine_that_is_ahead_of_its_store(engines, model, tmp_path):
    engine = engines[0]
    with ParameterServer([engine], store=tmp_path) as writer:
        for _ in range(2):
            ahead = writer.publish(perturb(model).state_dict())
    next(tmp_path.glob(f"versions/*/*0{ahead}.json")).unlink()
    with ParameterServer([engine], store=tmp_path) as writer:
        assert engine.version == ahead and writer.publish(perturb(model).state_dict()) == ahead + 1
    assert engine.version == ahead + 1 and gap(engine, model) < 1e-4
    assert main(["export", str(tmp_path), str(tmp_path / "model")]) == 0  # With the engine's configuration.
    assert gap(engine, load(tmp_path / "model")) < 1e-4


def test_a_version_is_exported_as_transformers_would_save_it(url, tmp_path, capsys):
    options = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "tie_word_embeddings": True,
    }
    model = load(start := save_tiny(tmp_path / "start", "qwen3_moe", **options))
    model.generation_config.eos_token_id = [2, 7]
    with ParameterServer(store=url, dtype="bfloat16") as writer:
        writer.publish(perturb(model))
        writer.publish(perturb_few(model))
        copy.deepcopy(model).bfloat16().save_pretrained(tmp_path / "theirs")
        writer.publish(perturb_few(model))
        assert same(writer.weights(2), expected := load_file(tmp_path / "theirs" / "model.safetensors"))
    target = tmp_path / "ours"
    assert main(["export", url, str(target), "--version", "2"]) == 0
    assert same(load_file(target / "model.safetensors"), expected)
    ours, theirs = (load(folder, dtype="auto") for folder in (target, tmp_path / "theirs"))
    assert same(ours.state_dict(), theirs.state_dict()) and ours.generation_config.eos_token_id == [2, 7]
    assert (
        AutoTokenizer.from_pretrained(target).chat_template
        == AutoTokenizer.from_pretrained(start).chat_template
    )
    assert json.loads((target / "config.json").read_text())["architectures"] == ["Qwen3MoeForCausalLM"]
    assert (
        main(["export", url, str(target)]) == 2
        and main(["export", url, str(target / "a"), "--version", "9"]) == 1
    )
    assert "It has 3, from 1 to 3" in capsys.readouterr().err and not (target / "a").exists()
