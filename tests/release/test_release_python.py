"""The Python package keeps the names, signatures and classes of release 1.0."""

import dataclasses
import importlib
import inspect
import operator
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import kvtrie
import numpy as np
import pytest
from harness import ROOT, kv
from signatures import breaks, definitions_in, parse_signature, signature_in

PACKAGE = Path(kvtrie.__file__).parent
NAMES = [
    "Added",
    "Archive",
    "ArchiveIOError",
    "Cache",
    "Coding",
    "CorruptError",
    "Error",
    "InvalidArgumentError",
    "Layer",
    "Model",
    "ModelMismatchError",
    "NewSession",
    "Prefix",
    "Rope",
    "Session",
    "UnsupportedError",
    "open",
]
# The constructor of Archive is left out, since it takes a private type and only `open` calls it.
SIGNATURES = {
    "open": "path, *, threads=0, storage_options=None",
    "Archive.close": "self",
    "Archive.list": "self",
    "Archive.add": "self, name, source, *, tokens=None, labels=None, model=None, **coding",
    "Archive.add_many": "self, sessions, *, model=None, **coding",
    "Archive.add_batch": (
        "self, names, layers, *, tokens, mask=None, labels=None, model=None, **coding"
    ),
    "Archive.remove": "self, *names",
    "Archive.longest_prefix": "self, tokens, *, model=None, exact=False",
    "Archive.tokens": "self, name, *, model=None",
    "Archive.read": "self, name, *, layers=None, tokens=None, undo_rope=False, model=None",
    "Archive.unpack": "self, name, path, *, model=None",
    "Archive.verify": "self",
    "Archive.train": "self, output, names=None, *, model=None, rope=None",
    "Model": "source",
    "Model.named": "id",
    "Rope.with_base": "base, channels, interleaved=False",
    "Rope.of": "model",
    "Rope.undo": "self, keys, positions",
}
TRAIN = (
    "output, model, tokenizer, texts, *, context=4096, max_tokens=49152, lossy=True, identity=None"
)
SAVE = "archive, name, model, tokens, cache, *, labels=None, identity=None, **coding"
# These modules import libraries that the tests' environment lacks, so their source is read.
INTEGRATIONS = {
    "transformers": {
        "restore": "archive, model, tokens, *, exact=False, identity=None",
        "save": SAVE,
        "save_batch": (
            "archive, names, model, tokens, cache, attention_mask,"
            " *, labels=None, identity=None, **coding"
        ),
        "train": TRAIN,
    },
    "mlx": {
        "restore": "archive, model, tokens, *, exact=False, identity=None, max_kv_size=None",
        "save": SAVE,
        "train": TRAIN,
    },
    "lmcache": {
        "Serde.__init__": "level=2",
        "Serde.estimate_serialized_size": "layout_desc",
        "Serde.serialize": "src, dst, key",
        "Serde.deserialize": "src, dst, key",
        "RedisConnector.__init__": "url, num_workers=4, ttl_seconds=None",
        "RedisConnector.event_fd": "",
        "RedisConnector.submit_batch_get": "keys, buffers",
        "RedisConnector.submit_batch_set": "keys, buffers",
        "RedisConnector.submit_batch_exists": "keys",
        "RedisConnector.submit_batch_delete": "keys",
        "RedisConnector.drain_completions": "",
        "RedisConnector.close": "",
    },
}
SESSION_FIELDS = "name, format, codec, tokens, source_bytes, model_name, model_fingerprint, labels"
DATACLASSES = {
    "Session": SESSION_FIELDS,
    "Added": SESSION_FIELDS + ", shared_tokens",
    "Prefix": "name, tokens, lossy",
    "NewSession": "name, source, tokens=None, labels={}, continues_lossy=False",
    "Cache": "tokens, layers",
    "Layer": "keys, values, positions=None",
    "Rope": "radians, interleaved=False",
}
BASES = {
    "Added": [kvtrie.Session],
    "Error": [Exception],
    "ArchiveIOError": [kvtrie.Error, OSError],
    "InvalidArgumentError": [kvtrie.Error, ValueError],
    "CorruptError": [kvtrie.Error],
    "UnsupportedError": [kvtrie.Error],
    "ModelMismatchError": [kvtrie.Error],
}
CODING = {"replace": True, "codec": "exact", "quality": "high", "level": 2, "profile": None}


def test_the_check_allows_additions_and_nothing_else():
    old = parse_signature("a, b=1, *, c=2")
    for new in "a, b=1, d=0, *, c=2, e=0", "a=0, b=1, c=2, **more":
        assert not breaks(old, parse_signature(new))
    for new in "a, d=0, b=1, *, c=2", "a, *, b=1, c=2", "a, b=1, *, c=3", "a, b=1, *, c=2, d", "a":
        assert breaks(old, parse_signature(new))


