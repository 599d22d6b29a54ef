"""The Python package, with numpy alone."""

import fcntl
import json
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import fsspec
import kvtrie
import ml_dtypes
import numpy as np
import pytest
from harness import PROGRAM, ROOT, STATES, ask, flip, kv, prose, run, slot
from kvtrie._archive import layers_of
from kvtrie._arrays import file_of

MODEL = kvtrie.Model.named("mine")


@pytest.fixture
def archive():
    with kvtrie.open("a.kvt") as opened:
        yield opened


def same(cache, layers, positions=slice(None)):
    return all(
        found.dtype == array.dtype and np.array_equal(found, array[:, positions])
        for index, layer in cache.layers.items()
        for found, array in zip(layer, layers[index], strict=True)
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_add_list_read_and_remove(archive, dtype):
    assert archive.list() == [] and not Path("a.kvt").exists()
    layers = kv(700, dtype=dtype)
    archive.add("é/one", layers, tokens=range(700), labels={"run": "1"}, model=MODEL)
    assert (
        archive.add("two", kv(600, dtype=dtype), tokens=np.arange(600)[None]).shared_tokens == 600
    )
    assert [(s.name, s.tokens, s.labels, s.model_name) for s in archive] == [
        ("two", 600, {}, ""),
        ("é/one", 700, {"run": "1"}, "mine"),
    ]
    assert same(archive.read("é/one"), layers)
    part = archive.read("é/one", layers=[2], tokens=slice(500, -180))
    assert list(part.layers) == [2] and same(part, layers, slice(500, 520))
    assert part.tokens.tolist() == part.layers[2].positions.tolist() == list(range(500, 520))
    assert archive.read("two", layers=0, tokens=range(900, 999)).layers[0].keys.shape == (2, 0, 32)
    assert archive.add("three", archive.read("two"), tokens=range(600)).shared_tokens == 600
    archive.remove("two", "three")
    assert "two" not in archive and archive.verify() == []
    assert [s["name"] for s in ask("list", "a.kvt")["sessions"]] == ["é/one"]


def test_errors_have_their_types_and_a_failed_commit_adds_nothing(archive):
    good = kvtrie.NewSession("good", kv(4), [1, 2, 3, 4])
    for bad, why in (
        (kvtrie.NewSession("bad", kv(4), [1, 2, 3]), "holds 4 tokens"),
        (kvtrie.NewSession("bad", kv(4), [1.5] * 4), "integers"),
        (kvtrie.NewSession("bad", kv(4, dtype=np.float64)), "float64"),
        (kvtrie.NewSession("bad", [(np.ones((2, 2, 4, 8), "f2"),) * 2]), "add_batch"),
        (kvtrie.NewSession("bad", 7), "no path"),
        (kvtrie.NewSession("../bad", kv(4)), "name"),
        (good, "two sessions"),
    ):
        with pytest.raises(ValueError, match=why):
            archive.add_many([good, bad])
    with pytest.raises(OSError, match="none"):
        archive.add_many([good, kvtrie.NewSession("bad", "none")])
    assert archive.list() == []
    archive.add_many([good], model=MODEL)
    with pytest.raises(kvtrie.InvalidArgumentError, match="replace"):
        archive.add("good", kv(5))
    with pytest.raises(kvtrie.ModelMismatchError, match="mine"):
        archive.read("good", model=kvtrie.Model.named("other"))
    with pytest.raises(kvtrie.InvalidArgumentError, match="layer 3"):
        archive.read("good", layers=[3])
    with pytest.raises(kvtrie.CorruptError):
        kvtrie.open(STATES / "tokens.tsv")
    with pytest.warns(UserWarning, match="opaque"):
        archive.add("notes", b"any bytes")
    archive.close()
    with pytest.raises(kvtrie.Error, match="closed"):
        archive.list()


def test_longest_prefix_knows_models_and_windows(archive):
    archive.add("plain", kv(10), tokens=range(10), model=MODEL)
    window = [kv(20)[0], kvtrie.Layer(*kv(5)[1], positions=range(15, 20))]
    archive.add("window", window, tokens=range(20), model=MODEL)
    for prompt, expected in (
        ([0, 1, 2, 99], ("plain", 3)),
        (range(19), ("plain", 10)),
        (range(30), ("window", 20)),
    ):
        assert archive.longest_prefix(prompt, model=MODEL) == kvtrie.Prefix(*expected, lossy=False)
    assert archive.longest_prefix([], model=MODEL) is None
    assert archive.longest_prefix(range(30)) is None
    assert archive.longest_prefix(range(30), model=kvtrie.Model.named("other")) is None


def test_a_padded_batch_is_split_by_its_mask(archive):
    mask = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [1, 0, 1, 1, 0, 1]])
    rows = [kv(6, seed) for seed in range(3)]
    batch = [
        [np.stack([row[layer][side] for row in rows]) for side in (0, 1)] for layer in range(3)
    ]
    ids = np.arange(18).reshape(3, 6)
    archive.add_batch("abc", batch, tokens=ids, mask=mask, labels=[{"row": i} for i in range(3)])
    for name, row, kept, own in zip("abc", rows, mask == 1, ids, strict=True):
        cache = archive.read(name)
        assert same(cache, row, kept) and cache.tokens.tolist() == own[kept].tolist()
    with pytest.raises(ValueError, match="one batch"):
        archive.add_batch("de", batch, tokens=ids, mask=mask)


