"""torchrl-vllm train | audit | export | follow | sweep | check | replay"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import __version__
from .disk import DiskFullError, explaining_full_disk
from .errors import ConfigError, EngineError, EpisodeError, ReplayError, SyncError, WeightsError

_USAGE = """\
usage: torchrl-vllm COMMAND [--help]

  train    train a model with GRPO
  audit    explain the gap between a run's trainer and its engines
  export   turn a checkpoint, or a version in a store, into a folder for from_pretrained
  follow   keep running vLLM servers on a store's newest version
  sweep    search hyperparameters on Ray
  check    test weight sync for a model on this hardware, or on a running server
  replay   serve a replay buffer, or show one's statistics"""
_MODEL_HELP = "a model whose configuration and tokenizer to use; by default those of the published one"


def _train(arguments: list[str]) -> int:
    from .recipes import config

    if {"-h", "--help"} & set(arguments):
        print(f"usage: torchrl-vllm train [config.yaml] [--dotted.key value ...]\n\n{config.describe()}")
        return 0
    settings = config.parse_arguments(arguments)
    from .recipes.task import Task

    with contextlib.ExitStack() as stack:
        # Mistakes show before the slow imports. Of several ranks, only the first reads the task, later.
        task = stack.enter_context(Task(settings)) if os.environ.get("WORLD_SIZE", "1") == "1" else None
        from .recipes.grpo import train

        train(settings, task=task)
    return 0


def _export(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "torchrl-vllm export", description="Turn a checkpoint, or a version in a store, into a model."
    )
    parser.add_argument("source", help="a checkpoint-N folder, a run's output_dir for its last, or a store")
    parser.add_argument("target", type=Path, help="a new folder for from_pretrained, with LoRA merged")
    parser.add_argument("--version", type=int, help="of a store; by default its newest")
    parser.add_argument("--model", help=_MODEL_HELP)
    options = parser.parse_args(arguments)
    source = Path(options.source)
    is_store = "://" in options.source or (
        (source / "versions").is_dir() and not (source / "checkpoint.json").exists()
    )
    with explaining_full_disk(options.target):
        if is_store or options.version is not None or options.model:
            from .store.export import export as export_version

            export_version(options.source, options.version, options.target, options.model)
        else:
            from .recipes.export import export

            export(source, options.target)
    return 0


def _follow(arguments: list[str]) -> int:
    def in_flight(text: str) -> str | float:
        return text if text in ("wait", "abort", "keep") else float(text)

    parser = argparse.ArgumentParser(
        "torchrl-vllm follow",
        description="Keep running vLLM servers on a store's newest version, until Ctrl-C.",
    )
    parser.add_argument("store", help="a folder, or a URL such as s3://bucket/run")
    parser.add_argument("urls", nargs="+", metavar="url", help="of a vllm serve")
    parser.add_argument("--api_key", "--api-key", help="the servers'; by default VLLM_API_KEY")
    parser.add_argument(
        "--in_flight",
        "--in-flight",
        type=in_flight,
        default="wait",
        help="for running requests: wait, abort, keep, or seconds to wait",
    )
    parser.add_argument("--cache", default="drop", choices=["drop", "keep"])
    parser.add_argument("--timeout", type=float, default=120.0, help="seconds, for an engine or the store")
    options = parser.parse_args(arguments)
    from .follow import run

    with contextlib.suppress(KeyboardInterrupt):
        run(**vars(options))
    return 0


def _audit(arguments: list[str]) -> int:
    from .protocol.engine import PRECISIONS

    parser = argparse.ArgumentParser(
        "torchrl-vllm audit", description="Why do the trainer's log-probabilities differ from the engines'?"
    )
    parser.add_argument("run", type=Path, help="the output_dir of a run that has a store")
    parser.add_argument("--store", help="where that is now, if it has moved")
    parser.add_argument(
        "--step", type=int, nargs="+", dest="steps", help="by default four, from first to last"
    )
    parser.add_argument("--precision", choices=PRECISIONS, help="the engines'; by default as the store says")
    parser.add_argument("--model", help=_MODEL_HELP)
    parser.add_argument("--device", help="such as cuda:1; by default a GPU if there is one")
    parser.add_argument("--plot", type=Path, help="by default a new audit.png in the run's folder")
    options = parser.parse_args(arguments)
    from .recipes.audited import run

    return run(**vars(options))


