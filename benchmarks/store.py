"""What a store of versions costs: its bytes, a follower's delay behind a shaped link, and what a new follower reads.

    python benchmarks/store.py [CASE ...]

Prints one JSON line for each case; times are medians, in seconds. It runs in a network namespace of its own. The
changes are those of real AdamW steps on float32 weights, stored in bfloat16. S3 is moto, on the same cores.
"""

import argparse
import contextlib
import http.server
import itertools
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import hosts

if __name__ == "__main__":
    hosts.enter()

from weight_sync import MODEL, assert_serves, load, say, seconds, size_of

# isort: split
import psutil
import roles
import s3_mock
import store_parts
import torch
from sparse_sync import AS_ON_A_GPU, changed, two_versions

from torchrl_vllm import ParameterServer, StoreError
from torchrl_vllm.store.objects import Objects
from torchrl_vllm.store.reader import StoreReader
from torchrl_vllm.wire.checksum import checksum

TEXT = "".join(path.read_text() for path in sorted(Path(__file__).parent.parent.glob("docs/*.md")))


def rounded(model):
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def training(model, tokenizer, count):
    """Yields before the first step and after each, the share that changed. The learning rate keeps that near 1.5%."""
    optimizer = torch.optim.AdamW(model.parameters(), 7e-6, fused=True)
    batches, old = itertools.cycle(torch.tensor(tokenizer.encode(TEXT)).split(64)[:-1]), rounded(model)
    for step in range(-20, count + 1):  # The first find that rate.
        batch = next(batches)[None]
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        share = changed(old, old := rounded(model)) / model.num_parameters()
        optimizer.param_groups[0]["lr"] *= (0.015 / share) ** 0.7
        if step >= 0:
            yield share


def digest(tensors):
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def size():
    from transformers import AutoTokenizer

    model, shares, digests, times = load(), [], [], {"with": [], "without": []}
    with tempfile.TemporaryDirectory() as folder:
        with (
            ParameterServer(store=folder, dtype="bfloat16") as storing,
            ParameterServer(dtype="bfloat16") as plain,
        ):
            for share in training(model, AutoTokenizer.from_pretrained(MODEL), 100):
                shares.append(share)
                digests.append(digest(rounded(model)))
                for name, server in (("without", plain), ("with", storing)):
                    times[name].append(seconds(lambda server=server: server.publish(model)))
        reader, held = StoreReader(folder), None
        for number, expected in enumerate(digests, 1):
            assert digest((held := reader.rebuild(number, held)).tensors()) == expected
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
        slowest = max(range(1, 102), key=lambda number: reader.chain(number).bytes_to_read)
        say(
            "100 steps of SmolLM2-135M, in a folder",
            least_changed=min(shares),
            most_changed=max(shares),
            models=stored / (size_of(model) / 2),
            publish=statistics.median(times["with"]),
            publish_without_a_store=statistics.median(times["without"]),
            rebuild_a_whole_version=seconds(lambda: reader.rebuild(1)),
            rebuild_the_longest_chain=seconds(lambda: reader.rebuild(slowest)),
        )


def bare_download(host, size):
    """Of so many bytes, from a server that does nothing else."""

    class Sender(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + bytes(size))

    with http.server.HTTPServer((hosts.Cluster.address, 0), Sender) as server:
        threading.Thread(target=server.handle_request).start()
        time.sleep(0.5)  # The link's bucket fills, as it does between two versions.
        return host.call("download", f"http://{hosts.Cluster.address}:{server.server_port}").result()


def follower():
    """The poll ends when the follower has the newest manifest. The commit is that from a server without a store."""
    versions, url, moments = two_versions(), f"s3://{s3_mock.BUCKET}/run", {}
    with hosts.Cluster() as cluster, s3_mock.S3(cluster.address) as s3, tempfile.NamedTemporaryFile() as file:
        os.environ.update(environment := s3_mock.environment(s3.endpoint))
        torch.save(versions, file.name)
        host, turns = cluster.host(), itertools.cycle(versions)
        options = {"dtype": "bfloat16", "kv_cache_memory_bytes": 128 << 20, **AS_ON_A_GPU}
        engine, commits = host.call("follow", MODEL, url, environment, file.name, **options).result()
        commit = statistics.median(commits)

        def note(method, path):
            if path.endswith(f"/{moments.get('version', 0):012d}.json") and (
                method == "PUT" or "PUT" in moments
            ):
                moments[method] = time.time()

        with ParameterServer(store=url) as writer:
            writer._floor = 12  # The engine has had those.
            for _ in range(2):
                host.call("has_version", version := writer.publish(next(turns))).result()
            s3.after = note
            for rate in ("20mbit", "100mbit", "300mbit", "1000mbit"):
                host.shape(rate)
                found = {"poll": [], "after_poll": [], "wire": []}
                for _ in range(8):
                    moments.clear()
                    moments["version"] = version + 1
                    done = host.call("has_version", version := writer.publish(next(turns))).result()
                    found["poll"].append(moments["GET"] - moments["PUT"])
                    found["after_poll"].append(done - moments["GET"])
                    found["wire"].append(
                        bare_download(host, size := StoreReader(url).record(version).bytes_to_read(False))
                    )
                host.shape(None)
                times = {name: statistics.median(values) for name, values in found.items()}
                ratio = (times["after_poll"] - commit) / times["wire"]
                say(
                    f"a follower that is up to date, at {rate}",
                    bytes=size,
                    **times,
                    commit=commit,
                    over_wire=ratio,
                )
        (model := load(torch.bfloat16)).load_state_dict(versions[1], strict=False)
        assert_serves(engine, model, 0.25)


