"""An engine and real clients, for ``offline.py`` to run. Prints what each client got, and its episode's rows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import scripted
from chat_parts import CALL, episode_of, texts, thinking
from helpers import ROOT

from torchrl_vllm import EnginePool, LocalEngine

BIN, HERE, folder = ROOT / ".venv" / "clients" / "bin", Path(__file__).parent, Path(sys.argv[1])
SCRIPT = {"4711": thinking("So.", "It is 4711."), "Thanks.": thinking("Ah.", "Bye.")}


def run(*command, **variables):
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "PYTHONPATH": str(HERE),
        **variables,
    }
    env |= {"PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    return subprocess.run(
        command, env=env, cwd=folder, stdout=subprocess.PIPE, text=True, timeout=200, check=True
    ).stdout


def new_episode():
    return episode_of(pool, script=scripted.saying(thinking("Hm.", f"Well.\n{CALL}"), **SCRIPT))


model = scripted.save_model(folder / "model")
with LocalEngine(model, dtype="float32", **scripted.OPTIONS) as engine, EnginePool(engine) as pool:
    url = pool.serve()
    names, episodes, got = ("responses", "anthropic", "agents", "agents on chat"), {}, {}
    for age, python in {"older": BIN / "python", "newer": sys.executable}.items():
        own = {name + how: new_episode() for name in names for how in ("", ", streamed")}
        keys = json.dumps({name: episode.api_key for name, episode in own.items()})
        for name, answer in json.loads(run(python, HERE / "speak.py", url, keys)).items():
            episodes[f"{age} {name}"], got[f"{age} {name}"] = own[name], answer
    episodes["verifiers"] = episode = new_episode()
    flags = [
        "--model",
        model,
        "--client.type",
        "train",
        "--client.base-url",
        url,
        "--client.api-key-var",
        "KEY",
    ]
    flags += [
        "--client.renderer.name",
        "qwen3",
        "--env.agent.runtime.type",
        "subprocess",
        "--no-push",
        "--no-rich",
    ]
    run(BIN / "vf-eval", "lookup_env", "--env.agent.harness.id", "lookup_env", *flags, KEY=episode.api_key)
    [trace] = folder.glob("outputs/*/traces.jsonl")
    got["verifiers"] = json.loads(trace.read_text())
    print(
        json.dumps({name: {"got": got[name], "rows": texts(episode)} for name, episode in episodes.items()})
    )