def _sweep(arguments: list[str]) -> int:
    from .sweep.command import run

    return run(arguments)


def _check(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "torchrl-vllm check", description="Is weight sync right here, and what does it cost?"
    )
    parser.add_argument("model", help="a model's name or folder")
    parser.add_argument("--tp", type=int, default=1, help="the tensor-parallel size of the engine to start")
    parser.add_argument("--url", help="check this running server instead; it gets its own weights back")
    parser.add_argument("--api_key", "--api-key", help="the server's; by default VLLM_API_KEY")
    parser.add_argument("--transport", default="auto", choices=["auto", "shm", "tcp", "gloo", "nccl", "ipc"])
    parser.add_argument("--device", help="the trainer's, such as cuda:1; by default a GPU if there is one")
    options = parser.parse_args(arguments)
    from .check import run

    return run(**vars(options))


def _replay(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("torchrl-vllm replay")
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="run a node until Ctrl-C; prints its address")
    serve.add_argument("--capacity", type=int, help="rows; by default that of an existing scratch_dir")
    serve.add_argument(
        "--scratch_dir",
        "--scratch-dir",
        help="where the rows live, and these options; by default a temporary folder",
    )
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=0)
    serve.add_argument("--alpha", type=float, help="sample by priority, with this exponent")
    serve.add_argument("--samples_per_insert", "--samples-per-insert", type=float)
    serve.add_argument(
        "--consume_after_n_samples", "--consume-after-n-samples", type=int, help="1 hands each row out once"
    )
    serve.add_argument(
        "--drop_oldest",
        "--drop-oldest",
        action=argparse.BooleanOptionalAction,
        help="when a consuming node is full, overwrite its oldest unread rows; by default writers wait",
    )
    serve.add_argument("--group_key", "--group-key", help="hand out whole groups of rows, by this key")
    serve.add_argument("--group_size", "--group-size", type=int, help="the number of rows in a group")
    commands.add_parser("stats", help="print a node's counters as JSON").add_argument("address")
    options = vars(parser.parse_args(arguments))
    from . import RemoteReplayBuffer, ReplayBufferNode
    from .replay.storage.directory import stored_capacity

    try:
        if options.pop("command") == "stats":
            print(json.dumps(RemoteReplayBuffer(options["address"], timeout=5).stats()))
            return 0
        host, port = options.pop("host"), options.pop("port")
        capacity = options.pop("capacity") or (
            options["scratch_dir"] and stored_capacity(options["scratch_dir"])
        )
        if not capacity:
            raise ConfigError("A new buffer needs --capacity.")
        with ReplayBufferNode(capacity, **options) as node:
            print(node.serve(host, port), flush=True)
            while True:
                time.sleep(3600)
    except KeyboardInterrupt:
        return 0
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(str(error)) from None


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    commands = {"train": _train, "audit": _audit, "export": _export, "follow": _follow}
    commands |= {"sweep": _sweep, "check": _check, "replay": _replay}
    if command not in commands:
        print(__version__ if command == "--version" else _USAGE)
        return 0 if command in ("-h", "--help", "--version") else 2
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")  # Before torch loads; see engine_defaults.
    if command == "train":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Page faults are much of a CPU step otherwise.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A completion may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    logging.getLogger("torchrl_vllm").handlers = [handler]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return commands[command](arguments)
    except KeyboardInterrupt:
        resumes = " Run the same command to resume." if command in ("train", "sweep") else ""
        print(f"Interrupted.{resumes}", file=sys.stderr)
        return 130
    except (
        ConfigError,
        DiskFullError,
        EngineError,
        EpisodeError,
        ReplayError,
        SyncError,
        WeightsError,
        ImportError,
    ) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
