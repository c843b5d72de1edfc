"""What is written can be read, whatever befalls its writer; and what is damaged is named."""

import itertools
import json
import os
import shutil
import tarfile
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import killed_at_step
from store_parts import fill, same, steps, writing

from torchrl_vllm import ConfigError, StoreError
from torchrl_vllm.errors import NoRoomError
from torchrl_vllm.store import claim, records
from torchrl_vllm.store.objects import Objects, location
from torchrl_vllm.store.reader import StoreReader
from torchrl_vllm.wire.checksum import checksum_of_parts


def holds(url, versions):
    reader = StoreReader(url)
    assert sorted(reader.newest_first()) == sorted(versions)
    return all(same(reader.rebuild(number).tensors(), tensors) for number, tensors in versions.items())


def files_of(folder):
    return sorted(
        path for path in Path(folder).rglob("*") if path.is_file() and path.parent.name != "writers"
    )


def counting_reads(reader):
    sizes, read = [], reader.objects.read
    reader.objects.read = lambda *arguments: (data := read(*arguments), sizes.append(len(data or b"")))[0]
    return sizes


def test_each_version_comes_back_bit_for_bit_across_restarts_leaps_and_new_shapes(url):
    sparse, dense, other = list(steps(5)), list(steps(2, share=0.9, seed=1)), list(steps(2, values=300))
    versions = fill(url, sparse[:3])
    with writing(url) as write:
        for number, tensors in zip((4, 99, 100, 101, 350, 351), sparse[3:] + dense + other, strict=True):
            write(versions.setdefault(number, tensors), number)
    assert holds(url, versions)
    reader, held = StoreReader(url), None
    assert [number for number in versions if not reader.record(number).delta] == [1, 100, 101, 350]
    for number, tensors in versions.items():
        assert same((held := reader.rebuild(number, held)).tensors(), tensors)
    with pytest.raises(StoreError, match=r"no version 5 .* It has 9, from 1 to 351"):
        reader.rebuild(5)


def test_a_model_of_several_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "CHUNKS_IN_PART", 2)
    versions = fill(tmp_path, steps(3, values=2_700_000))
    assert holds(tmp_path, versions) and len(StoreReader(tmp_path).record(3).delta) == 3


def test_a_new_reader_reads_under_two_models_and_one_that_keeps_up_only_deltas(tmp_path):
    versions = fill(tmp_path, steps(150))
    reader, held, model_bytes = StoreReader(tmp_path), None, 200_000
    sizes, wholes = counting_reads(reader), [n for n in versions if reader.record(n).whole]
    assert 2 <= len(wholes) <= 4 and sum(path.stat().st_size for path in files_of(tmp_path)) < 6 * model_bytes
    for number in (*wholes, *(whole - 1 for whole in wholes[1:]), 150):
        sizes.clear()
        assert same(reader.rebuild(number).tensors(), versions[number]) and sum(sizes) < 2 * model_bytes
    for number in range(1, 151, 3):
        sizes.clear()
        assert same((held := reader.rebuild(number, held)).tensors(), versions[number])
        assert number == 1 or sum(sizes) < 0.07 * model_bytes


@pytest.mark.parametrize("harm", ["a bit", "cut", "emptied", "longer", "missing", "another's"])
def test_an_object_that_is_harmed_is_named_and_spoils_only_what_needs_it(tmp_path, harm):
    versions = fill(store := tmp_path / "store", steps(3))
    fill(other := tmp_path / "other", steps(3, seed=1))
    for path, foreign in zip(files_of(store), files_of(other), strict=True):
        data, number = path.read_bytes(), int(path.stem if path.suffix else path.parent.name[:12])
        flipped = bytes([*data[:-40], data[-40] ^ 1, *data[-39:]])
        harmed = {"a bit": flipped, "cut": data[:-1], "emptied": b"", "longer": data + b"0"}
        path.unlink()
        if harm != "missing":
            path.write_bytes(harmed.get(harm, foreign.read_bytes()))
        reader = StoreReader(store)
        if (number, path.suffix, harm) not in ((3, ".json", "missing"), (3, ".json", "another's")):
            with pytest.raises(StoreError, match=r"is (damaged|missing)") as caught:
                reader.rebuild(3)
            assert str(path) in str(caught.value)
        assert all(same(reader.rebuild(n).tensors(), versions[n]) for n in range(1, number))
        path.write_bytes(data)