def test_arrays_cross_without_copies_and_other_threads_run(archive):
    batch = [(k[None], v[None]) for k, v in kv(4000, channels=128)]
    tracemalloc.start()
    archive.add_batch(["s"], batch, tokens=np.zeros((1, 4000), int), mask=[np.arange(4000) > 9])
    cache = archive.read("s")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < batch[0][0].nbytes / 4 and cache.layers[0].keys.flags.writeable
    archive.close()
    assert np.array_equal(cache.layers[2].values, batch[2][1][0, :, 10:])

    # This waits for a lock that only the main thread lets go, which it could not with the GIL held.
    with open("a.kvt") as held, kvtrie.open("a.kvt") as again:
        fcntl.flock(held, fcntl.LOCK_EX)
        writer = threading.Thread(target=again.remove, args=("s",))
        writer.start()
        writer.join(0.2)
        assert writer.is_alive()
        fcntl.flock(held, fcntl.LOCK_UN)
        writer.join()
        assert again.list() == []


def test_only_the_needed_blocks_are_fetched(archive, monkeypatch):
    layers = kv(2048, layers=8, channels=256)
    archive.add_many([kvtrie.NewSession("other", kv(2048, 1)), kvtrie.NewSession("s", layers)])
    system, fetched = fsspec.filesystem("memory"), []
    system.pipe("/a.kvt", Path("a.kvt").read_bytes())
    fetch = type(system).cat_file
    monkeypatch.setattr(
        type(system), "cat_file", lambda *a, **k: fetched.append(r := fetch(*a, **k)) or r
    )
    with kvtrie.open("memory:///a.kvt") as remote:
        assert same(remote.read("s", layers=[5], tokens=slice(600, 900)), layers, slice(600, 900))
        assert sum(map(len, fetched)) < Path("a.kvt").stat().st_size / 12
        with pytest.raises(kvtrie.UnsupportedError, match="only be read"):
            remote.remove("s")
        system.rm("/a.kvt")
        with pytest.raises(FileNotFoundError):
            remote.read("s")
    flip("a.kvt", Path("a.kvt").stat().st_size // 2)
    assert archive.verify() == ["s"]
    with pytest.raises(kvtrie.CorruptError, match="'s' is damaged"):
        archive.read("s")


@pytest.mark.parametrize(("kind", "codec"), [("llama", "exact"), ("qwen2", "model")])
def test_rope_is_undone_on_a_llama_cache(archive, tiny, kind, codec):
    model = tiny(kind)
    run("capture", "a.kvt", "-m", model, "--name", "s", "--prompt", prose(1, 200), "--codec", codec)
    assert archive.longest_prefix(archive.tokens("s")[:50], model=model).tokens == 50

    def spread(**options):
        """In the first layer, equal tokens have equal keys but for RoPE."""
        cache = archive.read("s", layers=0, tokens=slice(20, None), model=model, **options)
        return (
            cache.layers[0].keys[:, cache.tokens == cache.tokens[0]].astype(float).std(axis=1).max()
        )

    assert spread() > 0.5 and spread(undo_rope=True) < 0.01
    with pytest.raises(kvtrie.UnsupportedError, match="with_base"):
        kvtrie.Rope.of(tiny("gemma3"))


def test_a_profile_is_trained_on_sessions(archive):
    def correlated(seed):
        keys, _ = kv(1500, seed, layers=1, dtype=np.float32)[0]
        noise = kv(1500, seed + 50, dtype=np.float32)
        return [((keys + k / 20).astype("f2"), (keys + v / 20).astype("f2")) for k, v in noise]

    archive.add_many(
        [kvtrie.NewSession(str(seed), correlated(seed)) for seed in (1, 2)], model=MODEL
    )
    archive.train("p.kvp")
    sizes = []
    for name, coding in (("plain.kvt", {}), ("small.kvt", {"profile": "p.kvp"})):
        with kvtrie.open(name) as other:
            other.add("s", correlated(3), model=MODEL, **coding)
            assert same(other.read("s"), correlated(3))
        sizes.append(ask("inspect", name)["bytes"]["rows"])
    assert sizes[1] < 0.85 * sizes[0]
    with pytest.raises(kvtrie.ModelMismatchError):
        archive.add("x", kv(4), model=kvtrie.Model.named("other"), profile="p.kvp")
    with pytest.raises(kvtrie.Error, match="profile"):
        archive.add("x", kv(40), codec="lossy")


def python(*words, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build" / "python")}
    return subprocess.run(
        [sys.executable, *words], env=environment, capture_output=True, text=True, **options
    )


def test_a_missing_package_is_named():
    for module, package in (("transformers", "torch"), ("mlx", "mlx"), ("lmcache", "lmcache")):
        assert f"pip install {package}" in python("-c", f"import kvtrie.{module}").stderr


def test_the_samples_and_the_command():
    caches = [
        ROOT / "samples" / "caches" / name for name in ("loans.slot", "loans-then-fines.slot")
    ]
    assert (
        "layer 1: K (1, 16,"
        in python(ROOT / "samples/python/study.py", "a.kvt", *caches, check=True).stdout
    )
    assert (
        len(json.loads(python("-m", "kvtrie", "list", "a.kvt", "--json").stdout)["sessions"]) == 2
    )
    sample = subprocess.run(
        [PROGRAM.with_name("kvtrie_sample"), "b.kvt", *caches], capture_output=True, check=True
    )
    assert b"loans-then-fines.slot has" in sample.stdout


def test_an_archive_is_pickled_as_its_path(archive, monkeypatch):
    archive.add("s", kv(8), tokens=range(8))
    pickled = pickle.dumps(archive)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pickle.loads(pickled) as again:
        assert same(again.read("s"), kv(8))
    with pytest.raises(kvtrie.InvalidArgumentError, match="closed"):
        pickle.dumps(again)


def test_unpacking_to_the_name_of_an_hdf5_file_writes_one(archive):
    archive.add("s", kv(8), tokens=range(8))
    archive.unpack("s", "s.h5")
    assert archive.add("again", "s.h5").format == "hdf5" and same(archive.read("again"), kv(8))
    archive.unpack("again", "same.h5")
    assert Path("same.h5").read_bytes() == Path("s.h5").read_bytes()


def test_a_file_that_hdf5_would_not_hold_whole_comes_back_as_it_was(archive):
    archive.add("plain", kv(8), tokens=range(8))
    archive.unpack("plain", "plain")
    archive.add("named.h5", "plain")
    archive.unpack("named.h5", "named.h5")
    assert Path("named.h5").read_bytes() == Path("plain").read_bytes()
    pieces = file_of(layers_of(kv(8)), [], {"note": "mine"})
    scaled = b"".join(file_of(layers_of(kv(8)), [np.ones(3, np.float32)]))
    scaled = scaled.replace(b'"states.0"', b'"my_scale"')
    for name, file in (("noted", b"".join(pieces)), ("scaled", scaled), ("slot", slot(8))):
        archive.add(name, file)
        with pytest.warns(UserWarning, match="not as HDF5"):
            archive.unpack(name, "out.h5")
        assert Path("out.h5").read_bytes() == file


def test_weights_are_hashed_at_exit_and_where_no_affinity_is_known():
    program = """if True:
        import atexit, os, numpy
        from kvtrie._identity_cache import _digests_of
        del os.sched_getaffinity
        os.cpu_count = lambda: 2
        weights = {name: numpy.full(1 << 20, ord(name), numpy.uint8) for name in "abcde"}
        early = _digests_of(weights, lambda weight: weight)
        atexit.register(lambda: print(_digests_of(weights, lambda weight: weight) == early))
    """
    paths = {"PYTHONPATH": str(Path(kvtrie.__file__).parents[1])}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | paths, text=True, timeout=60
    )
    assert printed == "True\n"
