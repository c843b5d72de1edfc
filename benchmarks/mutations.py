"""Can the tests on the simulated GPU fail? Takes out each of the package's stream waits and device moves in turn.

usage: mutations.py [--list] [--jobs N] [FILE[:LINE] ...]

It works on a copy, prints the test that noticed each removal, and exits with 1 if
one went unnoticed.
"""

import argparse
import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1")
sys.path.append(str(ROOT / "test"))
import warm  # noqa: E402

WAITS = {"synchronize", "wait_stream", "wait_event", "set_stream", "set_device", "pin"}
COPIES, TRAINER, ENGINES, REPLAY = (
    f"test/gpu/test_{name}.py" for name in ("copies", "trainer", "engines", "replay")
)
# The tests for each folder. Those that are likeliest to notice come first.
TESTS = {
    "wire": [COPIES, "test/wire/test_wire.py", ENGINES],
    "worker": [ENGINES, COPIES, "test/wire/test_wire.py"],
    "auditing": ["test/gpu/test_audit.py"],
    "net": [REPLAY, TRAINER],
    "replay": [REPLAY],
    "objectives": [TRAINER],
    "recipes": [TRAINER, ENGINES],
    "trainer": [TRAINER, ENGINES],
}


class Site(NamedTuple):
    file: Path
    call: ast.Call
    replacement: str

    def __str__(self):
        return f"{self.file}:{self.call.lineno}  {ast.unparse(self.call)[-70:]}"


def replacement_for(call):
    """What is left of a call without its wait or its move. None if it has neither."""
    name, receiver = call.func.attr, f"({ast.unparse(call.func.value)})"
    if name in WAITS:
        return "None"
    if name in ("cpu", "cuda") or (
        name == "to" and call.args and re.search("device|cpu|^weight$", ast.unparse(call.args[0]))
    ):
        return f"{receiver}.clone()" if any(word.arg == "copy" for word in call.keywords) else receiver
    return None


def sites():
    for path in sorted((ROOT / "torchrl_vllm").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            if is_method and (replacement := replacement_for(node)) and "space" not in ast.unparse(node.func):
                yield Site(path.relative_to(ROOT / "torchrl_vllm"), node, replacement)


def without(site, source):
    lines, call = source.splitlines(keepends=True), site.call
    before = b"".join(lines[: call.lineno - 1]) + lines[call.lineno - 1][: call.col_offset]
    after = lines[call.end_lineno - 1][call.end_col_offset :] + b"".join(lines[call.end_lineno :])
    return before + site.replacement.encode() + after


def tests_of(site):
    return TESTS.get(site.file.parts[0], [ENGINES])


def first_failure(tests, site=None):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("test", "benchmarks"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        # Every process of the tests has that folder on its path.
        package = shutil.copytree(ROOT / "torchrl_vllm", Path(folder, "test", "torchrl_vllm"))
        if site:
            (package / site.file).write_bytes(without(site, (package / site.file).read_bytes()))
        command = [sys.executable, "-P", "-m", "pytest", "-xq", "--tb=no", "--timeout=120", *tests]
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(Path(folder, name)) for name in ("test", "benchmarks")),
        }
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    found = re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.MULTILINE)
    if done.returncode < 0:
        return "a crash"
    assert found or done.returncode == 0, done.stdout + done.stderr
    return found and found[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    chosen = [site for site in sites() if not options.only or str(site).startswith(tuple(options.only))]
    if options.list:
        return print(*chosen, sep="\n")
    warm.install()
    if failure := first_failure(sorted({file for site in chosen for file in tests_of(site)})):
        sys.exit(f"{failure} fails with nothing taken out.")
    missed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for site, test in zip(chosen, pool.map(first_failure, map(tests_of, chosen), chosen), strict=True):
            print(f"{site}\n    {test or 'UNNOTICED'}", flush=True)
            missed += test is None
    print(f"{len(chosen) - missed} of {len(chosen)} were noticed.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