def test_a_reader_gets_around_a_damaged_delta_by_a_later_whole_version(tmp_path):
    versions = fill(tmp_path, steps(12, share=0.3, values=20_000))
    reader = StoreReader(tmp_path)
    whole = next(record for record in map(reader.record, range(2, 13)) if record.whole)
    held = reader.rebuild(whole.name.version - 1)
    (tmp_path / whole.name.part("delta", 0)).write_bytes(b"?")
    assert same(reader.rebuild(whole.name.version, held).tensors(), versions[whole.name.version])


def test_a_folder_that_is_away_is_waited_for_and_one_that_was_emptied_gets_a_whole_version(tmp_path):
    first, second, third = steps(3)
    with writing(store := tmp_path / "store") as write:
        write(first)
        threading.Timer(0.5, store.rename(tmp_path / "away").rename, [store]).start()
        write(second)
        assert holds(store, {1: first, 2: second}) and not StoreReader(store).record(2).whole
        shutil.rmtree(store / "versions")
        write(third)
    assert holds(store, {3: third})


def test_a_writer_leaves_the_parts_alone_of_versions_whose_manifests_have_yet_to_be_copied(tmp_path):
    versions = fill(tmp_path, steps(3))
    (tmp_path / "versions").rename(tmp_path / "elsewhere")
    fill(tmp_path, [])
    (tmp_path / "elsewhere").rename(tmp_path / "versions")
    assert holds(tmp_path, versions)


def forge(path, change):
    """With a checksum that fits."""
    record = json.loads(path.read_bytes())["record"]
    change(record)
    body = json.dumps(record).encode()
    path.write_text(
        f'{{"format": 1, "checksum": "{checksum_of_parts([memoryview(body)])}", "record": {body.decode()}}}'
    )


def terabytes(record):
    record["model"]["tensors"]["specs"] = [["a", "torch.uint8", [1 << 43]]]
    record["whole"] = [[32 * (72 + (1 << 20)), ""]] * (1 << 18)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r["model"]["tensors"]["specs"][0].__setitem__(2, [1 << 40, 1 << 40]), "not as large"),
        (lambda r: r["model"]["tensors"]["specs"][0].__setitem__(2, [-1000, -100]), "impossible"),
        (lambda r: r["model"]["tensors"]["specs"][0].__setitem__(1, "os.system"), "not a torch dtype"),
        (lambda r: r["whole"][0].__setitem__(0, 1 << 40), "damaged"),
        (lambda r: r["name"].update(token="../../../../etc/"), "damaged"),
        (lambda r: r.update(base=r["name"], whole=[]), "neither whole"),
        (lambda r: r.update(padding="x" * (64 << 20)), "64 MiB"),
        (terabytes, "GB of memory"),
    ],
)
def test_a_manifest_cannot_make_us_allocate_or_wander(tmp_path, change, message):
    fill(tmp_path, steps(1))
    forge(tmp_path / records.manifest_of(1), change)
    with pytest.raises((StoreError, NoRoomError), match=message):
        StoreReader(tmp_path).rebuild(1)


def test_a_delta_that_gives_other_weights_is_refused(tmp_path):
    fill(tmp_path, steps(2))
    reader = StoreReader(tmp_path)
    (held := reader.rebuild(1)).data[5000] ^= 1
    with pytest.raises(StoreError, match="does not give the weights that were published"):
        reader.rebuild(2, held)


