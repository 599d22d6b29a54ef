"""safetensors and HDF5 files, in and out."""

import json
import struct
import subprocess
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from harness import STATES, ask, kv, prose, refused, run, unpacked, write
from safetensors.numpy import load, save

PLAIN = ("layers.{}.keys", "layers.{}.values")


def named(layers, names=PLAIN):
    return {
        n.format(i): t for i, pair in enumerate(layers) for n, t in zip(names, pair, strict=True)
    }


def pack(name, content, *flags):
    result = run("pack", "a.kvt", write(name, content), "--json", "--replace", *flags)
    assert unpacked("a.kvt", name) == content
    return json.loads(result.stdout)["sessions"][0] | {"errors": result.errors}


def as_tensors(name, *flags):
    return load(run("unpack", "a.kvt", name, "-o", "-", "--as", "safetensors", *flags).stdout)


def same(found, expected):
    return found.keys() == expected.keys() and all(
        np.array_equal(found[k], expected[k]) for k in found
    )


def mlx_file(layout, caches):
    """As mlx-lm writes it. A cache is its class, its tensors, and its scalars by layout."""
    tensors, metadata = {}, {"2.0": ""} if layout == "new" else {}
    for i, (kind, arrays, scalars) in enumerate(caches):
        tensors |= {f"{i}.{path}": np.ascontiguousarray(array) for path, array in arrays.items()}
        metadata[f"{1 if layout == 'new' else 2}.{i}"] = kind
        for j, value in enumerate(scalars.get(layout, [])):
            if layout == "new":
                tensors[f"{i}.{j + 2}"] = np.array(value, np.int32)
            else:
                metadata[f"0.{i}.{j}"] = str(value)
    return save(tensors, metadata)


@pytest.mark.parametrize(
    "names",
    [
        PLAIN,
        ("key_cache.{}", "value_cache.{}"),
        ("past_key_values.{}.0", "past_key_values.{}.1"),
        ("layer_{}_k", "layer_{}_v"),
    ],
)
def test_plain_tensors_share_prefixes_without_tokens(names):
    extra = {"position_deltas": np.arange(3000), "note": np.ones(3, bool)}
    batched = [(k[None], v[None]) for k, v in kv(700, layers=12)]
    assert (
        pack("long", save(named(batched, names) | extra, {"mine": "é\n"}))["format"]
        == "safetensors"
    )
    short = pack("short", save(named(kv(600, layers=12), names)))
    assert (short["tokens"], short["shared_tokens"], short["errors"]) == (None, 600, "")
    assert same(as_tensors("long"), named(kv(700, layers=12)))
    assert same(as_tensors("long", "--prefix", "9"), named(kv(9, layers=12)))
    assert ask("inspect", "short")["sections"][0]["layers"] == 12


@pytest.mark.parametrize("layout", ["old", "new"])
def test_every_class_of_mlx_cache(layout):
    (k, v), (ring_k, ring_v) = kv(40, layers=2)
    spare = 24 if layout == "new" else 0
    padded = {str(i): np.pad(t, [(0, 0), (0, spare), (0, 0)])[None] for i, t in enumerate((k, v))}
    # It keeps 4 cells, and would write cell 9 next.
    order = [0, 1, 2, 3, 35, 36, 37, 38, 39, 28, 29, 30, 31, 32, 33, 34]
    ring = {"0": ring_k[None][:, :, order], "1": ring_v[None][:, :, order]}
    codes = np.random.default_rng(1).integers(0, 16, (1, 2, 40, 64), np.uint32)
    packed = (codes.reshape(1, 2, 40, 8, 8) << np.arange(0, 32, 4, dtype=np.uint32)).sum(
        -1, np.uint32
    )
    scales, biases = k[None, ..., :2], v[None, ..., :2]
    quantised = {f"{s}.{i}": t for s in "01" for i, t in enumerate((packed, scales, biases))}
    state = np.arange(8, dtype=np.float32)
    content = mlx_file(
        layout,
        [
            ("KVCache", padded, {"new": [40]}),
            ("RotatingKVCache", ring, {"old": [4, 16, 40, 9], "new": [40, 4, 16, 9]}),
            ("QuantizedKVCache", quantised, {"old": [40, 32, 4], "new": [40, 32, 4]}),
            ("ArraysCache", {"0.0": state}, {}),
            ("FutureCache", {"0": np.ones((1, 2, 40, 32), np.int8)}, {}),
        ],
    )
    assert pack("m", content, "--tokens", write("ids", b"7 " * 40))["tokens"] == 40
    found = as_tensors("m")
    assert np.array_equal(found["layers.0.values"], v)
    assert found["layers.1.positions"].tolist() == sorted(order)
    assert np.array_equal(found["layers.1.keys"], ring_k[:, sorted(order)])
    wide = [np.repeat(t[0].astype(np.float32), 32, -1) for t in (scales, biases)]
    assert np.allclose(found["layers.2.keys"], codes[0] * wide[0] + wide[1], atol=1e-5)
    assert np.array_equal(found["states.0"], state)
    words = ["unpack", "a.kvt", "m", "-o", "out", "--as"]
    assert "recurrent state" in refused(*words, "hdf5", "--prefix", "5", status=4)
    assert "not from llama.cpp" in refused(*words, "ggsq4", status=4)
    assert pack("again", save(found))["tokens"] == 40 and same(as_tensors("again"), found)


