"""HDF5 files with a user block, chunks or compression."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from harness import kv, refused, run, write
from safetensors.numpy import save
from test_tensors import as_tensors, named, pack, same

GZIP = {"compression": "gzip", "chunks": (1, 64, 32)}


def cache(tokens, **more):
    return named(kv(tokens)) | {"tokens": np.arange(tokens, dtype=np.int32)} | more


def hdf5(tensors, user_block=0, only="", **options):
    """Returns a file in which the datasets whose names contain `only` have the options."""
    with h5py.File("made.h5", "w", userblock_size=user_block) as file:
        for name, tensor in tensors.items():
            own = dict(options) if only in name else {}
            if tensor.ndim == 1 and "chunks" in own:
                own["chunks"] = True
            file.create_dataset(name.replace(".", "/"), data=tensor, **own)
    content = Path("made.h5").read_bytes()
    return b"#" * user_block + content[user_block:]


@pytest.mark.parametrize(
    "options",
    [
        {"user_block": 512},
        {"user_block": 8192},
        {"user_block": 512, "chunks": (2, 300, 32)},
        {"only": "tokens", "compression": "gzip"},
    ],
    ids=str,
)
def test_plain_keys_and_values_share_any_prefix(options):
    pack("first", save(cache(400)))
    session = pack("s", hdf5(cache(300), **options))
    assert (session["format"], session["tokens"], session["shared_tokens"]) == ("hdf5", 300, 300)
    assert not session["errors"] and same(as_tensors("s"), cache(300))


@pytest.mark.parametrize(
    "options",
    [
        GZIP,
        {"compression": "gzip", "shuffle": True, "fletcher32": True, "user_block": 1024},
        {"chunks": (2, 64, 8)},
        GZIP | {"only": "1.values"},
    ],
    ids=str,
)
def test_encoded_keys_and_values_are_read_as_tensors(options):
    session = pack("s", hdf5(cache(1100), **options))
    assert (session["format"], session["tokens"]) == ("hdf5", 1100)
    assert "share only equal chunks" in session["errors"]
    assert same(as_tensors("s"), cache(1100))
    assert same(as_tensors("s", "--prefix", 70), cache(70))


def test_a_dataset_of_several_bands_is_decoded_whole():
    keys = np.resize(np.arange(2039, dtype=np.float32), (2, 9000, 256))
    pack("s", hdf5({"layers.0.keys": keys}, compression="gzip", chunks=(1, 700, 256)))
    assert same(as_tensors("s"), {"layers.0.keys": keys})


def test_compressed_states_and_positions_are_read():
    more = {"states.0": np.arange(50, dtype="f4"), "layers.1.positions": np.arange(100, dtype="i4")}
    logits = {"logits": np.ones(5000, np.float32)}
    pack("s", hdf5(cache(100, **more) | logits, compression="gzip"))
    assert same(as_tensors("s"), cache(100, **more))


@pytest.mark.parametrize("user_block", [0, 512])
def test_files_that_are_chunked_alike_share_the_chunks_of_a_prefix(user_block):
    pack("long", hdf5(cache(1100), user_block, **GZIP))
    before = os.path.getsize("a.kvt")
    pack("longer", hdf5(cache(1200), user_block, **GZIP))
    assert os.path.getsize("a.kvt") - before < before / 4


def test_given_tokens_must_fit_the_compressed_rows():
    write("s", hdf5(named(kv(100)), **GZIP))
    write("ids.json", str(list(range(99))).encode())
    assert "holds 100 tokens" in refused("pack", "a.kvt", "s", "--tokens", "ids.json", status=2)
    write("ids.json", str(list(range(100))).encode())
    run("pack", "a.kvt", "s", "--tokens", "ids.json")
    assert same(as_tensors("s"), cache(100))


def test_what_cannot_be_decoded_is_kept_and_the_cause_is_named():
    def reason(name):
        return refused("unpack", "a.kvt", name, "-o", "out", "--as", "hdf5", status=4)

    assert "lzf" in pack("lzf", hdf5(cache(100), compression="lzf"))["errors"]
    assert "lzf" in reason("lzf")

    content = bytearray(hdf5(cache(100), **GZIP))
    with h5py.File("made.h5") as file:
        content[file["layers/0/keys"].id.get_chunk_info(0).byte_offset + 100] ^= 255
    pack("damaged", bytes(content))
    assert "cannot decode" in reason("damaged")

    with h5py.File("bomb", "w") as file:
        file.create_dataset("layers/0/keys", (8, 1 << 23, 128), "f2", **GZIP)
    assert "claims far more" in pack("bomb", Path("bomb").read_bytes())["errors"]
    assert "claims far more" in reason("bomb")


def test_a_virtual_dataset_is_not_followed():
    with h5py.File("secret.h5", "w") as file:
        file["k"] = np.ones((2, 50, 32), np.float16)
    with h5py.File("s", "w") as file:
        layout = h5py.VirtualLayout((2, 50, 32), "f2")
        layout[:] = h5py.VirtualSource(os.path.abspath("secret.h5"), "k", (2, 50, 32))
        file.create_virtual_dataset("layers/0/keys", layout)
    assert "no K and V" in pack("s", Path("s").read_bytes())["errors"]
    assert "no K and V" in refused("unpack", "a.kvt", "s", "-o", "o", "--as", "hdf5", status=4)


def test_a_signature_among_tensors_does_not_make_a_file_hdf5():
    content = bytearray(save(cache(100)))
    content[4096:4104] = b"\x89HDF\r\n\x1a\n"
    assert pack("s", bytes(content))["format"] == "safetensors"