def newcomer():
    """Every step is read from the folder. The shortest chain and the longest are also followed over S3."""
    with tempfile.TemporaryDirectory() as folder, s3_mock.S3() as s3:
        os.environ.update(s3_mock.environment(s3.endpoint))
        model, digests = roles.helpers.load(roles.helpers.save_tiny(f"{folder}/model")), []
        with ParameterServer(store=(store := Path(folder, "store")), dtype="bfloat16") as server:
            for _ in training(model, roles.helpers.tokenizer(), 999):
                digests.append(digest(rounded(model)))
                server.publish(model)
        reader, sizes, model_bytes = StoreReader(store), {}, size_of(model) / 2
        read, counted = reader.objects.read, []
        reader.objects.read = lambda *arguments: counted.append(len(data := read(*arguments))) or data
        for number, expected in enumerate(digests, 1):
            counted.clear()
            assert digest(reader.rebuild(number).tensors()) == expected
            sizes[number] = sum(counted) / model_bytes
        say(
            "a new reader at each of 1,000 steps of a tiny model",
            model_bytes=model_bytes,
            most_models=max(sizes.values()),
        )
        for step in (2, max(sizes, key=lambda number: (round(sizes[number], 2), number))):
            objects = Objects(f"s3://{s3_mock.BUCKET}/{step}", 60)
            for path in (*store.glob("versions/*/*"), *store.glob("parts/*/*")):
                if int((path.name if path.suffix else path.parent.name)[:12]) <= step:
                    objects.write(str(path.relative_to(store)), path.read_bytes())
            before = s3.sent
            with ParameterServer(follow=objects.url) as server:
                sent = s3.sent - before
                [process] = (c for c in psutil.Process().children() if "run_server" in " ".join(c.cmdline()))
                assert digest(server.weights()) == digests[step - 1]
                peak = next(
                    line
                    for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
                    if "VmHWM" in line
                )
                steps = len(reader.chain(step).steps)
                say(
                    f"a new follower at step {step}, over S3",
                    chain=steps,
                    models=sent / model_bytes,
                    peak_mb=int(peak.split()[1]) / 1024,
                )


def kills():
    """A writer's or a follower's process is killed at a random moment, while retention removes old versions."""
    every, rng = list(store_parts.steps(400, share=0.2, values=300_000)), random.Random(0)

    def kill(server):
        os.kill(store_parts.pid_of(server), signal.SIGKILL)
        with contextlib.suppress(StoreError):
            server.close()

    with tempfile.TemporaryDirectory() as folder, s3_mock.S3() as s3:
        os.environ.update(s3_mock.environment(s3.endpoint))
        for url in (folder, f"s3://{s3_mock.BUCKET}/kills"):
            reader, following, checked = StoreReader(url), ParameterServer(follow=url), 0
            for turn in range(20):
                writer = ParameterServer(store=url, keep_versions=2)
                for tensors in every[writer.version :][: rng.randint(3, 15)]:
                    writer.publish(tensors)
                time.sleep(rng.random() * 0.03)
                kill(writer)
                if turn % 4 == 3:
                    kill(following)
                    following = ParameterServer(follow=url)
                for number in reader.newest_first():
                    assert store_parts.same(reader.rebuild(number).tensors(), every[number - 1])
                    checked += 1
                assert store_parts.same(following.weights(), every[reader.newest() - 1])
            following.close()
            say(
                f"20 kills of a writer and 5 of a follower, at {url}",
                versions=reader.newest(),
                found_whole=checked,
            )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (size, follower, newcomer, kills)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    for chosen in parser.parse_args().cases or cases:
        cases[chosen]()
