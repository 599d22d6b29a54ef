"""One session is read from an S3 server by ranges."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import fsspec
import kvtrie
import numpy as np
import pytest
import s3fs
from harness import free_port, kv, run, run_example, wait_until


@pytest.fixture
def options(monkeypatch):
    """For fsspec, with a SeaweedFS on the loopback address."""
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    flags = [f"-{name}.port={port}" for name, port in ports.items()]
    flags += [f"-{name}.port.grpc={free_port()}" for name in ports]
    flags += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=256",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
    ]
    url = f"http://127.0.0.1:{ports['s3']}"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")

    def answers():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3"])):
            return True

    with (
        open("weed.log", "w") as log,
        subprocess.Popen(
            ["weed", "server", "-s3", "-dir=.", *flags], stdout=log, stderr=log
        ) as server,
    ):
        try:
            wait_until(answers, server)
            yield {
                "endpoint_url": url,
                "key": "test",
                "secret": "test-secret",
                "config_kwargs": {"proxies": {}},
                "client_kwargs": {"region_name": "us-east-1"},
            }
        finally:
            server.kill()


def test_little_more_than_the_session_is_fetched(options, monkeypatch):
    layers, fetched = kv(1500, layers=8, channels=64), []
    with kvtrie.open("a.kvt") as archive:
        archive.add("longer", kv(3000, layers=8, channels=64), tokens=range(3000))
        archive.add("wanted", layers, tokens=range(1500))
        archive.add_many(
            kvtrie.NewSession(f"other/{seed}", kv(200, seed), [seed] * 200)
            for seed in range(1, 200)
        )
    run("copy", "a.kvt", "wanted", "-o", "alone.kvt")
    system = s3fs.S3FileSystem(**options)
    system.mkdir("caches")
    system.put("a.kvt", "caches/a.kvt")
    call = s3fs.S3FileSystem._call_s3

    async def counted(self, method, *more, **named):
        reply = await call(self, method, *more, **named)
        fetched.append(reply["ContentLength"] if method == "get_object" else 0)
        return reply

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    with kvtrie.open("s3://caches/a.kvt", storage_options=options) as remote:
        cache = remote.read("wanted")
    assert all(np.array_equal(cache.layers[i].values, layers[i][1]) for i in range(8))
    needed, whole = Path("alone.kvt").stat().st_size, Path("a.kvt").stat().st_size
    print(f"{sum(fetched)} bytes in {len(fetched)} requests, for {needed} of {whole}")
    assert 0.9 * needed < sum(fetched) <= 1.2 * needed < whole / 4


def test_the_manuals_example(options, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    with kvtrie.open("a.kvt") as archive:
        archive.add("monday", kv(20))
    system = s3fs.S3FileSystem(**options)
    system.mkdir("bucket")
    system.put("a.kvt", "bucket/chats.kvt")
    cache = run_example("s3://", kvtrie=kvtrie)["cache"]
    assert np.array_equal(cache.layers[0].keys, kv(20)[0][0])


def two_versions():
    """Writes two archives of the same size and names, and a longer one."""
    for name, seed, count in (("first", 1, 300), ("second", 2, 300), ("longer", 3, 900)):
        with kvtrie.open(f"{name}.kvt") as archive:
            archive.add("s", kv(count, seed))
    size = max(Path(f"{name}.kvt").stat().st_size for name in ("first", "second"))
    for name in ("first", "second"):
        os.truncate(f"{name}.kvt", size)


def check_that_changes_are_noticed(url, put, **keywords):
    two_versions()
    put("first.kvt")
    for name, seed, count in (("second", 2, 300), ("longer", 3, 900), ("first", 1, 300)):
        with kvtrie.open(url, **keywords) as remote:
            remote.read("s")
            put(f"{name}.kvt")
            for call in (remote.list, lambda: remote.read("s")):
                with pytest.raises(kvtrie.ArchiveIOError, match=r"has changed .* open it again"):
                    call()
        with kvtrie.open(url, **keywords) as remote:
            assert np.array_equal(remote.read("s").layers[0].keys, kv(count, seed)[0][0])


def test_a_replaced_object_is_noticed_in_spite_of_a_remembered_listing(options):
    reader = s3fs.S3FileSystem(**options)
    writer = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    writer.mkdir("caches")

    def put(path):
        reader.ls("caches", refresh=True)
        writer.put(path, "caches/a.kvt")

    check_that_changes_are_noticed("s3://caches/a.kvt", put, storage_options=options)


def test_a_change_is_noticed_where_reads_take_no_condition():
    system = fsspec.filesystem("memory")
    check_that_changes_are_noticed(
        "memory:///changing.kvt", lambda path: system.pipe("/changing.kvt", Path(path).read_bytes())
    )