def test_format_1_opens_and_goes_on_and_a_later_format_is_refused(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    base = (torch.arange(20_000) % 251 / 8).bfloat16()
    versions = {
        n: {"w": base + (torch.arange(20_000) % 97 < n), "step": torch.tensor(n)} for n in range(1, 5)
    }
    with writing(tmp_path) as write:
        write(versions[4])
    assert holds(tmp_path, versions) and StoreReader(tmp_path).record(4).origin == 1
    for path in (tmp_path / records.manifest_of(4), *tmp_path.glob("writers/*")):
        path.write_text(path.read_text().replace('"format":1', '"format":2'))
    for use in (lambda: StoreReader(tmp_path).rebuild(4), lambda: fill(tmp_path, [])):
        with pytest.raises(StoreError, match=r"has format 2; this release \w+ 1"):
            use()


def test_a_kill_at_any_step_leaves_whole_versions_and_the_next_writer_tidies_up(tmp_path):
    """The killed one writes a whole version with its delta, and then removes the earlier ones."""
    every = list(steps(14, share=0.3, values=20_000))
    fill(tmp_path / "trial", every)
    count = next(n for n in range(2, 14) if StoreReader(tmp_path / "trial").record(n).whole) - 1
    fill(tmp_path / "start", every[:count], keep=1)

    def write_next(folder):
        torch.set_num_threads(1)  # OpenMP's do not outlive a fork.
        remove, own = os.remove, os.open(folder, os.O_RDONLY)
        os.remove = lambda path: (os.fsync(own), remove(path))  # So that each is a step too.
        with writing(folder, keep=1) as write:
            write(every[count])

    for step in range(100):
        shutil.copytree(tmp_path / "start", folder := tmp_path / str(step))
        was_killed = killed_at_step(step, write_next, folder)
        listed = list(StoreReader(folder).newest_first())
        assert listed[0] in (count, count + 1) and holds(folder, {n: every[n - 1] for n in listed})
        with writing(folder, keep=1) as write:
            for tensors in every[listed[0] : count + 2]:
                write(tensors)
        assert holds(folder, {n: every[n - 1] for n in (count + 1, count + 2)})
        assert len(files_of(folder)) == 5 and len(list(folder.glob("writers/*"))) == 1
        if not was_killed:
            break
    assert 15 < step < 99


def test_retention_keeps_what_is_needed_and_what_is_not_ours(url):
    every, objects = list(steps(24, share=0.3, values=20_000)), Objects(url, 10)
    fill(url, every[:1])
    folder = StoreReader(url).record(1).name.folder
    theirs = ["notes.txt", "parts/mine/whole-000000", f"{folder}/README", f"{records.shelf_of(1)}/1.json"]
    for name in theirs:
        objects.write(name, b"mine")
    reader = StoreReader(url)
    with writing(url, keep=3) as write:
        for number, tensors in enumerate(every[1:], 2):
            write(tensors)
            assert list(reader.newest_first())[:3] == list(range(number, 0, -1))[:3]
    kept = sorted(reader.newest_first())
    assert 1 < kept[0] == reader.record(22).origin and holds(url, {n: every[n - 1] for n in kept})
    assert len(objects.names("parts")) == len(kept) + 2 and objects.names(folder) == ["README"]
    assert all(objects.read(name, 9) == b"mine" for name in theirs)


def test_a_writer_on_another_host_is_refused_until_it_falls_silent_and_is_then_fenced(url, monkeypatch):
    monkeypatch.setattr(claim, "host_id", lambda: str(time.time_ns()))
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(claim, "_LEASE_SECONDS", 1.5)
    first, second, third = steps(3)
    with writing(url) as write:
        write(first)
        with pytest.raises(StoreError, match=f"has another writer, process {os.getpid()}"):
            fill(url, [second])
        write.claim.fall_silent()
        fill(url, [second])
        with pytest.raises(StoreError, match="has another writer"):
            write(third, 3)
    assert holds(url, {1: first, 2: second})


def test_a_beat_that_is_under_way_as_a_writer_falls_silent_does_not_refuse_its_successor(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(claim, "host_id", lambda: str(time.time_ns()))
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(claim, "_LEASE_SECONDS", 0.7)
    objects, under_way = Objects(tmp_path, 10), threading.Event()

    def write_slowly(name, data, write=objects.write):
        under_way.set()
        time.sleep(0.3)
        write(name, data)

    monkeypatch.setattr(objects, "write", write_slowly)
    ending = claim.WritersClaim(objects)
    assert under_way.wait(10)
    ending.fall_silent()
    claim.WritersClaim(Objects(tmp_path, 10)).release()
    with pytest.raises(StoreError, match="has another writer"):
        ending.check()


def test_a_manifest_is_never_replaced_and_one_whose_answer_was_lost_counts(s3):
    objects, answers = Objects(s3.url, 10), itertools.count()
    s3.after = lambda method, path: 1 / next(answers)
    assert objects.create("one", b"ours") and next(answers) > 1
    assert not objects.create("one", b"theirs") and objects.read("one", 9) == b"ours"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s3://key:hun/ter2@bucket/run", "no password"),
        ("az://container/run?sv=1&sig=hunter2", "no password"),
        ("s4://bucket", "not known"),
        ("memory://run", "would end with its server"),
        (" ", "needs a folder"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        location(text)
    assert "ter2" not in str(caught.value)


def test_a_folder_is_the_same_however_it_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    ways = ["a?b=[1]", "./a?b=[1]/", "~/a?b=[1]", tmp_path / "a?b=[1]"]
    assert set(map(location, ways)) == {str(ways[-1])} and location(f"file://{tmp_path}/") == str(tmp_path)
    assert holds(ways[0], fill(ways[2], steps(2)))
