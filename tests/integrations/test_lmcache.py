"""Two processes share chunks through the real LMCache's storage layer."""

from pathlib import Path

import torch
from lmcache_rig import connector, peer, valkey

SERDE = {"serde": {"type": "kvtrie"}}


def chunks(dtype):
    values = torch.randn(3, 2, 4, 256, 128, generator=torch.Generator().manual_seed(0)).to(dtype)
    torch.save(values, "chunks.pt")
    return Path("chunks.pt"), values.nbytes


def test_chunks_are_shared_through_valkey_and_damage_is_a_miss():
    path, size = chunks(torch.bfloat16)
    with valkey() as server:
        adapter = connector(server.port) | SERDE
        peer("store", adapter, path)
        keys = sorted(server.keys())
        assert len(keys) == 3 and sum(map(server.strlen, keys)) < 0.72 * size
        assert peer("load", adapter, path) | {"seconds": 0} == {
            "found": 3,
            "error": 0,
            "seconds": 0,
        }
        server.setrange(keys[0], 100_000, b"damage")
        assert peer("load", adapter, path)["found"] == 0


def test_a_type_that_has_no_model_is_exact_too():
    path, size = chunks(torch.float8_e4m3fn)
    with valkey() as server:
        adapter = connector(server.port) | SERDE
        peer("store", adapter, path)
        assert sum(map(server.strlen, server.keys())) < 0.92 * size
        loaded = peer("load", adapter, path)
    assert (loaded["found"], loaded["error"]) == (3, 0)
