"""Runs every GPU test and benchmark that needs no vLLM, offline, and prints a table for docs/support.md.

    python benchmarks/first_gpu.py --gather    # anywhere, with a package index: fills .wheels
    python benchmarks/first_gpu.py             # on the GPU's machine, with that folder

That machine needs Python 3.12, torch, transformers, PEFT and pytest. Nothing is installed on it. Without a GPU the same
runs on a simulated one, and the table says so.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
WHEELS = [
    "torchrl==0.15.0",
    "tensordict==0.15.7",
    "pyvers<0.3",
    "hoptorch",
    "cloudpickle",
    "xxhash",
    "zstandard",
    "pytest-timeout",
]
WITH_THEIR_DEPENDENCIES = ["aiohttp", "msgspec", "pydantic"]
TESTS = {
    "test/wire/test_wire.py": "streams, checksums and NCCL",
    "test/gpu/test_copies.py": "pinning, snapshots, a worker's slices and IPC",
    "test/worker/test_imprint.py": "a worker's checksum of its weights",
    "test/worker/test_patch.py": "finding and scattering a patch",
    "test/gpu/test_trainer.py": "the trainer's step; capture of full, LoRA and sharded weights",
    "test/objectives/test_actor.py": "the actor's gradient",
    "test/gpu/test_audit.py": "the audit's scoring",
    "test/gpu/test_replay.py": "rows for the replay buffer",
}
BENCHMARKS = ["wire", "gpu_pause", "gpu_step"]
ON_A_GPU = """
import runpy, sys
from simulated_gpu.plugin import gpus

with gpus():
    runpy.run_module(sys.argv[1], run_name="__main__")
"""
SECONDS = 900


def gather(folder, more):
    platforms = [f"--platform=manylinux{tag}_{platform.machine()}" for tag in ("_2_28", "_2_17", "2014")]
    options = ["--quiet", "--only-binary=:all:", "--python-version=3.12", *platforms]
    for wanted in (["--no-deps", *WHEELS, *more], WITH_THEIR_DEPENDENCIES):
        command = [sys.executable, "-m", "pip", "download", *options, "-d", folder, *wanted]
        subprocess.run(command, check=True, timeout=SECONDS)
    print(
        f"{folder} has {sum(wheel.stat().st_size for wheel in folder.glob('*.whl')) / 1e6:.1f} MB of wheels."
    )


def python(arguments, env, **options):
    """None if it ran out of time."""
    try:
        return subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=env, text=True, timeout=SECONDS, **options
        )
    except subprocess.TimeoutExpired:
        return None


def test_rows(env, scratch, verb):
    """Each has its title, its result, and whether that is good. A process for each file, since CUDA's errors last."""
    for file, title in TESTS.items():
        report = scratch / f"{Path(file).stem}.xml"
        options = [
            "-q",
            "--noconftest",
            "-p",
            "no:cacheprovider",
            "-W",
            "ignore",
            "-m",
            "gpu",
            f"--junitxml={report}",
        ]
        done = python(
            ["-m", "pytest", *options, f"--basetemp={scratch / 'tests'}", file], env, stdout=sys.stderr
        )
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        failed = [
            c.get("name") for c in cases if c.find("failure") is not None or c.find("error") is not None
        ]
        skipped = [skip.get("message") for case in cases for skip in case.iter("skipped")]
        is_good = done is not None and done.returncode == 0
        result = f"{verb if is_good else 'FAILED'}: {len(cases) - len(failed) - len(skipped)} passed"
        result += "".join(f"; `{name}` failed" for name in failed)
        result += "".join(f"; {skipped.count(why)} skipped ({why})" for why in sorted(set(skipped)))
        yield title, result, is_good


def benchmark_rows(env, is_real):
    for name in BENCHMARKS:
        done = python(["-c", ON_A_GPU, name], env, stdout=subprocess.PIPE)
        if done is None or done.returncode:
            yield f"`benchmarks/{name}.py`", "FAILED", False
            continue
        figures = json.loads(done.stdout.splitlines()[-1])
        shown = ", ".join(
            f"{key.replace('_', ' ')} {value}" for key, value in figures.items() if key != "device"
        )
        yield (
            f"`benchmarks/{name}.py`",
            shown if is_real else "simulated: it ends, and its times say nothing",
            True,
        )


def run(folder):
    if not (wheels := sorted(folder.glob("*.whl"))):
        sys.exit(
            f"{folder} has no wheels. Fill it with --gather on a machine that has a package index, and bring it here."
        )
    import torch

    began, is_real = time.monotonic(), torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site := Path(scratch, "site"))
        path = os.pathsep.join(map(str, (ROOT, ROOT / "test", ROOT / "benchmarks", site)))
        env = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        env |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
        rows = [
            *test_rows(env, Path(scratch), "run" if is_real else "simulated"),
            *benchmark_rows(env, is_real),
        ]
    hardware = (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if is_real else "a simulated GPU"
    )
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft")
    )
    print(f"\nPython {platform.python_version()}, {versions}; {time.monotonic() - began:.0f} s.\n")
    print(f"| | {hardware} |\n|---|---|", *(f"| {title} | {result} |" for title, result, _ in rows), sep="\n")
    return not all(is_good for *_, is_good in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--gather", nargs="*", metavar="PACKAGE", help="also these, if that machine lacks any"
    )
    parser.add_argument("--wheels", type=Path, default=ROOT / ".wheels", help="the folder")
    given = parser.parse_args()
    sys.exit(run(given.wheels) if given.gather is None else gather(given.wheels, given.gather))
