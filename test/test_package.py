"""The public API, light imports, and installation outside the checkout."""

import inspect
import os
import shutil
import subprocess
import zipfile

import pytest
from helpers import ROOT, run_python
from warm import COLD

import torchrl_vllm

ENGINE = "close generate score sleep stats version wake_up log_path"
# For each name: its constructor's parameters, and its public members. Add to these; never take away.
API = {
    "Completion": (
        "text token_ids logprobs version token_versions finish_reason prompt_token_ids prompt_logprobs "
        "top_logprobs top_prompt_logprobs cached_tokens routed_experts engine context_age",
        "",
    ),
    "Engine": ("", ENGINE),
    "EnginePool": (
        "engines tokenizer tool_parser timeout max_episodes episode_expiry",
        "agenerate close episode generate serve stats submit tokenizer",
    ),
    "Episode": ("", "base_url chat close finish"),
    "EpisodeCollector": (
        "engines agent rows env group_size concurrency episode_timeout max_staleness max_turns sampling "
        "weight_updater replay_buffer prompt reward failure_reward advantage",
        "groups pool shutdown start stats update_policy_weights_",
    ),
    "Group": ("number row episodes failures", "rows weight_version"),
    "Outcome": ("", "advantage completion error finish_reason reward token_ids"),
    "HTTPEngine": ("url api_key timeout", ENGINE),
    "LocalEngine": ("model tensor_parallel_size env host timeout startup_timeout options", ENGINE),
    "RayEngine": (
        "model tensor_parallel_size address num_cpus num_gpus timeout startup_timeout options",
        ENGINE,
    ),
    "ParameterServer": (
        "engines store follow dtype keep_versions namespace host transport in_flight cache max_context_age timeout",
        "close publish pull subscribe version weights",
    ),
    "RemoteReplayBuffer": (
        "address batch_size prefetch shard transform direct timeout",
        "acknowledge add close empty extend generations_of rewind sample stats take update_if_present update_priority",
    ),
    "ReplayBufferNode": (
        "capacity scratch_dir ragged alpha beta version_key group_key group_size length_key "
        "samples_per_insert min_size tolerance drop_oldest timeout buffer_kwargs",
        "close dumps extend flush loads on_ray sample serve serve_rpc stats",
    ),
    "SyncReport": ("version seconds stall_seconds bytes_sent failed bytes_relayed phases changed_share", ""),
    "TokenActor": ("model temperature", "device get_dist"),
    "AuditReport": ("", "plot"),
    "audit": ("rows store version trainer temperature precision sample model device", ""),
    "micro_batches": ("rows actor max_tokens max_rows group", ""),
    "vLLMPolicy": (
        "engines generate_kwargs return_token_versions timeout retokenize kwargs",
        "get_new_version",
    ),
    "vLLMRemoteWeightUpdater": (
        "engines model master_address master_port transport staging delta lora in_flight cache max_context_age "
        "min_engines first_version bucket_bytes timeout bind_address port_range",
        "add_engine as_scheme close engines last_report push_weights remove_engine verify",
    ),
    **dict.fromkeys(
        [
            "ConfigError",
            "EngineError",
            "EpisodeError",
            "ReplayError",
            "StoreError",
            "SyncError",
            "WeightsError",
        ],
        ("", ""),
    ),
}


def test_the_public_api_is_pinned():
    assert sorted(torchrl_vllm.__all__) == sorted(API)
    for name, (parameters, members) in API.items():
        kind = getattr(torchrl_vllm, name)
        # ray.remote adds a parameter of its own to the signature of a class that it has seen.
        signature = inspect.signature(kind.__init__ if inspect.isclass(kind) else kind)
        found = [p for p in signature.parameters if p != "self" and not p.startswith("_ray")]
        assert not parameters or found == parameters.split()
        assert set(members.split()) <= set(dir(kind))


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, torchrl_vllm; print({'torch', 'vllm', 'ray', 'transformers'} & set(sys.modules))"
    assert run_python("-c", script, env=COLD).stdout == "set()\n"


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["vllm", "ray", "transformers", "peft", "deepspeed", "accelerate", "optuna"]))
import tensordict, torch, torchrl.collectors, torchrl_vllm as t

sys.modules["torch.distributed.rpc"] = None  # As in a torch that has dropped it.
for name in t.__all__:
    getattr(t, name)

with t.ReplayBufferNode(4) as node:
    print(t.RemoteReplayBuffer(node.serve()).extend(tensordict.TensorDict(x=torch.ones(2), batch_size=[2])))
for make in (t.LocalEngine, t.RayEngine):
    try:
        make("any")
    except ImportError as error:
        print(error)
"""


def test_replay_needs_no_extra_and_a_missing_one_is_named():
    said = run_python("-c", WITHOUT_EXTRAS, env=COLD).stdout
    assert "tensor([0, 1])" in said and "pip install '.[vllm]'" in said and "pip install '.[ray]'" in said


@pytest.mark.slow
def test_a_wheel_an_sdist_and_a_git_url_install_and_run_the_readmes_example(tmp_path, tied):
    source, git = tmp_path / "source", ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "docs", "build"),
    )
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
        subprocess.run([*git, *step], cwd=source, check=True)
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    wheel, sdist = next(tmp_path.glob("*.whl")), next(tmp_path.glob("*.tar.gz"))
    assert {"py.typed", "LICENSE"} <= {name.rpartition("/")[2] for name in zipfile.ZipFile(wheel).namelist()}
    installed = []
    for index, package in enumerate([wheel, sdist, f"git+{source.as_uri()}"]):
        target = tmp_path / f"site{index}"
        run_python(
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            "--target",
            target,
            package,
        )
        installed.append({p.relative_to(target): p.read_bytes() for p in target.glob("torchrl_vllm/**/*.py")})
        installed[-1]["entry points"] = next(target.glob("*.dist-info/entry_points.txt")).read_bytes()
    assert installed[0] == installed[1] == installed[2]  # So one run stands for all three.
    options = {
        "env": {"PYTHONPATH": os.pathsep.join([str(target), str(ROOT / "test")]), **COLD},
        "cwd": tmp_path,
    }
    where = run_python("-c", "import torchrl_vllm; print(torchrl_vllm.__file__)", **options).stdout
    assert where.startswith(str(target))
    assert "rollout" in run_python(target / "bin" / "torchrl-vllm", "train", "--help", **options).stdout
    example = shutil.copy(ROOT / "examples" / "quickstart.py", tmp_path)
    assert "SyncReport(version=1," in run_python(example, tied, **options).stdout