def test_tokens_as_people_save_them():
    ids = [5, 0, 70000, 12]
    np.save("wide.npy", np.array([ids]))
    np.save("narrow.npy", np.array(ids, np.uint32))
    np.savetxt("floats.txt", ids)
    write("list.json", b"\xef\xbb\xbf" + json.dumps({"input_ids": [ids]}, indent=1).encode())
    write("lines.txt", "5\r\n0\r\n70000\r\n12\r\n".encode("utf-16"))
    write("printed.txt", b"[[ 5  0 70000\n 12]]")
    content = save(named(kv(4)))
    for name in ("wide.npy", "narrow.npy", "floats.txt", "list.json", "lines.txt", "printed.txt"):
        Path("a.kvt").unlink(missing_ok=True)
        pack("c", content, "--tokens", name)
        assert as_tensors("c")["tokens"].tolist() == ids
    # They stay through another pack, and through compaction and recoding.
    assert ask("pack", "a.kvt", "c")["sessions"][0]["tokens"] == 4
    run("compact", "a.kvt", "--codec", "exact", "--level", "1")
    assert as_tensors("c")["tokens"].tolist() == ids and unpacked("a.kvt", "c") == content
    assert "stored exactly" in pack("c", content, "--codec", "tokens")["errors"]

    np.save("objects.npy", np.array(ids, object))
    for name, why in (
        ("objects.npy", "no .npy array"),
        (write("short", b"1 2 3"), "holds 4 tokens, and the list has 3"),
        (write("word", b"1 2\nthree 4"), "'three' in line 2"),
        (write("half", b"[1, 2, 3.5, 4]"), "3.5 in its list"),
        (write("batch", b"[[1, 2], [3, 4]]"), "no list of token ids"),
        (write("negative", b"[1, 2, -3, 4]"), "-3"),
    ):
        assert why in refused("pack", "b.kvt", "c", "--tokens", name, status=2)
    assert "of its own" in refused(
        "pack", "b.kvt", STATES / "b9222-llama.slot", "--tokens", "short", status=2
    )
    assert not Path("b.kvt").exists()


def test_a_manifest_gives_names_tokens_and_labels():
    for count in (2, 3, 4):
        write(f"in/{count}.safetensors", save(named(kv(count))))
    write("in/ids.json", b"[1, 2, 3]")
    lines = [{"file": "2.safetensors", "name": "two", "tokens": [1, 2], "meta": {"n": 2}}]
    lines.append({"file": "3.safetensors", "tokens": "ids.json"})
    write("in/m.jsonl", b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, lines)).encode())
    found = ask("pack", "a.kvt", "in/4.safetensors", "--manifest", "in/m.jsonl", "--meta", "run=1")[
        "sessions"
    ]
    assert [(s["name"], s["tokens"], s["meta"]) for s in found] == [
        ("two", 2, {"n": "2", "run": "1"}),
        ("3.safetensors", 3, {"run": "1"}),
        ("4.safetensors", None, {"run": "1"}),
    ]
    assert "line 1 of" in refused(
        "pack", "b.kvt", "--manifest", write("m", b'{"file": "none"}'), status=1
    )
    assert "'token'" in refused(
        "pack", "b.kvt", "--manifest", write("m", b'{"token": []}'), status=2
    )
    write("m", json.dumps({"file": "in/2.safetensors", "name": "a\0b"}).encode())
    assert "zero byte, after 'a'" in refused("pack", "b.kvt", "--manifest", "m", status=2)


def framed(header, size=64):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + bytes(size)