def test_names():
    assert set(NAMES) <= set(kvtrie.__all__) & set(dir(kvtrie))
    assert isinstance(kvtrie.__version__, str)
    assert (PACKAGE / "py.typed").exists()
    assert CODING.keys() <= kvtrie.Coding.__optional_keys__
    assert not kvtrie.Coding.__required_keys__


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    current = inspect.signature(operator.attrgetter(name)(kvtrie))
    assert not breaks(parse_signature(SIGNATURES[name]), current)


@pytest.mark.parametrize("module", INTEGRATIONS)
def test_the_signatures_of_an_integration(module):
    path = PACKAGE / f"{module}.py"
    exported = definitions_in(path)[1]["__all__"]
    for name, parameters in INTEGRATIONS[module].items():
        assert name.partition(".")[0] in exported
        assert not breaks(parse_signature(parameters), signature_in(path, name)), name


def test_importing_lmcache_registers_the_serde_with_its_options():
    serde = mock.MagicMock()
    with mock.patch.dict(sys.modules, {"lmcache.v1.distributed.serde": serde}):
        with mock.patch.object(kvtrie, "lmcache", create=True):
            importlib.import_module("kvtrie.lmcache")
        name, create = serde.register_serde_factory.call_args.args
        assert name == "kvtrie"
        for options in {}, {"level": 1, "max_workers": 2}, {"level": 2}:
            assert create(options)


@pytest.mark.parametrize("name", DATACLASSES)
def test_a_dataclass_is_built_by_position_or_by_name(name):
    kind, fields = getattr(kvtrie, name), parse_signature(DATACLASSES[name]).parameters
    values = {field: f"the {field}" for field in fields}
    assert kind.__match_args__[: len(fields)] == tuple(fields)
    assert kind(*values.values()) == kind(**values)
    assert values.items() <= dataclasses.asdict(kind(*values.values())).items()
    required = [field for field in fields.values() if field.default is field.empty]
    least = kind(*range(len(required)))
    for field in list(fields.values())[len(required) :]:
        assert getattr(least, field.name) == field.default


def test_prefixes_and_ropes_are_hashable_and_a_layer_is_a_mutable_pair():
    assert len({kvtrie.Prefix("a", 1, False), kvtrie.Rope((1.0,)), kvtrie.Rope((1.0,))}) == 2
    layer = kvtrie.Layer("K", None, [0])
    layer.values = "V"
    assert tuple(layer) == ("K", "V")


@pytest.mark.parametrize("name", BASES)
def test_bases(name):
    assert all(issubclass(getattr(kvtrie, name), base) for base in BASES[name])


def test_calls_return_the_released_types():
    model, layers = kvtrie.Model.named("mine"), kv(20)
    assert (model.name, type(model.fingerprint)) == ("mine", str)
    coding = {key: value for key, value in CODING.items() if key != "quality"}
    with kvtrie.open("x.kvt") as archive:
        assert isinstance(archive, kvtrie.Archive)
        added = archive.add("a", layers, tokens=range(20), labels={"k": "v"}, model=model, **coding)
        assert isinstance(added, kvtrie.Added)
        (session,) = archive
        assert isinstance(session, kvtrie.Session) and archive.list() == [session]
        fields = ("a", "safetensors", "exact", 20, added.source_bytes, "mine", model.fingerprint)
        assert dataclasses.astuple(session)[:8] == (*fields, {"k": "v"})
        prefix = archive.longest_prefix([0, 1, 2, 9], model=model)
        assert isinstance(prefix, kvtrie.Prefix)
        assert (prefix.name, prefix.tokens, prefix.lossy) == ("a", 3, False)
        cache = archive.read("a", layers=1, tokens=slice(2, 5))
        assert isinstance(cache, kvtrie.Cache) and isinstance(cache.layers[1], kvtrie.Layer)
        assert np.array_equal(cache.layers[1].keys, layers[1][0][:, 2:5])
        assert cache.tokens.dtype == archive.tokens("a").dtype == np.int32
        assert archive.verify() == [] and "a" in archive
        archive.remove("a")
        assert "a" not in archive


def test_failures_raise_the_released_errors():
    archive = kvtrie.open("x.kvt")
    archive.add("a", kv(20), model=kvtrie.Model.named("mine"))
    Path("notes").write_bytes(b"no archive" * 1000)
    with pytest.raises(kvtrie.ArchiveIOError):
        archive.add("b", "missing")
    with pytest.raises(kvtrie.InvalidArgumentError):
        archive.read("missing")
    with pytest.raises(kvtrie.CorruptError):
        kvtrie.open("notes").list()
    with pytest.raises(kvtrie.UnsupportedError):
        archive.add("n" * 5000, kv(20))
    with pytest.raises(kvtrie.ModelMismatchError):
        archive.read("a", model=kvtrie.Model.named("other"))


def test_the_package_has_its_command_and_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["name"] == "kvtrie" and "kvtrie" in project["scripts"]
    assert {"transformers", "mlx", "lmcache", "s3"} <= project["optional-dependencies"].keys()
    command = [sys.executable, "-m", "kvtrie", "--version"]
    assert subprocess.run(command, cwd=PACKAGE.parent, capture_output=True, check=True).stdout