def entry(shape, begin, end):
    return {"dtype": "F16", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (framed(b'{"k.0": '), "malformed"),
        (framed(b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"), "malformed"),
        (framed({"k.0": entry([2, -4, 4], 0, 64)}), "malformed"),
        (framed({"k.0": entry([2, 4, 4], 0, 64), "v.0": entry([1, 4, 4], 32, 64)}), "overlaps"),
        (framed({"k.0": entry([2, 4, 8], 0, 128)}), "past its end"),
        (framed({"k.0": entry([2**62, 4, 2], 0, 0)}), "size that its shape"),
        (struct.pack("<Q", 2**64 - 1) + b"{}", "past its end"),
        (b"\x89HDF\r\n\x1a\n" + bytes(500), "cannot read it"),
    ],
    ids=range(8),
)
def test_a_malformed_file_is_kept_opaquely(content, why):
    session = pack("bad", content)
    assert session["format"] == "opaque" and why in session["errors"]
    assert "no format" in refused("unpack", "a.kvt", "bad", "-o", "x", "--as", "hdf5", status=4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_hdf5_is_read_by_h5py_and_h5dump_and_comes_back(dtype):
    layers = kv(600, dtype=dtype)
    pack("s", save(named(layers) | {"tokens": np.arange(600)}))
    run("unpack", "a.kvt", "s", "-o", "s.h5", "--as", "hdf5")
    with h5py.File("s.h5") as file:
        assert file["tokens"][:].tolist() == list(range(600))
        assert np.array_equal(file["layers/2/values"].astype("f4")[:], layers[2][1].astype("f4"))
        assert file.attrs["source_format"] == "safetensors"
    dump = subprocess.run(
        ["h5dump", "-d", "/layers/0/keys", "-c", "1,1,1", "s.h5"], capture_output=True, check=True
    )
    assert b"( 2, 600, 32 )" in dump.stdout
    session = pack("s.h5", Path("s.h5").read_bytes())
    assert (session["format"], session["tokens"], session["shared_tokens"]) == ("hdf5", 600, 600)


def test_any_hdf5_file_comes_back_and_no_link_is_followed():
    with h5py.File("secret.h5", "w") as file:
        file["k"] = np.ones((2, 50, 32), np.float16)
    write("secret.bin", bytes(6400))
    with h5py.File("own.h5", "w") as file:
        for name, tensor in named(kv(50)).items():
            file[name.replace(".", "/")] = tensor
        file["tokens"] = np.arange(50)
        file["layers/3/keys"] = h5py.ExternalLink("secret.h5", "k")
        file.create_dataset("layers/4/keys", (2, 50, 32), "f2", external=[("secret.bin", 0, 6400)])
        file["loop"] = h5py.SoftLink("/loop")
        file["again"] = file["/"]
    with h5py.File("other.h5", "w") as file:
        file.create_dataset("keys/layer_0", data=kv(50)[0][0], compression="gzip")
        file["words"] = ["a", "b"]
    own = Path("own.h5").read_bytes()
    assert pack("own.h5", own)["tokens"] == 50
    assert same(as_tensors("own.h5"), named(kv(50)) | {"tokens": np.arange(50)})
    assert "compressed or chunked" in pack("other.h5", Path("other.h5").read_bytes())["errors"]
    rng = np.random.default_rng(0)
    for number in range(20):
        damaged = np.frombuffer(own, np.uint8).copy()
        damaged[rng.integers(8, 4000, 30)] = rng.integers(0, 256, 30)
        pack(f"damaged-{number}", damaged.tobytes())


def test_llama_caches_become_tensors_whatever_their_layout(tiny):
    model, text = tiny("llama", "--head-dim", "128"), prose(1, 100)
    variants = {
        "f32": ["-ctk", "f32", "-ctv", "f32", "-fa", "off"],
        "q8_0": ["-ctk", "q8_0", "-ctv", "q8_0"],
    }
    for name, flags in variants.items():
        run("capture", "a.kvt", "-m", model, "--name", name, "--prompt", text, *flags)
    truth, rotated = as_tensors("f32"), as_tensors("q8_0")
    assert truth["layers.5.values"].shape == (2, 102, 128) and len(truth["tokens"]) == 102
    for name in ("layers.0.keys", "layers.0.values"):
        assert np.abs(rotated[name] - truth[name]).max() < 0.05
    for name in (
        "b9222-gemma3.slot",
        "b9222-qwen35.slot",
        "b9222-deepseek2.slot",
        "b9222-mamba.slot",
        "b9222-llama.session",
    ):
        run("pack", "a.kvt", STATES / name, "--kv-heads", "1")
        found = as_tensors(name)
        assert ("states.0" in found) == ("qwen35" in name or "mamba" in name)
        assert ("layers.0.values" in found) == ("deepseek2" not in name and "mamba" not in name)
    run("pack", "a.kvt", STATES / "b9222-llama.slot")
    assert (
        "KV heads" in run("unpack", "a.kvt", "b9222-llama.slot", "-o", "x", "--as", "hdf5").errors
    )


def folder(name, seed=0, **settings):
    config = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 128, "vocab_size": 99}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "_name_or_path": name}
    write(f"{name}/config.json", json.dumps(config | settings).encode())
    write(f"{name}/model.safetensors", save({"w": np.full(4, seed)}))
    return name


def test_a_hugging_face_folder_is_an_identity():
    content = save(named(kv(4)))
    models = [folder("one"), folder("copy"), folder("other", 1), folder("base", rope_theta=5e5)]
    sessions = [pack("c", content, "--model", model) for model in models]
    prints = [session["model"]["fingerprint"] for session in sessions]
    assert prints[0] == prints[1] and len(set(prints)) == 3 and sessions[0]["kv_heads"] == 2
    assert "layers" in refused(
        "pack", "b.kvt", "c", "-m", folder("short", num_hidden_layers=2), status=5
    )
    assert "K rows" in refused("pack", "b.kvt", "c", "-m", folder("wide", head_dim=48), status=5)
    assert "token 100" in refused(
        "pack", "b.kvt", "c", "-m", "one", "--tokens", write("t", b"1 2 3 100"), status=5
    )
    assert "made by" in refused(
        "unpack", "a.kvt", "c", "-o", "x", "--as", "hdf5", "-m", "one", status=5
    )
    assert "GGUF" in refused("resume", "a.kvt", "-m", "one", "--prompt", "x", status=4)
    assert "config.json" in refused("pack", "b.kvt", "c", "-m", ".", status=4)
